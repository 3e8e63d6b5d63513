"""Pull one queue into the prefetch, with one long poll after another."""

import asyncio
import logging

from kerolox.client.arguments import Filter, Start, epoch_ms
from kerolox.client.connection import DEAD_AFTER_S
from kerolox.client.masters import Masters, number_in
from kerolox.client.prefetch import MESSAGES_PER_PULL, Cursor, Prefetch
from kerolox.client.tasks import now
from kerolox.protocol.codes import PULL_HAS_FILTER, PULL_MAY_WAIT, SEEK, RequestCode, ResponseCode
from kerolox.protocol.frames import Command
from kerolox.protocol.light_queues import LIGHT_PREFIX, light_offset
from kerolox.protocol.record import QueueOffset, decode_records

log = logging.getLogger("kerolox.client")

LONG_POLL_S = 15
PULL_TIMEOUT_S = LONG_POLL_S + 5 + DEAD_AFTER_S  # RocketMQ looks for expired polls every 5 s.
SHORTEST_EMPTY_PULL_S = 0.05  # Never spin on instant, empty answers.

_PULL_ANSWERS = (
    ResponseCode.SUCCESS,
    ResponseCode.PULL_NOT_FOUND,
    ResponseCode.PULL_RETRY_IMMEDIATELY,
    ResponseCode.PULL_OFFSET_MOVED,
)


class Reader:
    def __init__(self, masters: Masters, prefetch: Prefetch, group: str) -> None:
        self._masters = masters
        self._prefetch = prefetch
        self._group = group

    def request(self, code: RequestCode, cursor: Cursor, **fields: object) -> Command:
        queue = cursor.queue
        fields.update(consumerGroup=self._group, topic=cursor.topic, queueId=queue.id, bname=queue.group)
        return Command(code, {name: str(value) for name, value in fields.items()})

    async def offset_at(self, cursor: Cursor, place: Start, deadline: float) -> int:
        if isinstance(place, str):
            request = self.request(
                RequestCode.GET_MAX_OFFSET if place == "latest" else RequestCode.GET_MIN_OFFSET, cursor
            )
        else:
            request = self.request(
                RequestCode.SEARCH_OFFSET_BY_TIMESTAMP, cursor, timestamp=max(0, epoch_ms(place, "a time"))
            )
        action = f"find where to start in {cursor.topic!r}"
        response = await self._masters.insist(cursor.topic, cursor.queue.group, request, action, deadline)
        return number_in(response, "offset")

    async def pull(self, cursor: Cursor, offset: int, filter: Filter) -> None:
        request = self.request(
            RequestCode.PULL_MESSAGE,
            cursor,
            queueOffset=offset,
            maxMsgNums=MESSAGES_PER_PULL,
            sysFlag=PULL_MAY_WAIT | PULL_HAS_FILTER,
            commitOffset=0,
            suspendTimeoutMillis=LONG_POLL_S * 1000,
            subscription=filter.expression,
            subVersion=0,
            expressionType=filter.kind,
        )
        asked_at = now()
        response = await self._masters.insist(
            cursor.topic,
            cursor.queue.group,
            request,
            f"read from {cursor.topic!r}",
            asked_at + 2 * PULL_TIMEOUT_S,
            answers=_PULL_ANSWERS,
            try_s=PULL_TIMEOUT_S,
        )
        next_offset = number_in(response, "nextBeginOffset")
        if response.code == ResponseCode.PULL_OFFSET_MOVED:
            await self._follow_move(cursor, offset, next_offset, response)
        elif next_offset == offset:
            await asyncio.sleep(asked_at + SHORTEST_EMPTY_PULL_S - now())
        else:
            records = decode_records(response.body) if response.code == ResponseCode.SUCCESS else []
            if filter.tags:  # RocketMQ compares only the tags' hashes.
                records = [record for record in records if record.tag in filter.tags]
            if cursor.topic.startswith(LIGHT_PREFIX):  # Its records carry their offsets in the parent topic.
                for record in records:
                    place = light_offset(record.properties, cursor.topic)
                    record.queue_offset = QueueOffset(offset if place is None else place)
            self._prefetch.add(cursor, records, next_offset)

    async def _follow_move(self, cursor: Cursor, offset: int, next_offset: int, response: Command) -> None:
        first, end = number_in(response, "minOffset"), number_in(response, "maxOffset")
        where = f"queue {cursor.queue.id} of {cursor.topic!r} on {cursor.queue.group}"
        if SEEK in response.fields or first <= offset <= end:  # RocketMQ does not mark a seek.
            async with cursor.committing:  # A commit of the old place must not follow our next pull.
                self._prefetch.move(cursor, next_offset)
                cursor.committed = next_offset
            log.info("An operator moved %s to offset %d.", where, next_offset)
            return
        if offset > end:
            # The queue began again. The broker suggests its end, which would skip all that it holds.
            next_offset = first
        log.warning("Offset %d is no longer in %s. Going on from %d.", offset, where, next_offset)
        self._prefetch.add(cursor, [], next_offset)
        await asyncio.sleep(SHORTEST_EMPTY_PULL_S)
