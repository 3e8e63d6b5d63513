"""The CommitLog while the store is open: its offsets, appends, reads and cuts.

Invariant: start <= confirmed <= end, and durable_end <= end. Bytes below `confirmed` never
change. Those above it may be truncated, which `generation` counts for readers in flight.
"""

import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from kerolox.store.disk import is_full
from kerolox.store.errors import Expired, StoreError
from kerolox.store.health import Health
from kerolox.store.log.chunks import Chunk
from kerolox.store.log.deleter import Deleter
from kerolox.store.log.flusher import Flusher
from kerolox.store.log.maps import MapCache
from kerolox.store.log.marks import Marks, MarksFile, MarksSaver
from kerolox.store.log.segments import Segments
from kerolox.store.log.space import Space
from kerolox.store.workers import Workers

MAX_RECENT_BYTES = 16 * 2**20  # Past this, reput reads the bytes back from the files.
MIN_FREED_PADDING_BYTES = 64 * 2**10
MAX_JOINED_BYTES = 64 * 2**10

T = TypeVar("T")
logger = logging.getLogger("kerolox.store")


class Log:
    def __init__(
        self,
        segments: Segments,
        marks: Marks,
        space: Space,
        workers: Workers,
        health: Health,
        on_durable: Callable[[], None],
    ) -> None:
        self.segments = segments
        self.space = space
        self._workers = workers
        self._health = health
        self.start = self._saved_start = marks.log_start
        self.end = marks.durable
        self.confirmed = marks.confirmed
        self.generation = 0
        self.closed = False
        self._cutting = False
        self._recent: deque[Chunk] = deque()  # Verified, but not yet dispatched.
        self._recent_bytes = 0
        self.maps = MapCache(segments)
        self.deleter = Deleter(segments, space, workers.queues)
        self.flusher = Flusher(segments, self.end, workers.sync, health, on_durable)
        file = MarksFile(segments.disk, segments.folder.parent)
        self.marks = MarksSaver(file, self.current_marks, workers.log, health)

    def current_marks(self) -> Marks:
        return Marks(self._saved_start, self.flusher.durable_end, self.confirmed)

    def check_writable(self) -> None:
        self._health.check()
        if self.closed or self._cutting:
            raise StoreError("the log cannot be written while it is closed or being cut")

    def append(self, chunk: Chunk) -> None:
        """The caller has checked that the log is writable, and has taken the space."""
        self.flusher.write(chunk, self.space.allocated)
        self.end = chunk.end
        self._recent.append(chunk)
        self._recent_bytes += len(chunk.data)
        while self._recent_bytes > MAX_RECENT_BYTES:
            self._recent_bytes -= len(self._recent.popleft().data)
        if chunk.end - (data_end := chunk.offset + len(chunk.data)) >= MIN_FREED_PADDING_BYTES:
            self.space.give_back(data_end, chunk.end)
        self.space.follow(chunk.end)

    def recent(self, offset: int) -> Chunk | None:
        """The appended chunk that holds this offset, if still in memory. Forgets all before it.

        A slave dispatches hundreds of small commits at once, so those that are confirmed come as one.
        """
        recent = self._recent
        while recent and recent[0].end <= offset:
            self._recent_bytes -= len(recent.popleft().data)
        if not recent or recent[0].offset > offset:
            return None
        if recent[0].end < self.confirmed:
            start, pieces = recent[0].offset, []
            limit = min(self.confirmed, start + MAX_JOINED_BYTES, self.segments.end_of(start))
            while recent and recent[0].end <= limit:
                pieces.append(recent.popleft())
            if pieces:
                recent.appendleft(Chunk(start, b"".join([each.data for each in pieces]), pieces[-1].end))
        return recent[0]

    async def read(self, job: Callable[[], T], *, stream: bool = False) -> T:
        """Read on a thread. The `stream` to replicas and to reput has one of its own."""
        self.check_open()
        try:
            result = await (self._workers.stream.run(job) if stream else self._workers.read(job))
        except OSError as error:
            self.check_open()
            raise StoreError(f"cannot read in {self.segments.folder.parent}: {error}") from error
        self.check_open()
        return result

    async def read_chunk(self, offset: int, max_bytes: int, limit: int, *, stream: bool = False) -> Chunk:
        """As `Segments.read_chunk`: empty at damage."""
        generation = self.generation if limit > self.confirmed else None
        self.check_holds(offset)
        chunk = await self.read(lambda: self.segments.read_chunk(offset, max_bytes, limit), stream=stream)
        self.check_holds(offset, generation)
        return chunk

    def check_open(self) -> None:
        if self.closed:
            raise Expired("the store was closed or reset during the read")

    def check_holds(self, offset: int, generation: int | None = None) -> None:
        """Raise unless the offset is in the log, and the log has not been cut since that generation."""
        self.check_open()
        was_cut = generation is not None and generation != self.generation
        if was_cut or not self.start <= offset < self.end:
            raise Expired(f"the log runs from {self.start:,} to {self.end:,}, and no longer holds {offset:,}")

    async def overwrite(self, chunk: Chunk) -> None:
        """Put good bytes in place of damaged ones."""
        self._health.check()
        await self._workers.log.run(lambda: self.segments.overwrite(chunk.offset, chunk.data))
        self.maps.clear()

    async def truncate(self, offset: int, set_aside: Path) -> Path | None:
        self.check_writable()
        self._cutting = True
        try:
            await self.flusher.sync()
            if not self.confirmed <= offset <= self.end:
                raise StoreError(
                    f"cannot cut the log at {offset:,}: it is confirmed up to {self.confirmed:,}, "
                    f"and ends at {self.end:,}. Nothing was cut."
                )
            return await self._cut(offset, set_aside) if offset < self.end else None
        except OSError as error:
            raise self._health.fail("cutting the log", error) from error
        finally:
            self._cutting = False

    async def delete_expired(self) -> None:
        """Make `start` durable, and only then delete the segments before it."""
        start = self._saved_start = self.start
        await self.marks.save()
        self.maps.clear()
        await self.deleter.delete_below(start)
        self.space.check()

    async def close(self) -> None:
        self.closed = True
        self.marks.stop()
        self.space.pause()
        self.maps.clear()
        await self.flusher.close()
        await self.deleter.close()

    async def _cut(self, offset: int, set_aside: Path) -> Path | None:
        old_end, self.end = self.end, offset
        self.generation += 1
        self._recent.clear()
        self._recent_bytes = 0
        self.flusher.move_back(offset)
        self.space.pause()
        await self.marks.save()  # First, or a crash would leave the erased bytes looking like damage.
        saved = await self._workers.log.run(lambda: self._set_aside(offset, old_end, set_aside))
        await self._workers.log.run(lambda: self.segments.erase_from(offset))
        self.maps.clear()
        await self.space.resume(offset)
        return saved

    def _set_aside(self, offset: int, end: int, target: Path) -> Path | None:
        try:
            self.segments.copy_out(offset, end, target)
        except OSError as error:
            if not is_full(error):
                raise
            logger.warning("The disk is too full to keep the discarded tail, %d to %d.", offset, end)
            if self.segments.disk.exists(target):
                self.segments.disk.remove(target)
            return None
        return target
