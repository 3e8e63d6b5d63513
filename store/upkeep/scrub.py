"""Slowly read the whole store, round and round, so that damage is mended while a replica still has the bytes.

It also finds what no read can: a wrong tag hash or index entry that merely hides a message.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from random import Random

from kerolox.store.errors import Expired, StoreError
from kerolox.store.log.commit_log import Log
from kerolox.store.log.repair import LogRepair
from kerolox.store.log.segments import SCAN_BYTES
from kerolox.store.views.dispatch import Dispatcher
from kerolox.store.views.index_file import DamagedIndex
from kerolox.store.views.rebuild import Rebuilder

CHUNKS_PER_STEP = 8

logger = logging.getLogger("kerolox.store")


class Scrubber:
    def __init__(
        self,
        log: Log,
        dispatcher: Dispatcher,
        repair: LogRepair,
        rebuilder: Rebuilder,
    ) -> None:
        self._log = log
        self._dispatcher = dispatcher
        self._queue_files = dispatcher.queues.files
        self._repair = repair
        self._rebuilder = rebuilder
        self._offset = 0
        self._last_complaint = ""

    async def run(self, interval_ms: int, random: Random, chore: Callable[[], Awaitable[None]]) -> None:
        """`chore` shares the timer, so that an idle store wakes seldom."""
        # From anywhere, so that a node that restarts often still covers its whole log.
        self._offset = self._log.segments.start_of(random.randint(self._log.start, self._dispatcher.offset))
        while True:
            await asyncio.sleep(interval_ms / 1000)
            for step in (chore, self._scrub_log, self._scrub_index):
                try:
                    await step()
                except Expired:
                    pass
                except (StoreError, OSError) as error:  # What ends writing has been reported where it arose.
                    if str(error) != self._last_complaint:
                        logger.error("The scrub could not finish a step: %s", error)
                    self._last_complaint = str(error)

    async def _scrub_log(self) -> None:
        if not self._log.start <= self._offset < self._dispatcher.offset:
            self._offset = self._log.start
        for _ in range(CHUNKS_PER_STEP):
            if (offset := self._offset) >= self._dispatcher.offset:
                return
            self._offset = self._log.segments.end_of(offset)  # Where to go on if it cannot be mended.
            chunk = await self._repair.read_chunk(offset, SCAN_BYTES, self._dispatcher.offset)
            self._offset = chunk.end
            scans = self._dispatcher.scanner.scan_all(chunk)
            for queue, run in self._dispatcher.queues.saved_runs(scans).items():
                is_sound = await self._log.read(partial(self._queue_files.holds, run))
                if not is_sound and not queue.dropped and run.first >= queue.min:
                    await self._rebuilder.queue(queue, run.first, run.end - 1)

    async def _scrub_index(self) -> None:
        index = self._dispatcher.index
        try:
            if index.damage:
                raise DamagedIndex(index.damage)
            await index.scrub()
        except DamagedIndex as error:
            await self._rebuilder.index(index, str(error))
