"""Read a queue: on the event loop while its bytes are in memory, and through a worker otherwise.

Invariant: a record is served only if it is intact, and names the topic, queue and queue offset
that were asked for, or that place in a light queue. Anything else is damage, which is mended first.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kerolox.protocol.record_layout import MAX_RECORD_BYTES, MIN_RECORD_BYTES
from kerolox.store.errors import Expired, StoreError
from kerolox.store.log.chunks import (
    TAGS_MARKER,
    claimed_size,
    head_at,
    is_intact,
    is_stand_in,
    property_value,
)
from kerolox.store.log.commit_log import Log
from kerolox.store.log.light_queues import lies_at
from kerolox.store.log.maps import MapCache
from kerolox.store.log.repair import LogRepair
from kerolox.store.views.dispatch import Dispatcher
from kerolox.store.views.queue_files import ENTRY, QueueFiles
from kerolox.store.views.queues import Queue
from kerolox.store.views.rebuild import Rebuilder

MIN_SCANNED_ENTRIES = 800  # By a pull with a filter, as in RocketMQ.
MAX_SCANNED_ENTRIES = 16_384
MAX_REPAIR_ATTEMPTS = 3
READ_AHEAD_ENTRIES = 1024
MAX_QUEUES_READ_AHEAD = 128


class Pulled(NamedTuple):
    data: bytes  # Records, as stored.
    count: int  # type: ignore[assignment]
    next_offset: int


class _Wanted(NamedTuple):
    max_messages: int
    max_bytes: int
    tags: frozenset[str] | None
    stand_ins: bool

    @property
    def scanned_entries(self) -> int:
        least = 1 if self.tags is None else MIN_SCANNED_ENTRIES
        return min(max(self.max_messages, least), MAX_SCANNED_ENTRIES)


class _Fetched(NamedTuple):
    """Records that a worker or a replica has given, to be read as the maps are."""

    by_offset: dict[int, bytes]

    def read(self, offset: int, size: int) -> bytes:
        return self.by_offset.get(offset, b"")[:size]

    def read_each(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return list(map(self.read, offsets, sizes))


class Reader:
    def __init__(
        self,
        log: Log,
        dispatcher: Dispatcher,
        queue_files: QueueFiles,
        repair: LogRepair,
        rebuilder: Rebuilder,
    ) -> None:
        self._log = log
        self._dispatcher = dispatcher
        self._queues = dispatcher.queues.by_key
        self._queue_files = queue_files
        self._repair = repair
        self._rebuilder = rebuilder
        self._read_ahead: dict[Queue, tuple[int, bytes]] = {}  # The least recently used comes first.

    def pull_hot(
        self,
        topic: str,
        queue_id: int,
        first: int,
        max_messages: int,
        max_bytes: int,
        tags: frozenset[str] | None,
        stand_ins: bool = False,
    ) -> Pulled | None:
        log, queue = self._log, self._queues.get((topic, queue_id))
        if queue is None or not queue.min <= first < queue.max or log.closed:
            return None
        wanted = _Wanted(max_messages, max_bytes, tags, stand_ins)
        hot_from = log.hot_from
        if first >= queue.saved:
            entries = queue.tail_entries(first, wanted.scanned_entries)
        elif first >= queue.warm_from and queue.warm_log_offset >= hot_from:
            try:
                entries = self._warm_entries(queue, first, wanted)
            except OSError:
                return None
        else:
            return None
        if ENTRY.unpack_from(entries)[0] < hot_from:
            return None
        pulled = self._collect(queue, first, entries, wanted, log.maps)
        return pulled if pulled.next_offset > first else None

    async def pull(
        self,
        topic: str,
        queue_id: int,
        first: int,
        max_messages: int,
        max_bytes: int,
        tags: frozenset[str] | None,
        stand_ins: bool = False,
    ) -> Pulled:
        queue = self._queues.get((topic, queue_id))
        if queue is None:
            raise Expired(f"queue {queue_id} of {topic!r} has been deleted")
        return await self._pull(queue, first, _Wanted(max_messages, max_bytes, tags, stand_ins))

    async def record_at(self, queue: Queue, queue_offset: int) -> bytes:
        return (await self._pull(queue, queue_offset, _Wanted(1, 0, None, stand_ins=True))).data

    async def _pull(self, queue: Queue, first: int, wanted: _Wanted) -> Pulled:
        log = self._log
        for _ in range(MAX_REPAIR_ATTEMPTS):
            _check_holds(queue, first)
            if first >= queue.saved:
                entries = queue.tail_entries(first, wanted.scanned_entries)
            else:
                entries = await log.read(self._read_entries(queue, first, wanted))
            records = await log.read(partial(log.segments.read_spans, self._spans(entries, wanted)))
            _check_holds(queue, first)
            pulled = self._collect(queue, first, entries, wanted, _Fetched(records))
            offset = ENTRY.unpack_from(entries)[0]
            if pulled.next_offset > first:
                if offset >= log.hot_from and (
                    first < queue.warm_from or queue.warm_log_offset < log.hot_from
                ):
                    queue.warm_from, queue.warm_log_offset = first, offset
                return pulled
            pulled = await self._mend(queue, first, entries, wanted, records.get(offset, b""))
            if pulled.next_offset > first:
                return pulled
        _check_holds(queue, first)
        path = self._queue_files.path_of(queue.key, first)
        raise StoreError(f"entry {first:,} of {path} stays damaged though it was rebuilt. Check the disk.")

    async def _mend(self, queue: Queue, first: int, entries: bytes, wanted: _Wanted, found: bytes) -> Pulled:
        """The first entry led to `found`, not to its record. Either the log or the entry is damaged."""
        offset, size, _ = ENTRY.unpack_from(entries)
        if self._is_in_log(offset, size) and not is_intact(found, offset, self._log.segments.imported_end):
            if good := await self._repair.mend(offset):
                _check_holds(queue, first)
                pulled = self._collect(queue, first, entries, wanted, _Fetched({offset: good.data}))
                if pulled.next_offset > first:
                    return pulled
            elif first >= queue.saved or _looks_like(found, offset):
                raise self._repair.damage_at(offset)
        await self._rebuilder.queue(queue, first, first)
        return Pulled(b"", 0, first)

    def _warm_entries(self, queue: Queue, first: int, wanted: _Wanted) -> bytes:
        """Opening a file costs as much as a dozen records do, so read ahead.

        A copy may keep damage that is mended on disk. Its record shows that, but a filter reads none to skip.
        """
        if wanted.tags is not None:
            return self._read_entries(queue, first, wanted)()
        count = wanted.scanned_entries
        start, entries = self._read_ahead.pop(queue, (0, b""))
        if not start <= first <= start + len(entries) // ENTRY.size - min(count, queue.saved - first):
            ahead = min(READ_AHEAD_ENTRIES, queue.saved - first)
            start, entries = first, self._queue_files.read(queue.key, first, ahead)
        if len(self._read_ahead) >= MAX_QUEUES_READ_AHEAD:
            del self._read_ahead[next(iter(self._read_ahead))]
        self._read_ahead[queue] = start, entries
        return entries[(first - start) * ENTRY.size : (first - start + count) * ENTRY.size]

    def _read_entries(self, queue: Queue, first: int, wanted: _Wanted) -> Callable[[], bytes]:
        return partial(
            self._queue_files.read, queue.key, first, min(wanted.scanned_entries, queue.saved - first)
        )

    def _is_in_log(self, offset: int, size: int) -> bool:
        is_sized = MIN_RECORD_BYTES <= size <= MAX_RECORD_BYTES
        return is_sized and self._log.start <= offset <= self._dispatcher.offset - size

    def _skippable(self, tags: frozenset[str] | None) -> Callable[[int], bool] | None:
        """Tell by its tag hash that an entry is unwanted. The hash of no known tag may be damage."""
        if tags is None:
            return None
        tag_hashes = self._dispatcher.tag_hashes
        wanted, seen = {tag_hashes[tag.encode(errors="replace")] for tag in tags}, tag_hashes.seen
        return lambda code: code in seen and code not in wanted

    def _spans(self, entries: bytes, wanted: _Wanted) -> list[tuple[int, int]]:
        """What `_collect` is likely to read. The first is always there, so that a pull makes progress."""
        skippable = self._skippable(wanted.tags)
        spans: list[tuple[int, int]] = []
        total_bytes = 0
        for offset, size, code in ENTRY.iter_unpack(entries):
            if not self._is_in_log(offset, size):
                break
            if spans and skippable and skippable(code):
                continue
            spans.append((offset, size))
            total_bytes += size if len(spans) > 1 or not skippable else 0
            if total_bytes > wanted.max_bytes:
                break
        return spans

    def _collect(
        self, queue: Queue, first: int, entries: bytes, wanted: _Wanted, source: MapCache | _Fetched
    ) -> Pulled:
        """Stop at a limit, or before an entry that does not lead to its record."""
        max_messages, room_bytes, tags, stand_ins = wanted
        skippable, tag_hashes = self._skippable(tags), self._dispatcher.tag_hashes
        log_start, log_end = self._log.start, self._dispatcher.offset
        imported_end = self._log.segments.imported_end
        records: list[bytes] = []
        next_offset, own_topic, own_id = first, queue.topic, queue.key[1]
        for offset, size, code in ENTRY.iter_unpack(entries):
            if not (MIN_RECORD_BYTES <= size <= MAX_RECORD_BYTES and log_start <= offset <= log_end - size):
                break
            if skippable is None or not skippable(code):
                if records and (size > room_bytes or len(records) >= max_messages):
                    break
                record = source.read(offset, size)
                if len(record) != size or not is_intact(record, offset, imported_end):
                    break
                _, _, topic, queue_id, queue_offset, _, properties = head_at(record)
                is_own = queue_offset == next_offset and queue_id == own_id and topic == own_topic
                if not (is_own or lies_at(record, *queue.key, next_offset)):
                    break
                tag = b"" if tags is None else property_value(properties, TAGS_MARKER)
                if tags is not None and tag_hashes[tag] != code:
                    break
                is_match = tags is None or tag.decode(errors="replace") in tags
                if is_match and (stand_ins or not is_stand_in(record)):
                    records.append(record)
                    room_bytes -= size
            next_offset += 1
        return Pulled(b"".join(records), len(records), next_offset)


def _check_holds(queue: Queue, queue_offset: int) -> None:
    if queue.dropped or not queue.min <= queue_offset < queue.max:
        raise Expired(f"queue {queue.key[1]} of {queue.key[0]!r} does not hold offset {queue_offset:,} now")


def _looks_like(found: bytes, offset: int) -> bool:
    """Whether damaged bytes still show that the entry which led to them is right."""
    return claimed_size(found, offset) == len(found) > 0
