"""Read the log's newest bytes on the event loop, through a bounded cache of memory maps.

A page fault holds the GIL, so callers come here only for bytes that are in the page cache.
"""

from collections.abc import Sequence
from contextlib import closing

from kerolox.store.disk import Mapping
from kerolox.store.log.segments import Segments

MAX_MAPS = 64  # Each holds a descriptor.


class MapCache:
    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._size_bytes = segments.size_bytes
        self._maps: dict[int, Mapping] = {}

    def read(self, offset: int, size: int) -> bytes:
        """Gives too few bytes if the file is missing or short."""
        position = offset % self._size_bytes
        mapping = self._maps.get(offset - position)
        if mapping is None:
            try:
                mapping = self._map(offset - position)
            except (OSError, ValueError):  # An empty file cannot be mapped.
                return b""
        return mapping[position : position + size]

    def read_each(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """As `read`, and quicker for the spans of one mapped segment."""
        start = self._segments.start_of(min(offsets))
        mapping = self._maps.get(start)
        if mapping is None or max(offsets) >= start + self._size_bytes:
            return list(map(self.read, offsets, sizes))
        return [
            mapping[(at := offset - start) : at + size] for offset, size in zip(offsets, sizes, strict=True)
        ]

    def clear(self) -> None:
        """Call when a segment is cut, replaced or deleted."""
        while self._maps:
            self._maps.popitem()[1].close()

    def _map(self, start: int) -> Mapping:
        if len(self._maps) >= MAX_MAPS:
            self._maps.pop(min(self._maps)).close()
        with closing(self._segments.disk.open(self._segments.path_of(start))) as file:
            mapping = self._maps[start] = file.map()
        return mapping
