"""Feed verified records to what is derived from them: queues, index, state and parked messages. No I/O.

Invariant: all of them reflect exactly the records before `offset`.
"""

from typing import Any

from kerolox.store.errors import StoreError
from kerolox.store.log.chunks import TAGS_MARKER, VOID, Chunk, body_of, head_at, heads, property_value
from kerolox.store.log.digest import Digest
from kerolox.store.log.light_queues import LIGHT_MARK, light_places
from kerolox.store.log.parked_records import MARK_PREFIX, is_marked
from kerolox.store.log.tables import STATE_TOPIC, DropQueues, NextOffset, State, Trim, decode_operations
from kerolox.store.views.index import Index
from kerolox.store.views.index_files import Keyed
from kerolox.store.views.parked_table import ParkedTable
from kerolox.store.views.queue_files import ENTRY, QueueKey, Run
from kerolox.store.views.queues import Queue, Queues, TagHashes

_STATE_TOPIC = STATE_TOPIC.encode()
_ENTRY_BYTES = ENTRY.size


class Dispatcher:
    def __init__(
        self,
        segment_size_bytes: int,
        log_start: int,
        index: Index | None,
        saved: dict[str, Any] | None,
        parked: ParkedTable,
    ) -> None:
        """Go on from a checkpoint, or without one from the log's start."""
        self._segment_size_bytes = segment_size_bytes
        self.index = index
        self.parked = parked
        self.tag_hashes = TagHashes()
        self.queues = Queues(saved["queues"] if saved else None)
        self.state = State(saved["tables"] if saved else None)
        self.offset: int = saved["offset"] if saved else log_start
        self.trim_to: int = saved["trim_to"] if saved else log_start
        self.last_store_ms: int = saved["last_store_ms"] if saved else 0
        # For each closed segment: its end, and the store time of its last record.
        self.closed_segments: dict[int, int] = dict(saved["closed_segments"]) if saved else {}

    def describe(self) -> dict[str, Any]:
        """What a checkpoint keeps, and the constructor takes."""
        return {
            "offset": self.offset,
            "trim_to": self.trim_to,
            "last_store_ms": self.last_store_ms,
            "closed_segments": list(self.closed_segments.items()),
            "queues": self.queues.describe(),
            "tables": self.state.copy_tables(),
        }

    def forget_before(self, log_start: int) -> None:
        self.closed_segments = {end: ms for end, ms in self.closed_segments.items() if end > log_start}
        self.queues.dropped_at = {topic: at for topic, at in self.queues.dropped_at.items() if at > log_start}

    def dispatch(self, chunk: Chunk, limit: int, changed: dict[QueueKey, None]) -> None:
        """Take the chunk's records from `offset` until `limit` is reached, and note whose queues changed."""
        base, data, end = chunk
        position = self.offset - base
        stop = min(chunk.records_bytes(self._segment_size_bytes), limit - base)
        queues, tag_hashes, pack = self.queues.by_key, self.tag_hashes, ENTRY.pack
        keyed: list[Keyed] = []
        properties_bytes, store_ms = 0, self.last_store_ms
        while position < stop:
            _, size, topic, queue_id, queue_offset, store_ms, properties = head_at(data, position)
            key = (topic.decode(), queue_id)
            queue = queues.get(key)
            if queue is None or queue.max != queue_offset:
                if queue_offset == VOID:
                    position += size
                    continue
                queue = self._queue_at(key, queue_offset, base + position)
            queue.tail += pack(base + position, size, tag_hashes[property_value(properties, TAGS_MARKER)])
            queue.max += 1
            changed[key] = None
            if properties.find(LIGHT_MARK) >= 0:  # For bytes, `in` takes twice as long.
                self._fan_out(light_places(topic, properties), bytes(queue.tail[-ENTRY.size :]), changed)
            keyed.append((base + position, store_ms, topic, properties))
            properties_bytes += len(properties)
            if topic == _STATE_TOPIC:
                self._apply(body_of(data, position), base + position, changed)
            elif properties.startswith(MARK_PREFIX) and is_marked(topic, properties):
                self.parked.apply(properties, base + position, size)
            position += size
        self.queues.unsaved_entries += len(keyed)
        self.last_store_ms = store_ms
        if self.index:
            self.index.add(keyed, properties_bytes)
        if end <= limit and end % self._segment_size_bytes == 0:
            self.closed_segments[end] = store_ms
            self.offset = end
        else:
            self.offset = base + position

    def dispatch_digest(self, digest: Digest, end: int, changed: dict[QueueKey, None]) -> None:
        """The same for a whole chunk that this node wrote, and that closes no segment."""
        queues = self.queues.by_key
        for key, first, entries in digest.runs:
            queue = queues.get(key)
            if queue is None or queue.max != first:
                queue = self._queue_at(key, first, ENTRY.unpack_from(entries)[0])
            queue.tail += entries
            queue.max += len(entries) // _ENTRY_BYTES
            changed[key] = None
        self.queues.unsaved_entries += len(digest.keyed)
        self.last_store_ms = digest.keyed[-1][1]
        if self.index:
            self.index.add(digest.keyed, digest.properties_bytes)
        self.offset = end

    def saved_runs(self, chunk: Chunk) -> dict[Queue, Run]:
        """What each queue's files should say of these dispatched records."""
        found: dict[Queue, tuple[int, bytearray]] = {}
        for at, size, topic, queue_id, queue_offset, _, properties in heads(chunk, self._segment_size_bytes):
            offset, places = chunk.offset + at, [(topic.decode(), queue_id, queue_offset)]
            if LIGHT_MARK in properties:
                places += [(name, 0, place) for name, place in light_places(topic, properties).items()]
            for name, id_, place in places:
                queue = self.queues.by_key.get((name, id_))
                if queue and place < queue.saved and offset >= self.queues.dropped_at.get(name, 0):
                    entry = ENTRY.pack(offset, size, self.tag_hashes[property_value(properties, TAGS_MARKER)])
                    found.setdefault(queue, (place, bytearray()))[1].extend(entry)
        return {
            queue: Run(queue.key, first, bytes(entries), first <= queue.min)
            for queue, (first, entries) in found.items()
        }

    def _fan_out(self, places: dict[str, int], entry: bytes, changed: dict[QueueKey, None]) -> None:
        """Repeat a record's entry in its light queues."""
        log_offset = ENTRY.unpack(entry)[0]
        for name, place in places.items():
            queue = self._queue_at((name, 0), place, log_offset)
            queue.tail += entry
            queue.max += 1
            changed[queue.key] = None
        self.queues.unsaved_entries += len(places)

    def _queue_at(self, key: QueueKey, queue_offset: int, log_offset: int) -> Queue:
        """A queue that is new here may start at any offset, since the log may start in mid-history."""
        queue = self.queues.by_key.get(key) or self.queues.add(key, queue_offset, queue_offset)
        if queue.max != queue_offset:
            raise StoreError(
                f"the record at {log_offset:,} has queue {key[1]} of {key[0]!r} at {queue_offset:,}, "
                f"but {queue.max:,} comes next. Run `kerolox store rebuild`, or failing that `salvage`."
            )
        return queue

    def _apply(self, body: bytes, log_offset: int, changed: dict[QueueKey, None]) -> None:
        for operation in decode_operations(body):
            match operation:
                case DropQueues(topic):
                    changed.update(dict.fromkeys(self.queues.drop(topic, log_offset)))
                    self.parked.drop_topic(topic)
                case NextOffset(topic, queue_id, queue_offset):
                    self._queue_at((topic, queue_id), queue_offset, log_offset)
                    changed[topic, queue_id] = None
                case Trim(log_start):
                    self.trim_to = max(self.trim_to, log_start)
                case _:
                    self.state.apply(operation)
