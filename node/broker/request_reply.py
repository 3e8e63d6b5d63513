"""Request-reply: carry a responder's reply to the producer that waits for it, and then store it.

Invariant: a reply succeeds only if the requester has taken it and the log has confirmed it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import INT32, OPERATE, OPERATION, Call
from kerolox.node.broker.errors import NotYet, Refusal, quoted
from kerolox.node.broker.producers import Producers
from kerolox.node.remoting.session import as_refusal
from kerolox.protocol.address import Address
from kerolox.protocol.codes import RequestCode, ResponseCode
from kerolox.protocol.frames import Command, FrameReader
from kerolox.protocol.limits import MAX_BODY_BYTES, MAX_PROPERTIES_BYTES, REPLY_SUFFIX
from kerolox.protocol.properties import decode_properties, encode_properties
from kerolox.store.host import Host

MAX_WAITING_BYTES = 64 * 1024 * 1024  # Of replies that their requesters have yet to take.
RECONNECTING_S = 5  # For this long, a new master waits for a requester that it does not know.
PUSH_FOR_OTHER = "push_reply"  # The operation.
MAX_GROUPS_ASKED = 3  # A requester that is still there is known to nearly every replica group.

_LONG_NAMES = {
    "a": "producerGroup",
    "b": "topic",
    "c": "defaultTopic",
    "d": "defaultTopicQueueNums",
    "e": "queueId",
    "f": "sysFlag",
    "g": "bornTimestamp",
    "h": "flag",
    "i": "properties",
    "j": "reconsumeTimes",
    "k": "unitMode",
}
# Clients refuse a pushed reply that lacks a field.
_DEFAULTS = {"producerGroup": "", "defaultTopic": "", "defaultTopicQueueNums": "0", "reconsumeTimes": "0"}


def as_send(call: Call) -> Call:
    """The plain send that stores a reply. It has no field that could make it anything else."""
    given = call.request.fields
    is_compact = call.request.code == RequestCode.SEND_REPLY_MESSAGE_V2
    names = {(short if is_compact else long): long for short, long in _LONG_NAMES.items()}
    fields = {long: given[name] for name, long in names.items() if name in given}
    return Call(
        call.caller, replace(call.request, code=RequestCode.SEND_MESSAGE, fields=fields), call.deadline
    )


class Replies:
    def __init__(
        self,
        appender: Appender,
        producers: Producers,
        store_reply: Callable[[Call], None],
        store_host: bytes,
        host: Host,
    ) -> None:
        # The ways to the masters of the other replica groups.
        self.other_masters: Callable[[], list[Callable[[Command], Awaitable[Command]]]] = list
        self._appender = appender
        self._producers = producers
        self._store_reply = store_reply
        self._store_address = str(Address.unpack(store_host))
        self._host = host
        self._loop = asyncio.get_running_loop()
        self._began_at = self._loop.time()
        self._waiting_bytes = 0

    def reply(self, call: Call) -> None:
        send = as_send(call)
        client_id, size = _requester_of(send), send.size_bytes
        self._appender.writer()  # Push nothing that could not be stored now.
        requester = self._producers.of_client(client_id)
        if requester is None and self.other_masters():
            call.caller.spawn(send, self._reply_through_others(send, client_id))
            return
        if requester is None:
            cause, remedy = f"the requester {quoted(client_id)} is not connected", "Let it ask again"
            if self._loop.time() < self._began_at + RECONNECTING_S:
                raise NotYet("no_requester", cause, remedy)
            raise Refusal(ResponseCode.SYSTEM_ERROR, "no_requester", cause, remedy)

        def on_answer(answer: Command | None) -> None:
            self._waiting_bytes -= size
            try:
                if answer is None or answer.code != ResponseCode.SUCCESS:
                    cause = f"the requester {quoted(client_id)} did not say that it has the reply"
                    raise Refusal(
                        ResponseCode.SYSTEM_ERROR, "no_requester", cause, "Check it, or reply again"
                    )
                self._store_reply(send)
            except Exception as error:
                send.refuse(as_refusal(error))

        has_room = self._waiting_bytes + size <= MAX_WAITING_BYTES
        if not (has_room and requester.ask(self._pushed(send), call.deadline, on_answer)):
            cause = "replies arrive faster than their requesters take them"
            raise Refusal(ResponseCode.SERVICE_NOT_AVAILABLE, "overloaded", cause, "Reply more slowly")
        self._waiting_bytes += size

    def push_for_other(self, call: Call) -> None:
        """Another replica group has a reply, and does not know its requester."""
        requester, (push,) = (
            self._producers.of_client(call.text("client")),
            FrameReader().feed(call.request.body),
        )
        call.shed()

        def on_answer(answer: Command | None) -> None:
            call.answer({"taken": str(answer is not None and answer.code == ResponseCode.SUCCESS)})

        if not (requester and requester.ask(push, call.deadline, on_answer)):
            on_answer(None)

    async def _reply_through_others(self, send: Call, client_id: str) -> None:
        """A stock requester takes up to 30 s to greet a group that is new, or back from an outage."""
        request = Command(
            OPERATE, {OPERATION: PUSH_FOR_OTHER, "client": client_id}, self._pushed(send).encode()
        )
        for ask in self.other_masters()[:MAX_GROUPS_ASKED]:
            taken = False
            with suppress(Refusal, TimeoutError):
                async with asyncio.timeout_at(send.deadline):
                    taken = (await ask(request)).fields["taken"] == str(True)
            if taken:
                self._store_reply(send)
                return
        cause = f"the requester {quoted(client_id)} is not connected"
        raise Refusal(ResponseCode.SYSTEM_ERROR, "no_requester", cause, "Let it ask again")

    def _pushed(self, send: Call) -> Command:
        now_ms = str(self._host.wall_ms())
        properties = decode_properties(send.text("properties").encode()) | {"PUSH_REPLY_TIME": now_ms}
        added = {
            "properties": encode_properties(properties).decode(),
            "bornHost": str(Address.unpack(send.caller.born_host)),
            "storeHost": self._store_address,
            "storeTimestamp": now_ms,
        }
        return Command(
            RequestCode.PUSH_REPLY_MESSAGE_TO_CLIENT,
            _DEFAULTS | send.request.fields | added,
            send.request.body,
        )


def _requester_of(send: Call) -> str:
    """Also make the checks that storing would make too late."""
    for name in ("queueId", "sysFlag", "flag"):
        send.number(name, legal=INT32)
    send.number("bornTimestamp")
    properties = send.request.fields.get("properties", "").encode()
    client_id = decode_properties(properties).get("REPLY_TO_CLIENT")
    if not send.text("topic").endswith(REPLY_SUFFIX) or client_id is None:
        cause = f"a reply needs the topic <cluster>{REPLY_SUFFIX} and the property REPLY_TO_CLIENT"
        raise Refusal(
            ResponseCode.SYSTEM_ERROR, "bad_reply", cause, "Make it from the request that it answers"
        )
    if not 0 < len(send.request.body) <= MAX_BODY_BYTES or len(properties) > MAX_PROPERTIES_BYTES:
        cause = (
            f"the reply has a body of {len(send.request.body):,} bytes and {len(properties):,} of properties"
        )
        remedy = f"Keep them from 1 to {MAX_BODY_BYTES:,}, and within {MAX_PROPERTIES_BYTES:,}"
        raise Refusal(ResponseCode.MESSAGE_ILLEGAL, "bad_reply", cause, remedy)
    return client_id
