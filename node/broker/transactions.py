"""Commit or roll back half messages, and ask their producers about those that stay undecided.

Invariant: the first verdict in the log is the only one. A verdict must name the half's ticket, producer
group and unique key, so it never lands on another message that got the same ticket after a failover.
"""

import logging

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import Call
from kerolox.node.broker.deferred_writes import Errands
from kerolox.node.broker.due_times import CHECK_TIMES, IS_HALF, PRODUCER_GROUP, Wait, delay_of, first_check
from kerolox.node.broker.errors import Refusal, check_name, invalid, quoted
from kerolox.node.broker.producers import Producers
from kerolox.node.broker.scheduler import Depot
from kerolox.node.broker.topics import GIVEN_UP_TOPIC, HALF_TOPIC
from kerolox.node.config.rights import WRITER, writer_may
from kerolox.protocol.codes import TRANSACTION_COMMIT, TRANSACTION_ROLLBACK, RequestCode, ResponseCode
from kerolox.protocol.frames import ONE_WAY, Command
from kerolox.protocol.limits import group_name_fault
from kerolox.protocol.properties import encode_properties
from kerolox.protocol.record import encode_record
from kerolox.store.log.parked_records import Kind, Message, Outcome, Parked

log = logging.getLogger("kerolox.node")

CHECK_INTERVAL_MS = 30_000
MAX_CHECKS = 15
NO_PRODUCER_MS = 1000

_UNDECIDED = 0


class Transactions:
    def __init__(
        self, group: str, depot: Depot, appender: Appender, errands: Errands, producers: Producers
    ) -> None:
        self._group = group
        self._depot = depot
        self._appender = appender
        self._errands = errands
        self._producers = producers

    def begin(self, message: Message, producer_group: str) -> tuple[Message, Wait]:
        """The half message for a send, and the time of its first check."""
        producer_group = message.properties.get(PRODUCER_GROUP, producer_group)
        check_name(group_name_fault(producer_group))
        now_ms = self._depot.now_ms()
        delay_of(message.properties, now_ms)  # What is wrong with it is said now, and not at the commit.
        half = message.without(CHECK_TIMES).having(
            {PRODUCER_GROUP: producer_group, "__transactionId__": message.unique_key}
        )
        return half, first_check(message.properties, now_ms)

    def end(self, call: Call) -> None:
        verdict, ticket = call.number("commitOrRollback"), call.number("tranStateTableOffset")
        if verdict == _UNDECIDED:
            call.answer()
        elif verdict not in (TRANSACTION_COMMIT, TRANSACTION_ROLLBACK):
            remedy = "Give 8 to commit, 12 to roll back, or 0 to be asked later"
            raise invalid("bad_field", f"commitOrRollback is {verdict}", remedy)
        elif parked := self._depot.open_hot(ticket):
            self._decide(call, parked, verdict)
        else:
            self._errands.start(call, lambda: self._end_slowly(call, ticket, verdict))

    def check(self, half: Parked) -> None:
        """Only a check that reaches a producer counts, so an outage of theirs costs no transaction."""
        message, depot = half.message, self._depot
        checks, producer_group = _checks(message), message.properties.get(PRODUCER_GROUP, "")
        if checks >= MAX_CHECKS:
            depot.release(half, message._replace(topic=GIVEN_UP_TOPIC))
            log.warning(
                "The producer group %s left the transaction %s undecided through %d checks. It is now in %s.",
                *(quoted(producer_group), quoted(message.unique_key), checks, GIVEN_UP_TOPIC),
            )
            return
        members = [
            each for each in self._producers.of_group(producer_group, message.topic) if not each.congested
        ]
        if not members:  # The more there are, the longer they wait: about a thousand are read each second.
            wait_ms = max(NO_PRODUCER_MS, depot.store.parked.counts[Kind.HALF])
            depot.store.parked.postpone(half.ticket, depot.now_ms() + wait_ms)
            return
        message = message.having({CHECK_TIMES: str(checks + 1)})
        depot.park_again(half, message, Wait(Kind.HALF, depot.now_ms() + CHECK_INTERVAL_MS))
        members[(half.ticket + checks) % len(members)].send(self._question(half, message))

    async def _end_slowly(self, call: Call, ticket: int, verdict: int) -> None:
        if parked := await self._depot.open(ticket):
            self._decide(call, parked, verdict)
        elif not call.request.flag & ONE_WAY:
            outcome = await self._depot.store.parked_reader.outcome(ticket, _message_ids(call)[0])
            _answer_again(call, verdict, outcome)

    def _decide(self, call: Call, parked: Parked, verdict: int) -> None:
        message, fields = parked.message, call.request.fields
        is_named = message.unique_key in _message_ids(call)
        if not is_named or message.properties.get(PRODUCER_GROUP) != call.text("producerGroup"):
            raise _no_such_half()
        if not writer_may(fields.get(WRITER), message.topic):
            cause, remedy = "this user may not send to the message's topic", "Allow it in that user's `write`"
            raise Refusal(ResponseCode.NO_PERMISSION, "access_denied", cause, remedy)
        if parked.kind is not Kind.HALF:  # It was committed, and now waits for its delay.
            _answer_again(call, verdict, Outcome.DELIVERED)
            return
        self._appender.check_room()
        if verdict == TRANSACTION_ROLLBACK:
            self._depot.discard(parked, Outcome.ROLLED_BACK)
        else:
            self._commit(parked, message.without(IS_HALF))
        self._appender.when_confirmed(call)

    def _commit(self, half: Parked, message: Message) -> None:
        if wait := delay_of(message.properties, self._depot.now_ms()):
            self._depot.park_again(half, message, wait)
        else:
            self._depot.release(half, message._replace(sys_flag=message.sys_flag | TRANSACTION_COMMIT))

    def _question(self, half: Parked, message: Message) -> Command:
        record = half.record
        fields = {
            "tranStateTableOffset": str(half.ticket),
            "commitLogOffset": str(record.log_offset),
            "msgId": message.unique_key,
            "transactionId": message.unique_key,
            "offsetMsgId": str(record.id),
            "topic": HALF_TOPIC,
            "bname": self._group,
        }
        body = encode_record(
            message.topic.encode(), message.queue_id, half.ticket, record.log_offset, message.flag,
            message.sys_flag, message.born_ms, message.born_host, record.store_ms, record.store_host,
            message.reconsume_times, message.body, encode_properties(message.properties),
        )  # fmt: skip
        return Command(RequestCode.CHECK_TRANSACTION_STATE, fields, body, flag=ONE_WAY)


def _checks(message: Message) -> int:
    text = message.properties.get(CHECK_TIMES, "")
    return int(text) if text.isdecimal() else 0


def _message_ids(call: Call) -> list[str]:
    """Both hold the unique key. A client that gave the message none knows ours only as the first."""
    ids = [found for name in ("transactionId", "msgId") if (found := call.request.fields.get(name))]
    return ids or [call.text("msgId")]


def _answer_again(call: Call, verdict: int, outcome: Outcome | None) -> None:
    """To repeat a verdict is harmless, and to reverse it impossible."""
    if outcome not in (Outcome.DELIVERED, Outcome.ROLLED_BACK):
        raise _no_such_half()
    if (outcome is Outcome.DELIVERED) != (verdict == TRANSACTION_COMMIT):
        cause = f"the transaction has been {'committed' if outcome is Outcome.DELIVERED else 'rolled back'}"
        remedy = "Make the producer's answers to checks agree with its own verdicts"
        raise Refusal(ResponseCode.ILLEGAL_OPERATION, f"already_{outcome}", cause, remedy)
    call.answer()


def _no_such_half() -> Refusal:
    cause = "no undecided half message has this offset, message id and producer group"
    remedy = "Give those of the send; it may also have been decided long ago, or lost its topic"
    return Refusal(ResponseCode.SYSTEM_ERROR, "no_such_message", cause, remedy)
