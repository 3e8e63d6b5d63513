"""Read the log on the event loop, through a bounded cache of memory maps.

Invariant: no page is touched unless the kernel has just said that it is in memory. A fault that
went to the disk would hold the GIL meanwhile.
"""

from contextlib import closing

from kerolox.protocol.record_layout import MAX_RECORD_BYTES
from kerolox.store.disk import Mapping
from kerolox.store.log.segments import Segments

# A map covers a window and the largest record that can start in it. Together these bound the page
# tables, and the time that it takes to drop them.
WINDOW_BYTES = 32 * 2**20
MAX_MAPS = 32


class MapCache:
    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._maps: dict[int, Mapping] = {}  # By log offset. The least recently used comes first.

    def read(self, offset: int, size: int) -> bytes | memoryview:
        """As many of these bytes, from the first on, as are in memory. Use them in this turn of the loop."""
        into_window = offset % self._segments.size_bytes % WINDOW_BYTES
        start = offset - into_window
        try:
            self._maps[start] = self._maps.pop(start) if start in self._maps else self._map(start)
            return self._maps[start].resident(into_window, size)
        except OSError:  # A reader thread will meet it too, and report it.
            return b""

    def clear(self) -> None:
        """Call when a segment is cut, replaced or deleted."""
        self._maps.clear()

    def _map(self, start: int) -> Mapping:
        segments = self._segments
        if len(self._maps) >= MAX_MAPS:
            del self._maps[next(iter(self._maps))]
        size = min(WINDOW_BYTES + MAX_RECORD_BYTES, segments.end_of(start) - start)
        with closing(segments.disk.open(segments.path_of(start))) as file:
            return file.map(start % segments.size_bytes, size)
