"""Find messages by time, by log offset and by key.

Invariant: hashes and index times are only hints. Topic, key and time are checked on the record
itself, before any limit applies.
"""

from collections import deque
from functools import partial
from typing import NamedTuple

from kerolox.protocol.hashing import key_hash
from kerolox.protocol.record import Record, decode_record
from kerolox.protocol.record_layout import MAX_RECORD_BYTES, PLACE_BYTES
from kerolox.store.errors import Expired, StoreError
from kerolox.store.log.chunks import claimed_size, head_at, is_intact, is_stand_in, last_claimed_end
from kerolox.store.log.commit_log import Log
from kerolox.store.log.repair import LogRepair
from kerolox.store.log.segments import SCAN_BYTES
from kerolox.store.views.dispatch import Dispatcher
from kerolox.store.views.index import Index
from kerolox.store.views.index_file import DamagedIndex
from kerolox.store.views.index_files import Cursor, Query
from kerolox.store.views.reader import MAX_REPAIR_ATTEMPTS, Reader
from kerolox.store.views.rebuild import Rebuilder

MAX_BOOKMARKS = 256
MAX_HOT_RECORD_BYTES = 16 * 1024  # A search reads up to a thousand between turns of the loop.


class Bookmark(NamedTuple):
    """Where in its chain a search may go on, so that a key's pages together walk that chain once."""

    search: tuple[int, int, int]  # The index's life, the key's hash and the latest time.
    log_offset: int  # All that the search could find before the cursor lies at or above this.
    cursor: Cursor


class Lookup:
    def __init__(
        self, log: Log, dispatcher: Dispatcher, reader: Reader, repair: LogRepair, rebuilder: Rebuilder
    ) -> None:
        self._log = log
        self._dispatcher = dispatcher
        self._queues = dispatcher.queues
        self._reader = reader
        self._repair = repair
        self._rebuilder = rebuilder
        self._bookmarks: deque[Bookmark] = deque(maxlen=MAX_BOOKMARKS)

    async def store_time(self, topic: str, queue_id: int, queue_offset: int) -> int | None:
        record = await self._record_at(topic, queue_id, queue_offset)
        return head_at(record)[5] if record else None

    async def offset_at_time(self, topic: str, queue_id: int, time_ms: int, upper: bool) -> int:
        queue = self._queues.by_key.get((topic, queue_id))
        if queue is None:
            return 0
        low, high = queue.min, queue.max
        while low < high and not queue.dropped:  # Store times never go back, so they can be bisected.
            middle = (low + high) // 2
            found_ms = await self.store_time(topic, queue_id, middle)
            if found_ms is None or found_ms < time_ms + upper:
                low = middle + 1
            else:
                high = middle
        return 0 if queue.dropped else max(queue.min, low - upper)

    async def by_offset(self, offset: int) -> bytes | None:
        """The record's queue has the last word, since a body can hold what looks like a record."""
        if not self._log.start <= offset < self._dispatcher.offset:
            return None
        try:
            record = await self._intact_record(offset)
            if not record and not await self._is_inside_a_record(offset):
                await self._check_is_not_log_damage(offset)
            _, _, topic, queue_id, queue_offset, _, _ = head_at(record)
            name = topic.decode()
        except (Expired, IndexError, ValueError):
            return None
        found = await self._record_at(name, queue_id, queue_offset)
        return found if found and claimed_size(found, offset) and not is_stand_in(found) else None

    async def by_key(
        self,
        topic: str,
        key: str,
        span_ms: tuple[int, int],
        limit: int,
        max_bytes: int,
        unique: bool,
        before: int | None,
    ) -> list[bytes]:
        index = self._dispatcher.index
        if not index.is_on:
            raise StoreError("the key index is switched off. Set [store] index = true, and restart the node.")
        for _ in range(MAX_REPAIR_ATTEMPTS):
            if index.damage:
                await self._rebuilder.index(index, index.damage)
            born_at = max(self._log.start, self._queues.dropped_at.get(topic, 0))
            end = self._dispatcher.offset if before is None else min(before, self._dispatcher.offset)
            life = index.life
            try:
                query = Query(key_hash(topic, key), *span_ms, born_at, end, self._log.segments.imported_end)
                found = await self._search(index, query, (topic, key, unique), limit, max_bytes)
                if life == index.life:
                    return found
            except DamagedIndex as error:
                if life == index.life:
                    await self._rebuilder.index(index, str(error))
        raise StoreError("the key index stays damaged though it was rebuilt. Check the disk.")

    async def _search(
        self, index: Index, query: Query, sought: tuple[str, str, bool], limit: int, room_bytes: int
    ) -> list[bytes]:
        found: list[bytes] = []
        last_offset, life = None, index.life
        search = (life, query.key_hash, query.end_ms)
        cursor = self._resume(search, query.end_offset)
        while life == index.life:  # A rebuild voids the cursor, and the caller starts again.
            self._log.check_open()
            offsets, cursor = await index.search(query, cursor)
            for offset in offsets:
                if offset == last_offset:  # A record may have the same key twice.
                    continue
                last_offset = offset
                try:
                    record = await self._intact_record(offset)
                except Expired:
                    self._log.check_open()
                    return found
                if not record:
                    await self._check_is_not_log_damage(offset)
                if _matches(record, offset, query, *sought):
                    if found and len(record) > room_bytes:
                        return found
                    found.append(record)
                    room_bytes -= len(record)
                    if len(found) >= limit:
                        return found
            if cursor is None:
                break
            self._bookmarks.append(
                Bookmark(search, query.end_offset if last_offset is None else last_offset, cursor)
            )
        return found

    def _resume(self, search: tuple[int, int, int], end_offset: int) -> Cursor | None:
        usable = [mark for mark in self._bookmarks if mark.search == search and mark.log_offset >= end_offset]
        return min(reversed(usable), key=lambda mark: mark.log_offset).cursor if usable else None

    async def _record_at(self, topic: str, queue_id: int, queue_offset: int) -> bytes | None:
        try:
            return (await self._reader.pull(topic, queue_id, queue_offset, (1, 0, None, True))).data
        except Expired:
            return None

    def _hot_record(self, offset: int) -> bytes:
        """A small record that is in memory and intact, or nothing. It saves a round trip to the worker."""
        log = self._log
        if log.closed or not log.start <= offset < self._dispatcher.offset:
            return b""
        size = claimed_size(bytes(log.maps.read(offset, PLACE_BYTES)), offset)
        record = bytes(log.maps.read(offset, size)) if size <= MAX_HOT_RECORD_BYTES else b""
        return record if is_intact(record, offset, log.segments.imported_end) else b""

    async def _intact_record(self, offset: int) -> bytes:
        """The record at this offset, from a replica if need be, or nothing."""
        if record := self._hot_record(offset):
            return record
        chunk = await self._log.read_chunk(offset, 0, self._dispatcher.offset)
        data = chunk.data or (await self._repair.mend(offset, PLACE_BYTES) or chunk).data
        return data[: claimed_size(data, offset)]

    async def _is_inside_a_record(self, offset: int) -> bool:
        """A cheap way to tell most wrong ids from damage."""
        segments = self._log.segments
        for reach_bytes in (MAX_HOT_RECORD_BYTES, MAX_RECORD_BYTES):
            start = max(offset - reach_bytes, segments.start_of(offset))
            before = await self._log.read(partial(segments.read, start, offset - start + PLACE_BYTES - 1))
            if end := last_claimed_end(before, start):
                return end > offset
        return False

    async def _check_is_not_log_damage(self, offset: int) -> None:
        """Read the segment up to the offset, lest damage be taken for a wrong id or index entry."""
        position = self._log.segments.start_of(offset)
        while position <= offset:
            size = min(SCAN_BYTES, offset + 1 - position)
            position = (await self._repair.read_chunk(position, size, self._dispatcher.offset)).end


def _matches(data: bytes, offset: int, query: Query, topic: str, key: str, unique: bool) -> bool:
    record = decode_record(data, require_checksum=False)
    if not isinstance(record, Record):
        raise DamagedIndex(f"an index entry leads to log offset {offset:,}, where no record starts")
    keys = list(filter(None, (record.unique_key, *record.keys)))
    if record.topic != topic or key not in keys:
        if all(key_hash(record.topic, found) != query.key_hash for found in keys):
            raise DamagedIndex(f"an index entry leads to the wrong record, at log offset {offset:,}")
        return False
    return (record.unique_key == key or not unique) and query.begin_ms <= record.store_ms <= query.end_ms
