"""Every queue's range, and its newest entries, which wait in memory for the next checkpoint. No I/O.

Invariant: entries [min, saved) are in the queue's files, and [saved, max) are in its `tail`.
A dropped topic's files are deleted before any entry of its next life is written.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from kerolox.protocol.hashing import java_hash
from kerolox.store.views.queue_files import ENTRY, QueueKey, Run

MAX_CACHED_TAGS = 16_384
MAX_CACHED_TAG_BYTES = 256


class Queue:
    __slots__ = ("dropped", "key", "max", "min", "saved", "tail", "topic", "warm_from", "warm_log_offset")

    def __init__(self, key: QueueKey, min_offset: int, max_offset: int) -> None:
        self.key = key
        self.topic = key[0].encode()
        self.min = min_offset
        self.saved = self.max = max_offset
        self.tail = bytearray()
        self.dropped = False
        # Saved entries from this one on are in the page cache, for as long as its record is.
        self.warm_from = 0
        self.warm_log_offset = -1

    def tail_entries(self, first: int, count: int) -> bytes:
        start = (first - self.saved) * ENTRY.size
        return bytes(self.tail[start : start + count * ENTRY.size])

    def search_tail(self, log_offset: int) -> int:
        """The first queue offset in the tail whose entry is at or after this log offset, or `max`."""
        positions = range(0, len(self.tail), ENTRY.size)
        found = bisect_left(positions, log_offset, key=lambda at: ENTRY.unpack_from(self.tail, at)[0])
        return self.saved + found


class Unsaved(NamedTuple):
    dropped_topics: list[str]
    runs: list[tuple[Queue, Run]]


class Queues:
    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self.by_key: dict[QueueKey, Queue] = {}
        self._by_topic: dict[str, list[Queue]] = {}
        self._undeleted_topics: list[str] = []
        self.dropped_at: dict[str, int] = dict(saved["dropped_at"]) if saved else {}  # Log offsets.
        self.unsaved_entries = 0
        for topic, queue_id, min_offset, max_offset in saved["ranges"] if saved else ():
            self.add((topic, queue_id), min_offset, max_offset)

    def __iter__(self) -> Iterator[Queue]:
        return iter(self.by_key.values())

    def add(self, key: QueueKey, min_offset: int, max_offset: int) -> Queue:
        queue = self.by_key[key] = Queue(key, min_offset, max_offset)
        self._by_topic.setdefault(key[0], []).append(queue)
        return queue

    def drop(self, topic: str, log_offset: int) -> list[QueueKey]:
        dropped = self._by_topic.pop(topic, [])
        for queue in dropped:
            queue.dropped = True
            self.unsaved_entries -= queue.max - queue.saved
            del self.by_key[queue.key]
        self.dropped_at[topic] = log_offset
        self._undeleted_topics.append(topic)
        return [queue.key for queue in dropped]

    def describe(self) -> dict[str, Any]:
        """What a checkpoint keeps, and the constructor takes."""
        ranges = [(*queue.key, queue.min, queue.max) for queue in self]
        return {"ranges": ranges, "dropped_at": dict(self.dropped_at)}

    def unsaved(self) -> Unsaved:
        runs = [
            (queue, Run(queue.key, queue.saved, bytes(queue.tail), queue.saved <= queue.min))
            for queue in self
            if queue.tail
        ]
        return Unsaved(list(self._undeleted_topics), runs)

    def mark_saved(self, unsaved: Unsaved, hot_from: int) -> None:
        del self._undeleted_topics[: len(unsaved.dropped_topics)]
        for queue, run in unsaved.runs:
            if queue.dropped:
                continue
            if queue.warm_log_offset < hot_from:
                queue.warm_from, queue.warm_log_offset = run.first, ENTRY.unpack_from(run.entries)[0]
            del queue.tail[: len(run.entries)]
            queue.saved += len(run.entries) // ENTRY.size
            self.unsaved_entries -= len(run.entries) // ENTRY.size


class TagHashes(dict[bytes, int]):
    """A bounded cache: index it with a tag. No tag hashes to 0."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()  # Hashes of real tags. Any other in a queue entry may be damage.

    def __missing__(self, tag: bytes) -> int:
        if max(len(self), len(self.seen)) >= MAX_CACHED_TAGS:
            self.clear()
            self.seen.clear()
        code = java_hash(tag.decode(errors="replace"))
        self.seen.add(code)
        if len(tag) <= MAX_CACHED_TAG_BYTES:
            self[tag] = code
        return code
