"""Find what RocketMQ had yet to deliver, in a log that has been imported, and park it as ours.

RocketMQ's own marks of progress lag by seconds. So a message that they call pending still counts as
delivered if the log holds its delivered copy. In doubt it is parked, and comes twice at worst.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress

from kerolox.node.broker.due_times import TIMER_DUE
from kerolox.node.config.internal_topics import HALF_TOPIC, OUTCOME_TOPIC, SCHEDULE_TOPIC, TIMER_TOPIC
from kerolox.node.transfer.records import NO_HOST
from kerolox.node.transfer.rocketmq_files import (
    CONFIG_FOLDER,
    TIMER_CHECK,
    TRANSACTION_GROUP,
    WHEEL_MS,
)
from kerolox.node.transfer.rocketmq_tables import Tables
from kerolox.node.transfer.survey import Survey
from kerolox.protocol.limits import DELAY_LEVELS_S, RETRY_PREFIX
from kerolox.protocol.record import Record, decode_records
from kerolox.store import RecordTooLarge, Store
from kerolox.store.components import Progress
from kerolox.store.log.parked_records import REAL_QUEUE, REAL_TOPIC, Kind, Message
from kerolox.store.log.segments import SCAN_BYTES, read_or_nothing
from kerolox.store.tools.stopped import NO_LIMIT, Stopped
from kerolox.store.views.queue_entries import ENTRY

MAX_SCHEDULE_QUEUES = 1024  # One for each level, and a broker may define more than the usual 18.
MAX_UNCONFIRMED_BYTES = 8 * 2**20

_DELETES = "TIMER_DEL_UNIQKEY"
_MOST_COPIES = 64


class Pending:
    def __init__(self, source: Stopped, tables: Tables, survey: Survey, progress: Progress) -> None:
        self._source = source
        self._tables = tables
        self._exported_at = survey.exported_at  # An export has written again what was pending before it.
        self._newest_ms = survey.newest_ms  # Nothing that is due later can have been delivered.
        self._progress = progress
        self.counts: Counter[Kind] = Counter()
        self.notes: list[str] = []

    async def park_all(self, store: Store) -> None:
        self._store = store
        writer = store.begin_writing(NO_HOST)

        async def settle() -> None:
            await asyncio.sleep(0)  # The writer writes between turns of the loop.
            await store.sync()
            store.confirm(store.log_end)

        for found in (self._delays(), self._timers(), self._halves()):
            async for record, kind, due_ms in found:
                try:
                    bound = record.properties[REAL_TOPIC], int(record.properties[REAL_QUEUE])
                    message = Message.of(record)._replace(topic=bound[0], queue_id=bound[1])
                    store.parking.check_fits(message, parked=True)
                except (KeyError, ValueError, RecordTooLarge) as error:
                    cause = error if isinstance(error, RecordTooLarge) else "it names no topic and queue"
                    self.notes.append(f"The pending message {record.id} will not be delivered: {cause}.")
                    continue
                store.parking.park(message.without(TIMER_DUE), kind, due_ms)
                self.counts[kind] += 1
                if writer.end - store.confirmed > MAX_UNCONFIRMED_BYTES:
                    await settle()
        writer.close()
        await settle()

    async def _delays(self) -> AsyncIterator[tuple[Record, Kind, int]]:
        files = self._source.queue_files
        for queue_id in range(MAX_SCHEDULE_QUEUES):
            first = self._tables.delay_offsets.get(queue_id, 0)
            async for record in self._records(SCHEDULE_TOPIC, queue_id, first):
                # The queue entry has the due time, which is right even for a broker with levels of its own.
                offset, _, due_ms = ENTRY.unpack(
                    files.read((SCHEDULE_TOPIC, queue_id), record.queue_offset, 1)
                )
                if offset != record.log_offset or due_ms < record.store_ms:
                    due_ms = record.store_ms + 1000 * DELAY_LEVELS_S[min(queue_id, len(DELAY_LEVELS_S) - 1)]
                if due_ms > self._newest_ms + WHEEL_MS or not await self._was_delivered(record):
                    is_retry = record.properties.get(REAL_TOPIC, "").startswith(RETRY_PREFIX)
                    yield record, Kind.RETRY if is_retry else Kind.DELAY, due_ms

    async def _timers(self) -> AsyncIterator[tuple[Record, Kind, int]]:
        path = self._source.path / CONFIG_FOLDER / "timercheck"
        check = read_or_nothing(self._source.segments.disk, path, 0, TIMER_CHECK.size)
        read_ms, _, *reached = TIMER_CHECK.unpack(check.ljust(TIMER_CHECK.size, b"\0"))

        async def candidates() -> AsyncIterator[tuple[Record, int, str]]:
            async for record in self._records(TIMER_TOPIC, 0, 0):
                out_ms = _number(record.properties.get(TIMER_DUE))
                if out_ms >= read_ms or record.queue_offset >= min(reached):
                    yield record, out_ms, f"{record.properties.get(REAL_TOPIC)}+{record.unique_key}"

        # A far timer is written again now and then, and a recall is a timer that names another.
        newest: dict[tuple[int, str], int] = {}
        async for record, out_ms, name in candidates():
            if target := record.properties.get(_DELETES):
                newest[out_ms, target] = NO_LIMIT
            elif "TIMER_ROLL_TIMES" in record.properties and record.unique_key:
                newest[out_ms, name] = max(record.log_offset, newest.get((out_ms, name), 0))
        async for record, out_ms, name in candidates():
            last = max(newest.get((out_ms, name), 0), newest.get((out_ms, record.unique_key or ""), 0))
            if _DELETES in record.properties or record.log_offset < last:
                continue
            if out_ms > self._newest_ms + WHEEL_MS or not await self._was_delivered(record):
                asked_ms = _number(record.properties.get("TIMER_DELIVER_MS"))
                yield record, Kind.TIMER, max(asked_ms, out_ms) if asked_ms else out_ms + WHEEL_MS

    async def _halves(self) -> AsyncIterator[tuple[Record, Kind, int]]:
        """Each check writes the half again, and an outcome may name any of the copies."""
        first = self._tables.offsets.get((HALF_TOPIC, TRANSACTION_GROUP, 0), 0)
        open_halves: dict[str, int] = {}  # The queue offset of the newest copy.
        since = NO_LIMIT
        async for record in self._records(HALF_TOPIC, 0, first):
            open_halves[record.unique_key or str(record.id)] = record.queue_offset
            since = min(since, record.store_ms)
        if not open_halves:
            return
        first = await self._store.offset_at_time(OUTCOME_TOPIC, 0, 0 if first == 0 else since - 3600_000)
        async for outcome in self._records(OUTCOME_TOPIC, 0, first):
            for number in outcome.body.split(b",") if outcome.tag == "d" else ():
                if number.isdigit() and (half := await self._half(int(number))):
                    open_halves.pop(half.unique_key or str(half.id), None)
        for queue_offset in sorted(open_halves.values()):
            if (half := await self._half(queue_offset)) and not await self._was_delivered(half, after=0):
                yield half, Kind.HALF, half.store_ms

    async def _half(self, queue_offset: int) -> Record | None:
        low, high = self._store.queue_range(HALF_TOPIC, 0)
        if not low <= queue_offset < high:
            return None
        pulled = await self._store.pull(HALF_TOPIC, 0, queue_offset, 1, 0, None)
        return next(iter(decode_records(pulled.data)), None)

    async def _was_delivered(self, record: Record, after: int | None = None) -> bool:
        topic, key = record.properties.get(REAL_TOPIC), record.unique_key
        if not (topic and key):
            return False
        found = await self._store.find_by_key(topic, key, 0, NO_LIMIT, _MOST_COPIES, NO_LIMIT, unique=True)
        return any(
            copy.log_offset > (record.log_offset if after is None else after)
            and copy.reconsume_times == record.reconsume_times
            for copy in decode_records(b"".join(found))
        )

    async def _records(self, topic: str, queue_id: int, first: int) -> AsyncIterator[Record]:
        low, high = self._store.queue_range(topic, queue_id)
        offset = first = max(first, low)
        while offset < high:
            pulled = await self._store.pull(topic, queue_id, offset, 1024, SCAN_BYTES, None)
            for record in decode_records(pulled.data):
                if record.log_offset >= self._exported_at:
                    yield record
            offset = pulled.next_offset
            self._progress(f"Looking for pending messages in {topic}", offset - first, high - first)


def _number(text: str | None) -> int:
    with suppress(ValueError):
        return min(int(text or 0), NO_LIMIT // 2)
    return 0
