"""The master's end of the log: give records their offsets, and write them once per turn of the loop.

Invariant: whatever has been given an offset has its disk blocks, and will be written there.
So every refusal comes before anything is staged. Store times never go back.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, repeat

from kerolox.protocol.batch import Item
from kerolox.protocol.light_queues import LIGHT_PREFIX
from kerolox.protocol.limits import MAX_BODY_BYTES
from kerolox.protocol.properties import encode_properties
from kerolox.protocol.record import (
    BLANK_BYTES,
    encode_batch_records,
    encode_blank,
    encode_record,
    record_size,
)
from kerolox.store.errors import RecordTooLarge, StoreError
from kerolox.store.log.chunks import MAX_RECORD_BYTES, TAGS_MARKER, Chunk, property_value
from kerolox.store.log.commit_log import Log
from kerolox.store.log.digest import Digest
from kerolox.store.views.dispatch import Dispatcher
from kerolox.store.views.light_queues import LIGHT_MARK, Numbering
from kerolox.store.views.parked_records import MARK_PREFIX, Message
from kerolox.store.views.queue_files import ENTRY
from kerolox.store.views.tables import (
    STATE_TOPIC,
    Change,
    DropQueues,
    NextOffset,
    Operation,
    State,
    Trim,
    decode_operations,
    encode_operations,
)

MAX_STAGED_BYTES = 2**20  # A chunk is larger only by its last record.

_STATE_TOPIC = STATE_TOPIC.encode()


class Writer:
    def __init__(
        self, log: Log, dispatcher: Dispatcher, store_host: bytes, wall_ms: Callable[[], int]
    ) -> None:
        self._log = log
        self._space = log.space
        self._segments = log.segments
        self._store_host = store_host
        self._wall_ms = wall_ms
        self._loop = asyncio.get_running_loop()
        self._store_ms = dispatcher.last_store_ms
        self._next: dict[str, dict[int, int]] = {}  # By topic and queue id.
        for queue in dispatcher.queues:
            self._next.setdefault(queue.key[0], {})[queue.key[1]] = queue.max
        self._next_state_offset = self._next.pop(STATE_TOPIC, {}).get(0, 0)
        self.light_queue_count = sum(topic.startswith(LIGHT_PREFIX) for topic in self._next)
        self._staged: list[bytes] = []
        self._digest: Digest | None = Digest()  # Of what is staged, unless any of that is unusual.
        self._tag_hashes = dispatcher.tag_hashes
        self._write_is_due = False
        self._limit = -1  # A send that ends at or before this needs no further check.
        self.state = State(dispatcher.state.copy_tables())
        self.end = log.end
        self.closed = False
        self.on_written: Callable[[Chunk], None] = lambda chunk: None
        self.on_drop: Callable[[str], None] = lambda topic: None

    def next_queue_offset(self, topic: str, queue_id: int) -> int:
        return self._next.get(topic, {}).get(queue_id, 0)

    def has_light_queue(self, name: str) -> bool:
        return name.startswith(LIGHT_PREFIX) and name in self._next

    def stage(
        self,
        topic: str,
        queue_id: int,
        flag: int,
        sys_flag: int,
        born_ms: int,
        born_host: bytes,
        reconsume_times: int,
        body: bytes,
        properties: bytes,
        use_reserve: bool = False,
    ) -> tuple[int, int]:
        """Return the record's log offset and queue offset."""
        counters = self._next.get(topic) or self._counters(topic)
        queue_offset = counters.get(queue_id, 0)
        name, store_host = topic.encode(), self._store_host
        numbering = None
        if properties.find(LIGHT_MARK) >= 0:
            numbering = Numbering(name, self.next_queue_offset)
            properties = numbering.stamp(properties)
        size = record_size(born_host, store_host, name, body, properties)
        if self.end + size > self._limit:
            _check_record_size(size)
            self._make_room(size, use_reserve=use_reserve)
        log_offset = self.end
        record = encode_record(
            name, queue_id, queue_offset, log_offset, flag, sys_flag, born_ms, born_host,
            self._store_ms, store_host, reconsume_times, body, properties,
        )  # fmt: skip
        self._staged.append(record)
        self.end = log_offset + size
        counters[queue_id] = queue_offset + 1
        if numbering:
            self._count_light(numbering)
        elif properties.startswith(MARK_PREFIX):
            self._digest = None
        elif digest := self._digest:
            entry = ENTRY.pack(log_offset, size, self._tag_hashes[property_value(properties, TAGS_MARKER)])
            digest.runs.append(((topic, queue_id), queue_offset, entry))
            digest.keyed.append((log_offset, self._store_ms, name, properties))
            digest.properties_bytes += len(properties)
        return log_offset, queue_offset

    def stage_message(self, message: Message, *, use_reserve: bool = False) -> tuple[int, int]:
        """As `stage`. It reads the clock anew, so that a timer's store time is never before its due time."""
        self._store_ms = max(self._store_ms, self._wall_ms())
        return self.stage(*message[:-1], encode_properties(message.properties), use_reserve)

    def stage_batch(
        self,
        topic: str,
        queue_id: int,
        sys_flag: int,
        born_ms: int,
        born_host: bytes,
        reconsume_times: int,
        items: list[Item],
    ) -> tuple[list[int], int]:
        """Return the log offsets and the first queue offset. The records share one segment and one time."""
        counters = self._counters(topic)
        first = counters.get(queue_id, 0)
        name, store_host = topic.encode(), self._store_host
        numbering = None
        each_properties = [item[2] for item in items]
        if LIGHT_MARK in (all_properties := b"".join(each_properties)):
            numbering = Numbering(name, self.next_queue_offset)
            items = [(flag, body, numbering.stamp(properties)) for flag, body, properties in items]
        overhead = record_size(born_host, store_host, name, b"", b"")
        sizes = [overhead + len(body) + len(properties) for _, body, properties in items]
        if self.end + (size := sum(sizes)) > self._limit:
            _check_record_size(max(sizes, default=0))
            self._make_room(size, use_reserve=False)
        self._staged += encode_batch_records(
            name, queue_id, first, self.end, sys_flag, born_ms, born_host,
            self._store_ms, store_host, reconsume_times, items,
        )  # fmt: skip
        *offsets, self.end = accumulate(sizes, initial=self.end)
        counters[queue_id] = first + len(items)
        if numbering:
            self._count_light(numbering)
        elif MARK_PREFIX in all_properties:
            self._digest = None
        elif items and (digest := self._digest):
            tags = map(property_value, each_properties, repeat(TAGS_MARKER))
            entries = map(ENTRY.pack, offsets, sizes, map(self._tag_hashes.__getitem__, tags))
            digest.runs.append(((topic, queue_id), first, b"".join(entries)))
            digest.keyed += zip(offsets, repeat(self._store_ms), repeat(name), each_properties)
            digest.properties_bytes += len(all_properties)
        return offsets, first

    def stage_changes(self, changes: Sequence[Change]) -> None:
        """Changes that fit one record take effect together. They may use the disk's reserve."""
        if any(isinstance(change, DropQueues) and change.topic == STATE_TOPIC for change in changes):
            raise StoreError(f"{STATE_TOPIC} is the store's own topic, and cannot be dropped")
        for body in self._stage_operations(changes):
            for change in decode_operations(body):  # Through JSON, as every replica will see them.
                self.state.apply(change)
                if isinstance(change, DropQueues):
                    if self._next.pop(change.topic, None):
                        self.light_queue_count -= change.topic.startswith(LIGHT_PREFIX)
                    self.on_drop(change.topic)

    def stage_light_queues(self, names: Sequence[str]) -> None:
        """Begin those that are new, with no message yet."""
        if new := [name for name in names if name not in self._next]:
            self._stage_operations([NextOffset(name, 0, 0) for name in new])
            self._next |= {name: {0: 0} for name in new}
            self.light_queue_count += len(new)

    def stage_trim(self, log_start: int) -> None:
        """Stage a snapshot, and behind it the trim. Whoever reaches the trim has a confirmed snapshot."""
        if log_start > self.end or log_start % self._segments.size_bytes:
            raise StoreError(f"a trim to {log_start:,} would pass its snapshot, or split a segment")
        operations: list[Operation] = [*self.state.upserts()]
        for topic, counters in self._next.items():
            operations += [NextOffset(topic, *counter) for counter in counters.items()]
        self._stage_operations([*operations, Trim(log_start)])

    def close(self) -> None:
        """Write what is staged. Retention ends with this."""
        if not self.closed:
            self._write_when_due()
            self.closed = True

    def _count_light(self, numbering: Numbering) -> None:
        self._digest = None
        for name, next_offset in numbering.taken.items():
            self.light_queue_count += name not in self._next
            self._next[name] = {0: next_offset}

    def _counters(self, topic: str) -> dict[int, int]:
        if topic == STATE_TOPIC:
            raise StoreError(f"{STATE_TOPIC} is the store's own topic, and takes no sends")
        return self._next.setdefault(topic, {})

    def _stage_operations(self, operations: Sequence[Operation]) -> list[bytes]:
        host, segments = self._store_host, self._segments
        overhead = record_size(host, host, _STATE_TOPIC, b"", b"")
        bodies = encode_operations(
            operations, min(MAX_BODY_BYTES, segments.size_bytes - BLANK_BYTES - overhead)
        )
        end = self.end
        for body in bodies:
            end = self._place(end, overhead + len(body)) + overhead + len(body)
        self._check_writable()
        self._space.take(self.end, end + BLANK_BYTES, use_reserve=True)  # For all of them, or none.
        for body in bodies:
            self._make_room(overhead + len(body), use_reserve=True)
            record = encode_record(
                _STATE_TOPIC, 0, self._next_state_offset, self.end, 0, 0, self._store_ms, host,
                self._store_ms, host, 0, body, b"",
            )  # fmt: skip
            self._staged.append(record)
            self._digest = None
            self._next_state_offset += 1
            self.end += len(record)
        return bodies

    def _place(self, end: int, size: int) -> int:
        """Where something of this size goes in a log that ends at `end`."""
        segment_end = self._segments.end_of(end)
        return end if end + size + BLANK_BYTES <= segment_end else segment_end

    def _check_writable(self) -> None:
        self._log.check_writable()
        if self.closed:
            raise StoreError("this node has stopped writing as master. Nothing was stored.")

    def _make_room(self, size: int, *, use_reserve: bool) -> None:
        """The slow path, which the first record of every turn takes."""
        self._check_writable()
        if size + BLANK_BYTES > self._segments.size_bytes:
            raise RecordTooLarge(
                f"{size:,} bytes do not fit a segment of {self._segments.size_bytes:,}. Nothing was stored. "
                "Send less at once, or create the cluster with a larger segment_size."
            )
        start = self._place(self.end, size)
        self._space.take(self.end, start + size + BLANK_BYTES, use_reserve=use_reserve)
        if start != self.end:
            self._staged.append(encode_blank(start - self.end))
            self._digest = None
            self.end = start
            self._write()
        elif self.end - self._log.end >= MAX_STAGED_BYTES:
            self._write()
        if not self._write_is_due:
            self._write_is_due = True
            self._store_ms = max(self._store_ms, self._wall_ms())
            self._loop.call_soon(self._write_when_due)
        room_end = min(self._segments.end_of(start), self._space.allocated) - BLANK_BYTES
        self._limit = -1 if self._space.nearly_full else min(room_end, self._log.end + MAX_STAGED_BYTES)

    def _write_when_due(self) -> None:
        self._write_is_due = False
        self._limit = -1
        with suppress(StoreError):  # The store has failed, and has told its owner.
            self._write()

    def _write(self) -> None:
        if not self._staged:
            return
        staged, digest, self._staged, self._digest = self._staged, self._digest, [], Digest()
        self._log.check_writable()
        runs = [staged] if self.end - self._log.end <= MAX_STAGED_BYTES else _split(staged)
        for run in runs:
            data = b"".join(run)
            chunk = Chunk(self._log.end, data, self.end if run is runs[-1] else self._log.end + len(data))
            self._log.append(chunk, digest if len(runs) == 1 else None)
            self.on_written(chunk)


def _check_record_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise RecordTooLarge(f"a record of {size:,} bytes is over {MAX_RECORD_BYTES:,}. Nothing was stored.")


def _split(records: list[bytes]) -> list[list[bytes]]:
    runs: list[list[bytes]] = []
    room = 0
    for record in records:
        if room <= 0:
            runs.append([])
            room = MAX_STAGED_BYTES
        runs[-1].append(record)
        room -= len(record)
    return runs
