"""Walk through some queues of a topic at once, in the order of the log, which is also the order of time.

Invariant: a `Place` alone says where a walk stands, on any master. A `Merge` only saves the work of
finding that place in every queue again, so it can be dropped at any moment.
"""

from heapq import heappop, heappush
from typing import NamedTuple

from kerolox.node.operations.positions import Position
from kerolox.node.operations.queues import TopicReader
from kerolox.node.operations.requests import LAST, Offset
from kerolox.protocol.record import Record

MAX_PAGE_BYTES = 4 * 2**20  # The last record may go past it.
RUN_MESSAGES = 128


class Place(NamedTuple):
    start: Position
    until: Position | None  # None: it follows the log as that grows.
    began_at: Offset  # The log's end at the first page, which `latest` goes on meaning.
    log_offset: Offset  # Everything below it has been passed.
    walk: Offset  # Tells walks apart, so that each has its own Merge.


class Merge:
    def __init__(self, place: Place, queue_ids: range) -> None:
        self.place = place
        self.exhausted = False
        self._queue_ids = queue_ids
        self._next: dict[int, int] = {}
        self._stop: dict[int, int] = {}
        self._heads: list[tuple[int, int]] = []  # A heap of each queue's next log offset, and the queue.
        self._headless: dict[int, None] = {}  # The queues that are not in it.
        self._unchecked: list[int] = []  # Those that may have a message below the horizon.
        self._horizon = 0

    async def page(
        self, reader: TopicReader, log_end: int, limit: int, tags: frozenset[str] | None
    ) -> list[bytes]:
        """It may be empty while there are very many queues to look into first."""
        self.exhausted = False
        if not self._unchecked:
            self._horizon, self._unchecked = log_end, list(self._headless)
        if not (await self._enter_queues(reader) and await self._find_heads(reader)):
            return []
        records: list[bytes] = []
        size_bytes = 0
        while self._heads and self._heads[0][0] < self._horizon:
            for record, data in await self._take_run(reader, limit - len(records)):
                if tags is None or record.tag in tags:
                    records.append(data)
                    size_bytes += len(data)
            if size_bytes >= MAX_PAGE_BYTES or reader.pace.ends_page(records, limit):
                break
        self.exhausted = not self._heads and (self._horizon == log_end or self.place.until is not None)
        return records

    async def _enter_queues(self, reader: TopicReader) -> bool:
        start, until, began_at, log_offset, _ = self.place
        for queue_id in self._queue_ids[len(self._next) :]:
            first = await reader.locate(queue_id, start, began_at)
            if log_offset:
                first = max(first, await reader.first_from(queue_id, log_offset))
            self._next[queue_id] = first
            self._stop[queue_id] = await reader.locate(queue_id, until, began_at) if until else LAST
            self._headless[queue_id] = None
            self._unchecked.append(queue_id)
            await reader.pace.step(4)
            if reader.pace.page_is_due:
                break
        return len(self._next) == len(self._queue_ids)

    async def _find_heads(self, reader: TopicReader) -> bool:
        while self._unchecked:
            await self._find_head(reader, self._unchecked.pop())
            await reader.pace.step()
            if self._unchecked and reader.pace.page_is_due:
                return False
        return True

    async def _find_head(self, reader: TopicReader, queue_id: int) -> None:
        while True:
            first, end = reader.bounds(queue_id)
            offset = self._next[queue_id] = max(first, self._next[queue_id])
            if offset >= min(end, self._stop[queue_id]):
                self._headless[queue_id] = None
                return
            if record := await reader.one(queue_id, offset):  # Otherwise retention has just taken it.
                self._headless.pop(queue_id, None)
                heappush(self._heads, (record.log_offset, queue_id))
                return

    async def _take_run(self, reader: TopicReader, most: int) -> list[tuple[Record, bytes]]:
        """Take from the queue that is next, until another is. One record more is read, as its new head."""
        _, queue_id = heappop(self._heads)
        others_from = min(self._heads[0][0], self._horizon) if self._heads else self._horizon
        offset = self._next[queue_id]
        count = min(2 if self._heads else RUN_MESSAGES, self._stop[queue_id] - offset)
        records = await reader.read(queue_id, offset, count)
        run = [each for each in records[:most] if each[0].log_offset < others_from]
        if run:
            self._next[queue_id] += len(run)
            self.place = self.place._replace(log_offset=run[-1][0].log_offset + 1)
        if len(run) < len(records):
            heappush(self._heads, (records[len(run)][0].log_offset, queue_id))
        else:
            await self._find_head(reader, queue_id)
        return run
