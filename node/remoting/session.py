"""One Remoting connection: turn its frames into calls, and their results into frames.

Invariant: a client that floods, or never reads, stops being read; it does not grow our memory.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from msgspec.structs import replace

from kerolox.node.broker.call import ANSWER_WITHIN_S, Call, Push, Request
from kerolox.node.broker.errors import Refusal, as_refusal, no_namespaces, not_served
from kerolox.node.broker.sends import Send, SendMessages
from kerolox.node.broker.subscriptions import Heartbeat
from kerolox.node.cluster.channel import Channel, NodeHandlers
from kerolox.node.cluster.router import NOWHERE, Origin, Router
from kerolox.node.remoting.auth import Guard
from kerolox.node.remoting.client_requests import ClientRequests, OnAnswer
from kerolox.node.remoting.codec import OPERATE, OPERATE_ONCE, OPERATION, Codec
from kerolox.node.remoting.consumers import keep_consumers, user_of
from kerolox.node.remoting.errors import refusal_frame
from kerolox.node.remoting.quirks import in_place_of_refusal, safe_refusal
from kerolox.node.remoting.requests import CODECS, OPERATIONS, PUSHES
from kerolox.node.remoting.sends import (
    SEND_CODES,
    encode_receipts,
    read_send,
    replica_group_of,
    shed,
    take_sends,
)
from kerolox.protocol.address import Address
from kerolox.protocol.codes import ERROR, RequestCode
from kerolox.protocol.errors import ProtocolError
from kerolox.protocol.frames import ONE_WAY, RESPONSE, Command, FrameReader

log = logging.getLogger("kerolox.node")

MAX_OUTPUT_BYTES = 256 * 1024  # Gathered for one write.
MIN_UNCOPIED_BYTES = 4096  # Pieces that are smaller on average cost less to join than to write apart.
MAX_PARTIAL_BYTES = 512 * 1024 * 1024  # Of frames that have begun to arrive, on all connections together.

_ROUTE = int(RequestCode.GET_ROUTEINFO_BY_TOPIC)

A = TypeVar("A")


class Pipe(Protocol):
    """The part of a transport that a session needs."""

    def write(self, data: bytes) -> None: ...

    def writelines(self, list_of_data: list[bytes], /) -> None: ...

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def close(self) -> None: ...

    def abort(self) -> None: ...


@dataclass
class Remoting:
    """What a node's sessions share."""

    router: Router
    at_node: NodeHandlers
    guard: Guard | None
    partial_bytes: int = 0


class FrameCall(Call):
    """A call that came as one frame, or as a run of sends. A frame that is marked one-way gets no answer."""

    __slots__ = ("codec", "frames")
    caller: "Session"

    def __init__(
        self,
        session: "Session",
        request: Request[Any],
        deadline: float,
        frames: list[Command],
        codec: Codec | None,
    ) -> None:
        first = frames[0]
        one_way = bool(first.flag & ONE_WAY) and all(frame.flag & ONE_WAY for frame in frames)
        Call.__init__(self, session, request, deadline, one_way, replica_group_of(first))
        self.frames = frames
        self.codec = codec

    @property
    def size_bytes(self) -> int:
        return sum(
            len(frame.remark)
            + len(frame.body)
            + sum(map(len, frame.fields))
            + sum(map(len, frame.fields.values()))
            for frame in self.frames
        )

    @property
    def user(self) -> str:
        return user_of(self.frames[0])

    def shed(self) -> None:
        Call.shed(self)
        shed(self.frames)

    def replay(self) -> Call:
        frames = [replace(frame, flag=ONE_WAY, remark="") for frame in self.frames]
        return FrameCall(self.caller, self.request, self.deadline, frames, self.codec)

    def pass_on(self, place: int, answer: Command) -> None:
        """The master's answer to one of the frames."""
        frame = self.frames[place]
        answer.opaque, frame.flag = frame.opaque, frame.flag | ONE_WAY
        if answer.code and ERROR in answer.fields:
            self.caller.send_refusal(frame, answer)
        else:
            self.caller.send(answer)

    def _deliver(self, result: Any) -> None:
        session, frames = self.caller, self.frames
        if isinstance(result, Refusal):
            if instead := in_place_of_refusal(self.request, frames[0], result, session.router.closing):
                self._deliver(instead)
                return
            for frame in frames:
                session.refuse(frame, result, self.writes)
        elif self.codec is None:
            session.write(encode_receipts(frames, result, session.refuse_write))
            session.flush()
        elif not self.one_way:
            try:
                answer = self.codec.answer(result, frames[0])
                for piece in answer if isinstance(answer, tuple) else (answer.encode(),):
                    session.write(piece)
            except Exception as error:
                session.refuse(frames[0], as_refusal(error), self.writes)


class Session(Channel):
    def __init__(self, remoting: Remoting, pipe: Pipe, born_host: bytes, origin: Origin) -> None:
        super().__init__(remoting.router, origin, born_host, at_node=remoting.at_node)
        self.requests = ClientRequests(self.send)
        self._remoting = remoting
        self._pipe = pipe
        self._guard = remoting.guard if origin is Origin.CLIENT else None
        self._reader = FrameReader()
        self._partial_bytes = 0
        self._inbox: deque[Command] = deque()
        self._output: list[bytes] = []
        self._output_bytes = 0
        self._flush_is_due = False
        self._reading = True
        self._lingering = False
        self._logged: set[str] = set()
        remoting.router.admit(self)

    def receive(self, data: bytes) -> None:
        if self.closed:
            return
        self.last_heard_at = now = self._loop.time()
        try:
            self._inbox += self._reader.feed(data)
        except ProtocolError as fault:
            self.abort(str(fault))
            return
        if grown := self._reader.buffered_bytes - self._partial_bytes:
            self._partial_bytes += grown
            self._remoting.partial_bytes += grown
        self._flush_is_due = True
        self._pump(now)
        self.flush()
        if grown > 0 and self._remoting.partial_bytes > MAX_PARTIAL_BYTES:
            self.abort(f"unfinished frames take over {MAX_PARTIAL_BYTES:,} bytes on this node")

    def send(self, command: Command) -> None:
        self.write(command.encode())

    def write(self, frames: bytes) -> None:
        """All that one turn of the loop sends goes out in one write."""
        self._output.append(frames)
        self._output_bytes += len(frames)
        if self._output_bytes >= MAX_OUTPUT_BYTES:
            self.flush()
        elif not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self.flush)

    def refuse(self, frame: Command, refusal: Refusal, writes: bool) -> None:
        self.router.counters.refusals[refusal.error] += 1
        if not frame.flag & ONE_WAY:
            for_node = self.origin is Origin.PEER and self.born_host == NOWHERE
            self.send_refusal(frame, refusal_frame(refusal, frame, writes=writes, for_node=for_node))

    def send_refusal(self, frame: Command, refusal: Command) -> None:
        """Only the node that a client reached suits it to that client, since a node awaits every answer."""
        safe = safe_refusal(frame, refusal) if self.origin is Origin.CLIENT else refusal
        if safe is not refusal:
            self._log_once(refusal.fields[ERROR], refusal.remark)
        if safe:
            self.send(safe)

    def refuse_write(self, frame: Command, refusal: Refusal) -> None:
        self.refuse(frame, refusal, True)

    def flush(self) -> None:
        self._flush_is_due = False
        if output := self._output:
            size, self._output, self._output_bytes = self._output_bytes, [], 0
            if not self.closed:
                try:
                    if len(output) > 1 and size > len(output) * MIN_UNCOPIED_BYTES:
                        self._pipe.writelines(output)
                    else:
                        self._pipe.write(b"".join(output))
                except RuntimeError:  # uvloop's word for a loss that we have yet to hear of.
                    pass

    def tell(self, push: Push[None]) -> None:
        self.send(replace(PUSHES[type(push)].write(push), flag=ONE_WAY))

    def ask(self, push: Push[A], due: float) -> Awaitable[A | None]:
        codec = PUSHES[type(push)]
        result: asyncio.Future[A | None] = self._loop.create_future()

        def on_answer(answer: Command | None) -> None:
            if not result.done():
                result.set_result(codec.result(answer) if answer else None)

        self.ask_frame(codec.write(push), due, on_answer)
        return result

    def ask_frame(self, request: Command, due: float, on_answer: OnAnswer) -> None:
        if self.closed or not self.writable or not self.requests.ask(request, due, on_answer):
            on_answer(None)

    def linger(self) -> bool:
        """The client has closed. Say whether we stay, to pass on the one-way requests that we still hold."""
        self.held = deque(entry for entry in self.held if _has_one_way(entry[0]))
        self._lingering = bool(self.held)
        return self._lingering

    def abort(self, reason: str | None = None) -> None:
        if reason:
            log.warning("Closed the connection from %s: %s.", Address.unpack(self.born_host), reason)
        super().abort()

    def on_lost(self) -> None:
        super().on_lost()
        self.requests.close()
        self._inbox.clear()
        self._remoting.partial_bytes -= self._partial_bytes
        self._partial_bytes = 0

    def _hang_up(self, *, flush: bool) -> None:
        if flush:
            self.flush()
        (self._pipe.close if flush else self._pipe.abort)()

    def _on_room(self) -> None:
        self._pump(self._loop.time())
        if self._lingering and not self.held:
            self.abort()

    def _pump(self, now: float) -> None:
        inbox, deadline = self._inbox, now + ANSWER_WITHIN_S
        while inbox and self.writable and not ((self.held or self._slow) and self.is_full):
            if inbox[0].flag & RESPONSE:
                self.requests.take_answer(inbox.popleft())
            elif inbox[0].code in SEND_CODES:
                self._take_sends(deadline)
            else:
                self._take_request(inbox.popleft(), deadline)
        if self._reading == bool(inbox) and not self.closed:
            self._reading = not inbox
            (self._pipe.resume_reading if self._reading else self._pipe.pause_reading)()

    def _take_sends(self, deadline: float) -> None:
        frames, sends = take_sends(
            self._inbox, self._admit_send if self._guard else read_send, self.refuse_write
        )
        if sends:
            self.submit(FrameCall(self, SendMessages(sends), deadline, frames, None))

    def _admit_send(self, frame: Command) -> Send:
        return cast(Guard, self._guard).admit(frame, read_send, None, self)

    def _take_request(self, frame: Command, deadline: float) -> None:
        codec, guard = CODECS.get(frame.code), self._guard
        if frame.code in (OPERATE, OPERATE_ONCE) and self.origin is Origin.PEER:
            codec = OPERATIONS.get(frame.fields.get(OPERATION, ""))
        read, rights = (codec.read, codec.rights) if codec else (_not_served, None)
        try:
            # Stock producers hide why a route was refused, so they get theirs, and hear of it as they send.
            if frame.fields.get("ns") and frame.code != _ROUTE:
                raise no_namespaces(frame.fields["ns"])
            request = guard.admit(frame, read, rights, self) if guard else read(frame)
        except Exception as error:
            self.refuse(frame, as_refusal(error), codec is not None and codec.kind.writes is True)
        else:
            if type(request) is Heartbeat and request.left_out:
                self._leave_out(request, frame, request.left_out)
            self.submit(FrameCall(self, request, deadline, [frame], codec))

    def _leave_out(self, beat: Heartbeat, frame: Command, refusal: Refusal) -> None:
        """The rest goes on. Its consumers need a success, from which they learn the broker's version."""
        self._log_once(refusal.error, str(refusal))
        keep_consumers(frame, beat.consumers)
        if not beat.consumers:
            self.refuse(frame, refusal, False)
            frame.flag |= ONE_WAY

    def _log_once(self, error: str, remark: str) -> None:
        """For a refusal whose reason the client will not see."""
        if error not in self._logged:
            self._logged.add(error)
            log.warning("Refused a client at %s: %s", Address.unpack(self.born_host).host, remark)


def _has_one_way(call: Call) -> bool:
    return isinstance(call, FrameCall) and any(frame.flag & ONE_WAY for frame in call.frames)


def _not_served(frame: Command) -> Request[Any]:
    raise not_served(f"request code {frame.code}")
