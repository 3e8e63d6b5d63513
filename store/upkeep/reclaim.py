"""On a nearly full disk, free what expired messages still take up in files that are in use.

A queue file goes only after 300,000 messages, and an index file after 20 million keys. On a
small disk they would grow until no room was left for the log, and stay so for ever.
"""

from kerolox.store.disk import is_passing
from kerolox.store.log.commit_log import Log
from kerolox.store.views.checkpoint import Checkpointer
from kerolox.store.views.dispatch import Dispatcher
from kerolox.store.views.rebuild import Rebuilder


class Reclaimer:
    def __init__(
        self, log: Log, dispatcher: Dispatcher, checkpointer: Checkpointer, rebuilder: Rebuilder
    ) -> None:
        self._log = log
        self._dispatcher = dispatcher
        self._checkpointer = checkpointer
        self._rebuilder = rebuilder
        self._done_before = 0  # The log's start at the last time.

    async def reclaim(self) -> None:
        log, index = self._log, self._dispatcher.index
        if not log.space.nearly_full or log.start == self._done_before:
            return
        self._done_before = log.start
        try:
            async with self._checkpointer.lock:
                await self._dispatcher.queues.free_expired_entries()
        except OSError as error:
            if not is_passing(error):  # Splitting an extent can itself take a block.
                raise
        begin = await index.begin_offset()
        if begin is not None and log.start - begin > log.end - log.start:
            await self._rebuilder.index(index, "most of it had expired and the disk was nearly full")
