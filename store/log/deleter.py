"""Delete expired segments, and give their blocks back a little at a time.

Freeing a whole segment at once holds up the log's fsyncs for a tenth of a second or more.
Invariant: only a file that has no name left, and that nobody else has open, is ever shortened.
"""

import asyncio
from collections import deque
from contextlib import suppress

from kerolox.store.disk import File
from kerolox.store.host import Worker
from kerolox.store.log.segments import Segments
from kerolox.store.log.space import Space

STEP_BYTES = 4 * 2**20
PAUSE_S = 0.01
MAX_HELD_SEGMENTS = 8  # Any more are freed at once.


class Deleter:
    def __init__(self, segments: Segments, space: Space, worker: Worker) -> None:
        self._segments = segments
        self._space = space
        self._worker = worker
        self._held: deque[File] = deque()  # Only the worker touches it.
        self._has_work = asyncio.Event()

    async def delete_below(self, offset: int) -> None:
        """On return the files are durably gone, though some of their blocks may not be free yet."""
        await self._worker.run(lambda: self._unlink_below(offset))
        self._has_work.set()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while await self._worker.run(self._free_some):
                await asyncio.sleep(PAUSE_S)

    async def close(self) -> None:
        await self._worker.run(self._free_all)

    def _unlink_below(self, offset: int) -> None:
        segments = self._segments
        if segments.size_bytes > STEP_BYTES and not self._space.nearly_full:
            expired = [start for start in segments.starts() if start < offset]
            for start in expired[: MAX_HELD_SEGMENTS - len(self._held)]:
                with suppress(OSError):
                    self._held.append(segments.disk.open(segments.path_of(start)))
        segments.remove_below(offset)

    def _free_some(self) -> bool:
        """Return whether more is left."""
        with suppress(OSError):  # Closing frees the rest.
            if self._held and not self._space.nearly_full:
                file = self._held[0]
                if (size := file.size()) > STEP_BYTES and file.is_orphan():
                    file.resize(size - STEP_BYTES)
                    return True
        if self._held:
            self._held.popleft().close()
        return bool(self._held)

    def _free_all(self) -> None:
        while self._held:
            self._held.popleft().close()
