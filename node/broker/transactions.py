"""Commit or roll back half messages, and ask their producers about those that stay undecided.

Invariant: the first verdict in the log is the only one. A verdict must name the half's ticket, producer
group and unique key, so it never lands on another message that got the same ticket after a failover.
"""

import logging
from collections.abc import Awaitable

from kerolox.node.broker.access import User
from kerolox.node.broker.call import Call, Int64, Push, Write
from kerolox.node.broker.due_times import CHECK_TIMES, IS_HALF, PRODUCER_GROUP, Due, delay_of, first_check
from kerolox.node.broker.errors import AccessDenied, IllegalOperation, Invalid, NotFound, quoted
from kerolox.node.broker.producers import Producers
from kerolox.node.broker.scheduler import Scheduler
from kerolox.node.broker.subscriptions import MAX_PRODUCER_GROUP_LENGTH
from kerolox.node.config.internal_topics import GIVEN_UP_TOPIC
from kerolox.node.config.rights import writer_may
from kerolox.protocol.flags import TRANSACTION_COMMIT
from kerolox.store.log.parked_records import Kind, Message, Outcome, Parked

log = logging.getLogger("kerolox.node")

CHECK_INTERVAL_MS = 30_000
MAX_CHECKS = 15
NO_PRODUCER_MS = 1000


class EndTransaction(Write[None]):
    ticket: Int64
    commit: bool | None  # None if the producer wants to be asked later.
    producer_group: str
    unique_keys: list[str]  # Whichever the client knows the message by, the likeliest first.
    writer: str | None = None

    def authorize(self, user: User) -> None:
        """The half message knows its topic, so the master judges that by `writer`."""
        if not user.rights.writes_any_topic:
            raise user.denied("end transactions of", self.producer_group, "write")


class CheckTransaction(Push[None]):
    replica_group: str
    half: Parked  # With the message as the producer is to see it.


class Transactions:
    def __init__(self, replica_group: str, scheduler: Scheduler, producers: Producers) -> None:
        self._group = replica_group
        self._scheduler = scheduler
        self._producers = producers

    def begin(self, message: Message, producer_group: str) -> tuple[Message, Due]:
        """The half message for a send, and the time of its first check."""
        producer_group = message.properties.get(PRODUCER_GROUP, producer_group)
        _check_producer_group(producer_group)
        now_ms = self._scheduler.now_ms()
        delay_of(message.properties, now_ms)  # What is wrong with it is said now, and not at the commit.
        half = message.without(CHECK_TIMES).having(
            {PRODUCER_GROUP: producer_group, "__transactionId__": message.unique_key}
        )
        return half, first_check(message.properties, now_ms)

    def end(self, request: EndTransaction, call: Call) -> Awaitable[None] | None:
        if request.commit is not None:
            if (parked := self._scheduler.open_hot(request.ticket)) is None:
                return self._end_slowly(request, call)
            self._decide(request, parked)
        return None

    def check(self, half: Parked) -> None:
        """Only a check that reaches a producer counts, so an outage of theirs costs no transaction."""
        message, scheduler = half.message, self._scheduler
        checks, producer_group = _checks(message), message.properties.get(PRODUCER_GROUP, "")
        if checks >= MAX_CHECKS:
            scheduler.release(half, message._replace(topic=GIVEN_UP_TOPIC))
            log.warning(
                "The producer group %s left the transaction %s undecided through %d checks. It is now in %s.",
                *(quoted(producer_group), quoted(message.unique_key), checks, GIVEN_UP_TOPIC),
            )
            return
        members = [
            each for each in self._producers.callers_of(producer_group, message.topic) if not each.congested
        ]
        if not members:  # The more there are, the longer they wait: about a thousand are read each second.
            wait_ms = max(NO_PRODUCER_MS, scheduler.store.parked.counts[Kind.HALF])
            scheduler.store.parked.postpone(half.ticket, scheduler.now_ms() + wait_ms)
            return
        message = message.having({CHECK_TIMES: str(checks + 1)})
        scheduler.park_again(half, message, Due(Kind.HALF, scheduler.now_ms() + CHECK_INTERVAL_MS))
        members[(half.ticket + checks) % len(members)].tell(
            CheckTransaction(self._group, half._replace(message=message))
        )

    async def _end_slowly(self, request: EndTransaction, call: Call) -> None:
        if parked := await self._scheduler.open(request.ticket):
            self._decide(request, parked)
        elif not call.one_way:
            reader = self._scheduler.store.parked_reader
            _check_repeat(request, await reader.outcome(request.ticket, request.unique_keys[0]))

    def _decide(self, request: EndTransaction, parked: Parked) -> None:
        message = parked.message
        is_named = message.unique_key in request.unique_keys
        if not is_named or message.properties.get(PRODUCER_GROUP) != request.producer_group:
            raise _no_such_half()
        if not writer_may(request.writer, message.topic):
            cause, remedy = "this user may not send to the message's topic", "Allow it in that user's `write`"
            raise AccessDenied("access_denied", cause, remedy)
        if parked.kind is not Kind.HALF:  # It was committed, and now waits for its delay.
            _check_repeat(request, Outcome.DELIVERED)
        elif request.commit:
            self._commit(parked, message.without(IS_HALF))
        else:
            self._scheduler.discard(parked, Outcome.ROLLED_BACK)

    def _commit(self, half: Parked, message: Message) -> None:
        if due := delay_of(message.properties, self._scheduler.now_ms()):
            self._scheduler.park_again(half, message, due)
        else:
            self._scheduler.release(half, message._replace(sys_flag=message.sys_flag | TRANSACTION_COMMIT))


def _check_producer_group(name: str) -> None:
    """Unlike a consumer group's, this name is part of no topic's. It need only fit into a property."""
    if not (0 < len(name) <= MAX_PRODUCER_GROUP_LENGTH and name.isprintable()):
        remedy = f"Use 1 to {MAX_PRODUCER_GROUP_LENGTH} printable characters"
        raise Invalid("illegal_name", f"{quoted(name)} is not a legal producer group", remedy)


def _checks(message: Message) -> int:
    text = message.properties.get(CHECK_TIMES, "")
    return int(text) if text.isdecimal() else 0


def _check_repeat(request: EndTransaction, outcome: Outcome | None) -> None:
    """To repeat a verdict is harmless, and to reverse it impossible."""
    if outcome not in (Outcome.DELIVERED, Outcome.ROLLED_BACK):
        raise _no_such_half()
    if (outcome is Outcome.DELIVERED) != request.commit:
        cause = f"the transaction has been {'committed' if outcome is Outcome.DELIVERED else 'rolled back'}"
        remedy = "Make the producer's answers to checks agree with its own verdicts"
        raise IllegalOperation(f"already_{outcome}", cause, remedy)


def _no_such_half() -> NotFound:
    cause = "no undecided half message has this offset, message id and producer group"
    remedy = "Give those of the send; it may also have been decided long ago, or lost its topic"
    return NotFound("no_such_message", cause, remedy)
