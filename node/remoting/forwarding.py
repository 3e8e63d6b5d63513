"""Carry one channel's calls to the master as Remoting frames, and the master's frames back.

A client's own frames are passed on, and so are their answers. Only a node's own calls are encoded here.
Invariant: a write crosses the link at most once. If the link ends before its answer, its outcome
is unknown. What is safe to repeat goes back to the channel to be tried again.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

from kerolox.node.broker.call import ANSWER_WITHIN_S, Call
from kerolox.node.broker.errors import NotYet, OutcomeUnknown, as_refusal
from kerolox.node.broker.pulls import Pull, prepare_repeat
from kerolox.node.broker.sends import SendMessages
from kerolox.node.cluster.channel import Channel
from kerolox.node.remoting.errors import read_refusal
from kerolox.node.remoting.pulls import update_pull
from kerolox.node.remoting.requests import LINK
from kerolox.node.remoting.sends import read_receipt, send_frame
from kerolox.node.remoting.session import FrameCall, Session
from kerolox.protocol.codes import ERROR, ResponseCode
from kerolox.protocol.frames import ONE_WAY, RESPONSE, Command, FrameReader
from kerolox.replication.peer.link import Link
from kerolox.replication.peer.peers import PeerError, Peers

PURPOSE = "forward"
CLIENT_BYTES = 16  # The kind of frame that carries Remoting bytes, both ways.
DISMISSED = 17  # From a master that is handing over: send no more, and close once the writes are answered.
REDIAL_S = 0.1
GRACE_S = 0.1  # Lets the master's own answer, which says more, beat our time-out.
MAX_IN_FLIGHT = 16_384  # Frames.
MAX_DIALS = 24  # At once, of a whole node. The master drops the oldest of too many handshakes.


@dataclass(slots=True, eq=False)
class _Forwarded:
    call: Call
    repeatable: bool
    wait_until: float  # For a pull: when the master will stop holding it.
    due: float
    read: Callable[[Command], Any] | None  # A node's own call needs its answers as results.
    results: list[Any]
    unanswered: int = 0


class ForwardingLink:
    def __init__(self, peers: Peers, dials: asyncio.Semaphore, channel: Channel, master: str) -> None:
        # By an opaque of our own, with the frame's place in its call.
        # A client may use one twice, and must never get another request's answer.
        self._in_flight: dict[int, tuple[_Forwarded, int]] = {}
        self._opaque = 0
        self._peers = peers
        self._dials = dials
        self._channel = channel
        self._master = master
        self._link: Link | None = None
        self._dismissed = False
        self._reader = FrameReader()
        self._ended = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    async def run(self, on_open: Callable[[], None]) -> None:
        try:
            async with self._dials:
                link = await self._peers.dial(
                    self._master, PURPOSE, {"client": self._channel.born_host.hex()}
                )
        except PeerError:
            pass
        else:
            self._link = link
            link.start(self._on_frame, self._ended.set, self._channel.release)
            on_open()
            await self._ended.wait()
            self.close()
        await asyncio.sleep(REDIAL_S)

    def forward(self, call: Call) -> None:
        link, request = self._link, call.request
        if link is None or link.closed or self._dismissed or not link.writable or self._is_full:
            cause = f"this node cannot reach the master, {self._master}"
            raise NotYet("master_unreachable", cause, "Retry, or use another node")
        read: Callable[[Command], Any] | None = None
        if isinstance(call, FrameCall):
            frames = call.frames
        elif isinstance(request, SendMessages):
            frames, read = [send_frame(send) for send in request.sends], read_receipt
        else:
            frames, read = [LINK[type(request)].write(request)], LINK[type(request)].result
        hold_s = 0.0
        if isinstance(request, Pull):
            hold_s = request.wait_s
            update_pull(frames[0], request)
        due, results = call.deadline + hold_s + GRACE_S, [None] * len(frames) if read else []
        forwarded = _Forwarded(call, request.repeatable, self._loop.time() + hold_s, due, read, results)
        self._send(link, frames, forwarded)
        if not request.repeatable:
            call.shed()
        if forwarded.unanswered:
            self._channel.wake_at(due)

    def calls(self) -> list[Call]:
        return [forwarded.call for forwarded in self._waiting()]

    def set_reading(self, reading: bool) -> None:
        if self._link:
            (self._link.resume_reading if reading else self._link.pause_reading)()

    def expire(self, now: float) -> None:
        overdue = [forwarded for forwarded in self._waiting() if forwarded.due <= now]
        if overdue:
            self._in_flight = {key: entry for key, entry in self._in_flight.items() if entry[0].due > now}
        silent = any(self._heard_nothing_since(forwarded.wait_until) for forwarded in overdue)
        for forwarded in overdue:
            self._give_back(forwarded, f"the master, {self._master}, did not answer in time")
        if silent or self._is_done:
            self.close()  # The connection may be dead without our knowing; a new one will tell.
        self._channel.wake_at(min((entry[0].due for entry in self._in_flight.values()), default=inf))

    def dismiss(self) -> None:
        self._dismissed = True

    def close(self, *, flush: bool = False) -> None:
        """With `flush`, one-way requests that are still in our buffer go out first."""
        if self._link:
            self._link.close(flush=flush and self._link.writable)
        waiting, self._in_flight = self._waiting(), {}
        for forwarded in waiting:
            self._give_back(forwarded, f"the link to the master, {self._master}, ended before its answer")

    @property
    def _is_full(self) -> bool:
        return len(self._in_flight) >= MAX_IN_FLIGHT

    @property
    def _is_done(self) -> bool:
        return self._dismissed and all(forwarded.repeatable for forwarded, _ in self._in_flight.values())

    def _waiting(self) -> list[_Forwarded]:
        return list({forwarded: None for forwarded, _ in self._in_flight.values()})

    def _send(self, link: Link, frames: list[Command], forwarded: _Forwarded) -> None:
        parts: list[bytes] = []
        for place, frame in enumerate(frames):
            self._opaque = (self._opaque + 1) % 2**31
            clients_opaque, frame.opaque = frame.opaque, self._opaque
            parts.append(frame.encode())
            frame.opaque = clients_opaque
            if not frame.flag & ONE_WAY:
                self._in_flight[self._opaque] = (forwarded, place)
                forwarded.unanswered += 1
        link.send(CLIENT_BYTES, *parts)

    def _heard_nothing_since(self, moment: float) -> bool:
        return self._link is not None and self._link.last_heard_at <= moment and not self._channel.congested

    def _give_back(self, forwarded: _Forwarded, cause: str) -> None:
        call = forwarded.call
        if not forwarded.repeatable:
            call.refuse(OutcomeUnknown("master_lost", cause))
            return
        if isinstance(call.request, Pull):
            prepare_repeat(call, call.request, forwarded.wait_until, self._loop.time())
        self._channel.retry(call)

    def _on_frame(self, kind: int, payload: bytes) -> None:
        self._dismissed |= kind == DISMISSED
        was_full = self._is_full
        for frame in self._reader.feed(payload):
            if frame.flag & RESPONSE:
                if entry := self._in_flight.pop(frame.opaque, None):
                    self._on_answer(*entry, frame)
            elif isinstance(self._channel, Session):
                self._relay(self._channel, frame)
        if self._is_done:
            self.close(flush=True)
        elif was_full:
            self._channel.release()

    def _on_answer(self, forwarded: _Forwarded, place: int, answer: Command) -> None:
        call, results = forwarded.call, forwarded.results
        forwarded.unanswered -= 1
        if isinstance(call, FrameCall):
            call.pass_on(place, answer)
        elif forwarded.read:
            try:
                results[place] = read_refusal(answer) if ERROR in answer.fields else forwarded.read(answer)
            except Exception as error:
                results[place] = as_refusal(error)
            if not forwarded.unanswered:
                call.answer(results if forwarded.read is read_receipt else results[0])

    def _relay(self, session: Session, request: Command) -> None:
        """The master has a request for the client. Its answer goes back over this link, or nowhere."""
        opaque, silence = request.opaque, request.reply(ResponseCode.CONSUME_MSG_TIMEOUT)

        def on_answer(answer: Command | None) -> None:
            if self._link and not self._link.closed and self._link.writable:
                answer = answer or silence
                answer.opaque = opaque
                self._link.send(CLIENT_BYTES, answer.encode())

        if request.flag & ONE_WAY:
            session.send(request)
        else:
            session.ask_frame(request, self._loop.time() + ANSWER_WITHIN_S, on_answer)
