"""Take a timer back. A recall succeeds only if the message will never be delivered."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple

from kerolox.node.broker.access import User
from kerolox.node.broker.call import Call, Write
from kerolox.node.broker.errors import IllegalOperation, quoted
from kerolox.node.broker.scheduler import Scheduler
from kerolox.store.log.parked_records import Kind, Outcome


class Recall(Write[str]):
    """Gives the message's unique key."""

    topic: str
    handle: str

    def authorize(self, user: User) -> None:
        user.require_write(self.topic, "recall a message from")


class Handle(NamedTuple):
    """RocketMQ's, from which clients read the broker's name, and behind it our ticket."""

    topic: str
    broker: str
    due_ms: int
    unique_key: str
    ticket: int | None  # None in a handle that RocketMQ gave out, before its store was imported.

    def __str__(self) -> str:
        topic, broker, due_ms, unique_key, ticket = self
        return urlsafe_b64encode(f"v1 {topic} {broker} {due_ms} {unique_key} {ticket}".encode()).decode()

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
    def __init__(self, replica_group: str, scheduler: Scheduler) -> None:
        self._group = replica_group
        self._scheduler = scheduler

    async def recall(self, request: Recall, call: Call) -> str:
        handle, topic = Handle.parse(request.handle), request.topic
        if handle.topic != topic:
            raise _bad_handle(f"the handle is for the topic {quoted(handle.topic)}, not {quoted(topic)}")
        if handle.broker != self._group:
            raise _bad_handle(f"the handle is for the broker {quoted(handle.broker)}, not {self._group!r}")
        ticket = await self._find(handle) if handle.ticket is None else handle.ticket
        parked = await self._scheduler.open(ticket)
        if parked is None:
            outcome = await self._scheduler.store.parked_reader.outcome(ticket, handle.unique_key)
            if outcome is Outcome.DELIVERED:
                cause, remedy = "the message has been delivered", "Recall a timer before it is due"
                raise IllegalOperation("already_delivered", cause, remedy)
            if outcome is not Outcome.RECALLED:
                raise _not_pending()
            return handle.unique_key
        found = (parked.kind, parked.message.topic, parked.message.unique_key)
        if found != (Kind.TIMER, handle.topic, handle.unique_key):
            raise _not_pending()
        self._scheduler.discard(parked, Outcome.RECALLED)
        return handle.unique_key

    async def _find(self, handle: Handle) -> int:
        for parked in await self._scheduler.store.parked_reader.by_key(handle.unique_key):
            if parked.kind is Kind.TIMER and parked.message.topic == handle.topic:
                return parked.ticket
        raise _not_pending()


def _bad_handle(cause: str) -> IllegalOperation:
    return IllegalOperation("bad_handle", cause, "Give the one that the send returned")


def _not_pending() -> IllegalOperation:
    cause = "no timer is waiting under this handle"
    remedy = "It was delivered or recalled, or its topic was deleted"
    return IllegalOperation("not_pending", cause, remedy)
