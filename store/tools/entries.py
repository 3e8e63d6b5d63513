"""Work out from records what the queue files should hold, for comparing or writing. No I/O."""

from collections.abc import Mapping

from kerolox.store.log.chunks import TAGS_MARKER, Chunk, heads, property_value
from kerolox.store.log.light_queues import LIGHT_MARK, light_places
from kerolox.store.views.index_files import Keyed
from kerolox.store.views.queue_files import ENTRY, QueueKey, Run
from kerolox.store.views.queues import TagHashes

MAX_WAITING_ENTRIES = 2**19


class _Queue:
    __slots__ = ("born_at", "entries", "is_new", "next")

    def __init__(self, born_at: int) -> None:
        self.born_at = born_at
        self.next = -1
        self.entries = bytearray()
        self.is_new = True


class Entries:
    """Unlike reput it goes on past a break in a queue, and leaves out the earlier lives of a topic."""

    def __init__(self, segment_size_bytes: int, dropped_at: Mapping[str, int]) -> None:
        self._segment_size_bytes = segment_size_bytes
        self._dropped_at = dropped_at
        self._tag_hashes = TagHashes()
        self._queues: dict[tuple[bytes, int], _Queue] = {}
        self._runs: list[Run] = []
        self._waiting = 0
        self.breaks: list[
            tuple[int, QueueKey, int, int]
        ] = []  # Log offset, queue, expected and found offset.

    @property
    def is_full(self) -> bool:
        return self._waiting >= MAX_WAITING_ENTRIES

    def add(self, chunk: Chunk) -> list[Keyed]:
        """Return the records as the index takes them."""
        keyed: list[Keyed] = []
        base, queues, tag_hashes, pack = chunk.offset, self._queues, self._tag_hashes, ENTRY.pack
        for at, size, topic, queue_id, queue_offset, store_ms, properties in heads(
            chunk, self._segment_size_bytes
        ):
            offset = base + at
            keyed.append((offset, store_ms, topic, properties))
            entry = pack(offset, size, tag_hashes[property_value(properties, TAGS_MARKER)])
            queue = queues.get((topic, queue_id))
            if queue and queue.next == queue_offset:
                queue.entries += entry
                queue.next += 1
            else:
                self._put((topic, queue_id), queue_offset, offset, entry)
            if properties.find(LIGHT_MARK) >= 0:
                for name, place in light_places(topic, properties).items():
                    self._put((name.encode(), 0), place, offset, entry)
                    self._waiting += 1
        self._waiting += len(keyed)
        return keyed

    def take_runs(self) -> list[Run]:
        for key, queue in self._queues.items():
            self._close_run(key, queue)
        runs, self._runs, self._waiting = self._runs, [], 0
        return runs

    def next_offsets(self) -> dict[QueueKey, int]:
        return {_name(key): queue.next for key, queue in self._queues.items() if queue.next >= 0}

    def _put(self, key: tuple[bytes, int], queue_offset: int, offset: int, entry: bytes) -> None:
        queue = self._queues.get(key)
        if queue is None:
            queue = self._queues[key] = _Queue(self._dropped_at.get(_name(key)[0], 0))
        if offset < queue.born_at:
            return
        if queue.next not in (-1, queue_offset):
            self.breaks.append((offset, _name(key), queue.next, queue_offset))
            self._close_run(key, queue)
        queue.entries += entry
        queue.next = queue_offset + 1

    def _close_run(self, key: tuple[bytes, int], queue: _Queue) -> None:
        if queue.entries:
            first = queue.next - len(queue.entries) // ENTRY.size
            self._runs.append(Run(_name(key), first, bytes(queue.entries), queue.is_new))
            queue.entries, queue.is_new = bytearray(), False


def _name(key: tuple[bytes, int]) -> QueueKey:
    return key[0].decode(errors="replace"), key[1]
