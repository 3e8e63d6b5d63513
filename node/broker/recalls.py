"""Take a timer back. A recall succeeds only if the message will never be delivered."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import Call
from kerolox.node.broker.deferred_writes import Errands
from kerolox.node.broker.errors import Refusal, quoted
from kerolox.node.broker.scheduler import Depot
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.limits import REGION
from kerolox.store.log.parked_records import Kind, Outcome


class Handle(NamedTuple):
    """RocketMQ's, from which clients read the broker's name, and behind it our ticket."""

    topic: str
    broker: str
    due_ms: int
    unique_key: str
    ticket: int | None  # None in a handle that RocketMQ gave out, before its store was imported.

    def __str__(self) -> str:
        return urlsafe_b64encode(" ".join(map(str, ("v1", *self))).encode()).decode()

    @classmethod
    def parse(cls, text: str) -> "Handle":
        try:
            version, topic, broker, due_ms, *rest = urlsafe_b64decode(text + "==").decode().split(" ")
            ticket = int(rest.pop()) if len(rest) > 1 else None
            if version == "v1" and rest:
                return cls(topic, broker, int(due_ms), " ".join(rest), ticket)
        except ValueError:
            pass
        raise _bad_handle(f"{quoted(text)} is not a recall handle")


class Recalls:
    def __init__(self, group: str, depot: Depot, appender: Appender, errands: Errands) -> None:
        self._group = group
        self._depot = depot
        self._appender = appender
        self._errands = errands

    def recall(self, call: Call) -> None:
        handle, topic = Handle.parse(call.text("recallHandle")), call.text("topic")
        if handle.topic != topic:
            raise _bad_handle(f"the handle is for the topic {quoted(handle.topic)}, not {quoted(topic)}")
        if handle.broker != self._group:
            raise _bad_handle(f"the handle is for the broker {quoted(handle.broker)}, not {self._group!r}")
        self._depot.parking()
        self._errands.start(call, lambda: self._recall(call, handle))

    async def _recall(self, call: Call, handle: Handle) -> None:
        ticket = await self._find(handle) if handle.ticket is None else handle.ticket
        parked = await self._depot.open(ticket)
        answer = {"msgId": handle.unique_key, "MSG_REGION": REGION}
        if parked is None:
            outcome = await self._depot.store.parked_reader.outcome(ticket, handle.unique_key)
            if outcome is Outcome.DELIVERED:
                cause, remedy = "the message has been delivered", "Recall a timer before it is due"
                raise Refusal(ResponseCode.ILLEGAL_OPERATION, "already_delivered", cause, remedy)
            if outcome is not Outcome.RECALLED:
                raise _not_pending()
            call.answer(answer)
            return
        found = (parked.kind, parked.message.topic, parked.message.unique_key)
        if found != (Kind.TIMER, handle.topic, handle.unique_key):
            raise _not_pending()
        self._appender.check_room()
        self._depot.discard(parked, Outcome.RECALLED)
        self._appender.when_confirmed(call, answer)

    async def _find(self, handle: Handle) -> int:
        for parked in await self._depot.store.parked_reader.by_key(handle.unique_key):
            if parked.kind is Kind.TIMER and parked.message.topic == handle.topic:
                return parked.ticket
        raise _not_pending()


def _bad_handle(cause: str) -> Refusal:
    return Refusal(ResponseCode.ILLEGAL_OPERATION, "bad_handle", cause, "Give the one that the send returned")


def _not_pending() -> Refusal:
    cause = "no timer is waiting under this handle"
    remedy = "It was delivered or recalled, or its topic was deleted"
    return Refusal(ResponseCode.ILLEGAL_OPERATION, "not_pending", cause, remedy)
