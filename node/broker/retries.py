"""Give a group another try at a message, later each time, and in the end put it among its dead letters."""

from collections.abc import Callable

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import INT32, Call
from kerolox.node.broker.deferred_writes import Errands
from kerolox.node.broker.due_times import DELAY, TIMERS, Wait, delay_of
from kerolox.node.broker.errors import Refusal, check_name
from kerolox.node.broker.group_settings import settings_of
from kerolox.node.broker.lookups import check_reader
from kerolox.node.broker.scheduler import Depot
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.limits import DEAD_LETTER_PREFIX, DELAY_LEVELS_S, RETRY_PREFIX, group_name_fault
from kerolox.protocol.properties import UNIQUE_KEY
from kerolox.protocol.record import Record, decode_records
from kerolox.store import STATE_TOPIC
from kerolox.store.log.parked_records import PARKED_TOPIC, Kind, Message

RETRY_TOPIC = "RETRY_TOPIC"
ORIGIN_ID = "ORIGIN_MESSAGE_ID"
FIRST_LEVEL = 3


class Retries:
    def __init__(
        self, depot: Depot, appender: Appender, errands: Errands, holds_lock: Callable[[str], bool]
    ) -> None:
        self._depot = depot
        self._appender = appender
        self._errands = errands
        self._holds_lock = holds_lock

    def send_back(self, call: Call) -> None:
        group, offset = call.text("group"), call.number("offset")
        level, asked = call.number("delayLevel"), call.number("maxReconsumeTimes", -1)
        check_name(group_name_fault(group))
        self._depot.writer()
        if settings_of(self._appender.state(), group)["retryQueueNums"] <= 0:  # The group wants no retries.
            call.answer()
        else:
            self._errands.start(call, lambda: self._send_back(call, group, offset, level, asked))

    def route(self, message: Message, asked_max: int) -> tuple[Message, Wait | None]:
        """For a send to a retry topic. An ordered consumer makes one only when it has given up."""
        group = message.topic.removeprefix(RETRY_PREFIX)
        if message.reconsume_times > self._max_retries(group, asked_max) or self._holds_lock(group):
            return _dead_letter(message, group), None
        return message, self._back_off(message)

    async def _send_back(self, call: Call, group: str, offset: int, level: int, asked_max: int) -> None:
        record = await self._read(call, offset)
        properties, tries = record.properties, record.reconsume_times
        message = Message.of(record)._replace(
            topic=RETRY_PREFIX + group, queue_id=0, reconsume_times=min(tries + 1, INT32[-1])
        )
        defaults = {RETRY_TOPIC: record.topic, ORIGIN_ID: str(record.id), UNIQUE_KEY: str(record.id)}
        message = message.having({name: properties.get(name, value) for name, value in defaults.items()})
        self._appender.check_room()
        if level < 0 or tries >= self._max_retries(group, asked_max):
            self._depot.put(_dead_letter(message, group), None)
        else:
            level = min(level or FIRST_LEVEL + max(tries, 0), len(DELAY_LEVELS_S))
            message = message.having({DELAY: str(level)})
            self._depot.put(message, self._back_off(message))
        self._appender.when_confirmed(call)

    async def _read(self, call: Call, offset: int) -> Record:
        """After a failover that lost messages, another one may lie at the offset. Its id tells."""
        store, fields = self._depot.store, call.request.fields
        data = await store.find_by_offset(offset)
        record = decode_records(data)[0] if data else None
        is_message = record is not None and record.topic not in (PARKED_TOPIC, STATE_TOPIC)
        if not (data and record and is_message and _has_id(record, fields.get("originMsgId", ""))):
            cause = f"the log holds no message with this id at offset {offset}"
            raise Refusal(
                ResponseCode.SYSTEM_ERROR, "no_such_message", cause, "Check both; it may have expired"
            )
        check_reader(call, data)
        return record

    def _back_off(self, message: Message) -> Wait | None:
        wait = delay_of(message.properties, self._depot.now_ms())
        return wait._replace(kind=Kind.RETRY) if wait and wait.kind is Kind.DELAY else wait

    def _max_retries(self, group: str, asked: int) -> int:
        return asked if asked >= 0 else settings_of(self._appender.state(), group)["retryMaxTimes"]


def _has_id(record: Record, claimed: str) -> bool:
    ids = (record.unique_key, record.properties.get(ORIGIN_ID), str(record.id))
    return not claimed or claimed.upper() in [each.upper() for each in ids if each]


def _dead_letter(message: Message, group: str) -> Message:
    """Without its waits, so that a copy of it is delivered at once."""
    return message.without(DELAY, *TIMERS)._replace(topic=DEAD_LETTER_PREFIX + group, queue_id=0)
