"""Rebuild a damaged queue, or the index, from the log while the store goes on serving.

A rebuild is a task of its own, so it finishes even if the reader that found the damage leaves.
Readers wait for it, and so never skip what a damaged file would have hidden.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from kerolox.store.disk import is_full
from kerolox.store.errors import DiskFull, Expired
from kerolox.store.health import Health, Tasks
from kerolox.store.log.chunks import Chunk
from kerolox.store.log.commit_log import Log
from kerolox.store.log.repair import LogRepair
from kerolox.store.log.segments import SCAN_BYTES
from kerolox.store.views.dispatch import Dispatcher
from kerolox.store.views.index import Index
from kerolox.store.views.queue_files import Run
from kerolox.store.views.queues import Queue

logger = logging.getLogger("kerolox.store")


class Rebuilder:
    def __init__(
        self,
        log: Log,
        repair: LogRepair,
        dispatcher: Dispatcher,
        health: Health,
        tasks: Tasks,
        on_mended: Callable[[str], None],
    ) -> None:
        self._log = log
        self._repair = repair
        self._dispatcher = dispatcher
        self._queue_files = dispatcher.queues.files
        self._health = health
        self._tasks = tasks
        self._on_mended = on_mended
        self._running: dict[Queue | Index, asyncio.Task[None]] = {}

    async def queue(self, queue: Queue, first: int, last: int) -> None:
        """Put right these saved entries, and any damaged ones that follow them."""
        while running := self._running.get(queue):
            await asyncio.wait([running])
        await self._once(queue, lambda: self._rebuild_queue(queue, first, last))

    async def index(self, index: Index, damage: str) -> None:
        await self._once(index, lambda: self._rebuild_index(index, damage))

    async def _once(self, subject: Queue | Index, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._log.check_open()
        self._health.check()
        task = self._running.get(subject)
        if task is None:
            task = self._running[subject] = self._tasks.share(work())
            task.add_done_callback(lambda _: self._running.pop(subject))
        await asyncio.wait([task])
        if task.cancelled():
            raise Expired("the store was closed or reset during the read")
        task.result()

    async def _next_chunk(self, offset: int) -> Chunk:
        """The next stretch of the log, stepping over what has expired."""
        while True:
            offset = max(offset, self._log.start)
            try:
                return await self._repair.read_chunk(offset, SCAN_BYTES, self._dispatcher.offset)
            except Expired:
                self._log.check_open()
                if offset >= self._log.start:
                    raise

    async def _rebuild_queue(self, queue: Queue, first: int, last: int) -> None:
        offset = await self._scan_start(queue, first)
        expected, end, was_damaged = first, queue.saved, False
        while expected < end and not queue.dropped:
            if offset >= self._dispatcher.offset:
                queue.raise_min(end)  # The log holds none of the rest, so they have expired.
                break
            chunk = await self._next_chunk(offset)
            offset = chunk.end
            run = self._dispatcher.queues.saved_runs(self._dispatcher.scanner.scan_all(chunk)).get(queue)
            if run is None:
                continue
            if run.first > expected:  # So have those before the first that it holds.
                queue.raise_min(run.first)
            expected = run.end
            if not await self._log.read(partial(self._queue_files.holds, run)):
                await self._save(queue, run)
                was_damaged = True
            elif expected > last:
                break
        if was_damaged:
            path = self._queue_files.path_of(queue.key, first)
            self._on_mended(f"Rebuilt {path} from the log, from entry {first:,} on.")

    async def _scan_start(self, queue: Queue, damaged: int) -> int:
        """The log offset of the entry before the damage, if it is sound, or else of the topic's birth."""
        birth = max(self._log.start, self._dispatcher.queues.dropped_at.get(queue.key[0], 0))
        if damaged <= queue.min:
            return birth
        job = partial(self._queue_files.verified_offset, self._log.segments, queue.key, damaged - 1)
        offset = await self._log.read(job)
        return offset if offset is not None and birth <= offset < self._dispatcher.offset else birth

    async def _save(self, queue: Queue, run: Run) -> None:
        try:
            if not queue.dropped:
                await self._dispatcher.queues.mend(queue, run)
        except OSError as error:
            if is_full(error):
                raise DiskFull(f"the disk is too full to rebuild a queue of {queue.key[0]!r}") from error
            raise self._health.fail("rebuilding a queue", error) from error

    async def _rebuild_index(self, index: Index, damage: str) -> None:
        logger.warning("Rebuilding the index, since %s.", damage)
        try:
            await index.begin_rebuild(damage)
            offset = self._log.start
            while index.damage and offset < self._dispatcher.offset:
                chunk = await self._next_chunk(offset)
                offset = chunk.end
                keys = b"".join(scan.keys for scan in self._dispatcher.scanner.scan_all(chunk))
                if offset >= self._dispatcher.offset:
                    index.damage = None  # In the same turn, so that reput takes over without a gap.
                await index.refill(keys)
        except OSError as error:
            raise self._health.fail("rebuilding the index", error) from error
        index.damage = None
        self._on_mended(f"Rebuilt the index from the log, since {damage}.")
