"""Read a queue: on the event loop while its bytes are in memory, and through a reader thread otherwise.

Invariant: an entry that does not lead to its intact record is damage, which is mended and never passed.
"""

from functools import partial
from typing import NamedTuple

from kerolox.store.errors import Expired, StoreError
from kerolox.store.log.chunks import claimed_size, is_intact
from kerolox.store.log.commit_log import Log
from kerolox.store.log.repair import LogRepair
from kerolox.store.log.segments import MAX_GAP_BYTES
from kerolox.store.views.dispatch import Dispatcher
from kerolox.store.views.gather import Gather
from kerolox.store.views.queue_entries import ENTRY
from kerolox.store.views.queues import Queue
from kerolox.store.views.rebuild import Rebuilder

MAX_REPAIR_ATTEMPTS = 3
MAX_MAPPED_GAP_BYTES = 512 * 2**10  # Asking the kernel about such a gap costs as much as asking once more.

Wanted = tuple[int, int, frozenset[str] | None, bool]  # Most messages, most bytes, tags, and stand-ins too.


class Pulled(NamedTuple):
    data: bytes  # Records, as stored.
    count: int  # type: ignore[assignment]
    next_offset: int


class Reader:
    def __init__(self, log: Log, dispatcher: Dispatcher, repair: LogRepair, rebuilder: Rebuilder) -> None:
        self._log = log
        self._dispatcher = dispatcher
        self._queues = dispatcher.queues
        self._repair = repair
        self._rebuilder = rebuilder

    def pull_hot(self, topic: str, queue_id: int, first: int, wanted: Wanted) -> Pulled | None:
        queue = self._queues.by_key.get((topic, queue_id))
        if queue is None or not queue.min <= first < queue.max or self._log.closed:
            return None
        gather = self._gather(queue, wanted)
        entries = self._queues.cached_entries(queue, first, gather.scanned_entries)
        pulled = Pulled(*gather.run(first, entries, self._log.maps.read, MAX_MAPPED_GAP_BYTES))
        return pulled if pulled.next_offset > first else None

    async def pull(self, topic: str, queue_id: int, first: int, wanted: Wanted) -> Pulled:
        queue = self._queues.by_key.get((topic, queue_id))
        if queue is None:
            raise Expired(f"queue {queue_id} of {topic!r} has been deleted")
        for _ in range(MAX_REPAIR_ATTEMPTS):
            _check_holds(queue, first)
            gather = self._gather(queue, wanted)
            tail = queue.tail_entries(first, gather.scanned_entries) if first >= queue.saved else b""
            count = min(gather.scanned_entries, queue.saved - first)
            entries, pulled = await self._log.read(partial(self._read, gather, queue, first, count, tail))
            _check_holds(queue, first)
            if pulled.next_offset > first:
                return pulled
            if mended := await self._mend(gather, queue, first, entries):
                return mended
        _check_holds(queue, first)
        path = self._queues.files.path_of(queue.key, first)
        raise StoreError(f"entry {first:,} of {path} stays damaged though it was rebuilt. Check the disk.")

    def _gather(self, queue: Queue, wanted: Wanted) -> Gather:
        log, dispatcher = self._log, self._dispatcher
        known = dispatcher.scanner.tags
        return Gather(queue.key, *wanted, known, log.start, dispatcher.offset, log.segments.imported_end)

    def _read(
        self, gather: Gather, queue: Queue, first: int, count: int, tail: bytes
    ) -> tuple[bytes, Pulled]:
        """It blocks."""
        entries = tail or self._queues.files.read(queue.key, first, count)
        return entries, Pulled(*gather.run(first, entries, self._log.segments.read, MAX_GAP_BYTES))

    async def _mend(self, gather: Gather, queue: Queue, first: int, entries: bytes) -> Pulled | None:
        """The first entry did not lead to its record. Either the log or the entry is damaged."""
        log, (offset, size, _) = self._log, ENTRY.unpack_from(entries)
        if gather.is_in_log(offset, size):
            found = await log.read(partial(log.segments.read, offset, size))
            _check_holds(queue, first)
            if not is_intact(found, offset, log.segments.imported_end):  # Or another has mended it meanwhile.
                good = await self._repair.mend(offset)
                _check_holds(queue, first)
                if good is None and (first >= queue.saved or claimed_size(found, offset) == len(found) > 0):
                    raise self._repair.damage_at(offset)  # Even the damaged bytes bear the entry out.
                found = good.data if good else b""
            pulled = Pulled(*gather.run(first, entries, lambda at, _: found if at == offset else b"", 0))
            if pulled.next_offset > first:
                return pulled
        await self._rebuilder.queue(queue, first, first)
        return None


def _check_holds(queue: Queue, queue_offset: int) -> None:
    if queue.dropped or not queue.min <= queue_offset < queue.max:
        raise Expired(f"queue {queue.key[1]} of {queue.key[0]!r} does not hold offset {queue_offset:,} now")
