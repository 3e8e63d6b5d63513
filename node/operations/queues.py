"""Read a topic's queues for an operator: from memory where that is possible, and always at a pace."""

from collections.abc import Callable
from struct import Struct
from typing import NamedTuple

from kerolox.node.broker.topics import Topic
from kerolox.node.operations.paging import Pace
from kerolox.node.operations.positions import Position
from kerolox.protocol.light_queues import LIGHT_PREFIX
from kerolox.store import Expired, Store
from kerolox.store.log.chunks import TAGS_MARKER, head_at, property_value

READ_BYTES = 256 * 1024  # The first record comes whatever its size.
STEPS_PER_RECORD = 8
BYTES_PER_STEP = 2048

_LOG_OFFSET = Struct(">28xq")


class Stored(NamedTuple):
    log_offset: int
    queue_id: int
    queue_offset: int
    store_ms: int
    properties: bytes
    data: bytes

    @property
    def tag(self) -> str:
        return property_value(self.properties, TAGS_MARKER).decode(errors="replace")


def split_records(data: bytes) -> list[Stored]:
    records, position = [], 0
    while position < len(data):
        _, size, _, queue_id, queue_offset, store_ms, properties = head_at(data, position)
        record = data[position : position + size]
        (log_offset,) = _LOG_OFFSET.unpack_from(record)
        records.append(Stored(log_offset, queue_id, queue_offset, store_ms, properties, record))
        position += size
    return records


def queue_count(topic: Topic) -> int:
    return max(topic["readQueueNums"], topic["writeQueueNums"])


class TopicReader:
    def __init__(self, store: Store, topic: str, pace: Pace) -> None:
        self.pace = pace
        self._store = store
        self._topic = topic

    def bounds(self, queue_id: int) -> tuple[int, int]:
        return self._store.queue_range(self._topic, queue_id)

    async def count_messages(self, queue_ids: range) -> int:
        total = 0
        async for part in self.pace.slices(queue_ids):
            total += sum(end - first for first, end in map(self.bounds, part))
        return total

    async def read(self, queue_id: int, queue_offset: int, count: int) -> list[Stored]:
        """Empty if the queue does not hold that offset, or no longer does."""
        wanted = (
            self._topic,
            queue_id,
            queue_offset,
            count,
            READ_BYTES,
            None,
            True,
        )  # Operators see stand-ins.
        try:
            pulled = self._store.pull_hot(*wanted) or await self._store.pull(*wanted)
        except Expired:
            await self.pace.step()
            return []
        await self.pace.step(STEPS_PER_RECORD * pulled.count + len(pulled.data) // BYTES_PER_STEP)
        records = split_records(pulled.data)
        if self._topic.startswith(LIGHT_PREFIX):  # A record's own place is that in its topic.
            return [
                each._replace(queue_id=0, queue_offset=at) for at, each in enumerate(records, queue_offset)
            ]
        return records

    async def one(self, queue_id: int, queue_offset: int) -> Stored | None:
        return next(iter(await self.read(queue_id, queue_offset, 1)), None)

    async def locate(self, queue_id: int, position: Position, log_end: int) -> int:
        """The offset, within the queue, that a position meant when the log ended at `log_end`."""
        if position.kind == "time_ms":
            offset = await self._first(queue_id, lambda record: record.store_ms >= position.value)
        elif position.kind == "before_end":
            offset = await self.first_from(queue_id, log_end) - position.value
        else:
            offset = position.value
        first, end = self.bounds(queue_id)
        return max(first, min(offset, end))

    async def first_from(self, queue_id: int, log_offset: int) -> int:
        if log_offset >= self._store.dispatched:
            return self.bounds(queue_id)[1]
        return await self._first(queue_id, lambda record: record.log_offset >= log_offset)

    async def _first(self, queue_id: int, is_late: Callable[[Stored], bool]) -> int:
        """Bisect. The answer is often at one end of the queue, so those are tried first."""
        low, high = self.bounds(queue_id)
        guesses = [low, high - 1]
        while low < high:
            middle = guesses.pop() if guesses else (low + high) // 2
            record = await self.one(queue_id, middle)
            if record and is_late(record):
                high = middle
            else:
                low = middle + 1
        return low
