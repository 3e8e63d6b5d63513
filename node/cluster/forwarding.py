"""Carry one client's requests to the master, and the master's frames back.

Invariant: a write crosses the link at most once. If the link ends before its answer, its outcome
is unknown. Everything else is safe to repeat, and goes back to the session to be tried again.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from kerolox.node.broker.call import ANSWER_WITHIN_S, Call, Caller
from kerolox.node.broker.errors import WRITES, NotYet, unknown_outcome
from kerolox.node.broker.pulls import PULLS, prepare_repeat, wait_s
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.frames import ONE_WAY, RESPONSE, Command, FrameReader
from kerolox.replication.peer.link import Link
from kerolox.replication.peer.peers import PeerError, Peers

PURPOSE = "forward"
CLIENT_BYTES = 16  # The kind of frame that carries Remoting bytes, both ways.
DISMISSED = 17  # From a master that is handing over: send no more, and close once the writes are answered.
REDIAL_S = 0.1
GRACE_S = 0.1  # Lets the master's own answer, which says more, beat our time-out.
MAX_IN_FLIGHT = 16_384
MAX_DIALS = 24  # At once, of a whole node. The master drops the oldest of too many handshakes.


class Forwarded(NamedTuple):
    call: Call
    wait_until: float  # For a pull: when the master will stop holding it.
    due: float


class Upstream:
    def __init__(self, caller: Caller, master: str, peers: Peers, on_ready: Callable[[], None]) -> None:
        # By an opaque of our own. A client may use one twice, and must never get another request's answer.
        self.in_flight: dict[int, Forwarded] = {}
        self._opaque = 0
        self._caller = caller
        self._master = master
        self._peers = peers
        self._on_ready = on_ready  # The link is up, or has room again.
        self._link: Link | None = None
        self._dismissed = False
        self._reader = FrameReader()
        self._ended = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    async def run(self, dials: asyncio.Semaphore, on_open: Callable[[], None]) -> None:
        """Return when it is time to dial again."""
        try:
            async with dials:
                link = await self._peers.dial(self._master, PURPOSE, {"client": self._caller.born_host.hex()})
        except PeerError:
            pass
        else:
            self._link = link
            link.on_frame, link.on_close, link.on_writable = self._on_frame, self._ended.set, self._on_ready
            link.start()
            on_open()
            await self._ended.wait()
            self.close()
        await asyncio.sleep(REDIAL_S)

    def forward(self, call: Call) -> float | None:
        """Return when its answer is due, if it has one."""
        link, request = self._link, call.request
        if (
            link is None
            or link.closed
            or self._dismissed
            or not link.writable
            or len(self.in_flight) >= MAX_IN_FLIGHT
        ):
            cause = f"this node cannot reach the master, {self._master}"
            raise NotYet("master_unreachable", cause, "Retry, or use another node")
        hold_s = wait_s(call) if request.code in PULLS else 0
        self._opaque = (self._opaque + 1) % 2**31
        clients_opaque, request.opaque = request.opaque, self._opaque
        link.send(CLIENT_BYTES, request.encode())
        request.opaque = clients_opaque
        if request.flag & ONE_WAY:
            return None
        if request.code in WRITES:
            call.shed()  # It is never sent again.
        due = call.deadline + hold_s + GRACE_S
        self.in_flight[self._opaque] = Forwarded(call, self._loop.time() + hold_s, due)
        return due

    def set_reading(self, reading: bool) -> None:
        if self._link:
            (self._link.resume_reading if reading else self._link.pause_reading)()

    def expire(self, now: float) -> None:
        overdue = [opaque for opaque, forwarded in self.in_flight.items() if forwarded.due <= now]
        silent = any(self._heard_nothing_since(self.in_flight[opaque].wait_until) for opaque in overdue)
        for opaque in overdue:
            self._give_back(self.in_flight.pop(opaque), f"the master, {self._master}, did not answer in time")
        if silent:
            self.close()  # The connection may be dead without our knowing; a new one will tell.

    def close(self, *, flush: bool = False) -> None:
        """With `flush`, one-way requests that are still in our buffer go out first."""
        if self._link:
            self._link.close(flush=flush and self._link.writable)
        in_flight, self.in_flight = self.in_flight, {}
        for forwarded in in_flight.values():
            self._give_back(forwarded, f"the link to the master, {self._master}, ended before its answer")

    def _heard_nothing_since(self, moment: float) -> bool:
        return self._link is not None and self._link.last_heard_at <= moment and not self._caller.congested

    def _give_back(self, forwarded: Forwarded, cause: str) -> None:
        call = forwarded.call
        if call.request.code in WRITES:
            call.refuse(unknown_outcome("master_lost", cause))
            return
        if call.request.code in PULLS:
            prepare_repeat(call, forwarded.wait_until, self._loop.time())
        self._caller.retry(call)

    def _relay(self, request: Command) -> None:
        """The master has a request for the client. Its answer goes back over this link, or nowhere."""
        opaque, silence = request.opaque, request.reply(ResponseCode.CONSUME_MSG_TIMEOUT)

        def on_answer(answer: Command | None) -> None:
            if self._link and not self._link.closed and self._link.writable:
                answer = answer or silence
                answer.opaque = opaque
                self._link.send(CLIENT_BYTES, answer.encode())

        if request.flag & ONE_WAY:
            self._caller.send(request)
        elif not self._caller.ask(request, self._loop.time() + ANSWER_WITHIN_S, on_answer):
            on_answer(None)

    def _on_frame(self, kind: int, payload: bytes) -> None:
        self._dismissed |= kind == DISMISSED
        was_full = len(self.in_flight) >= MAX_IN_FLIGHT
        for command in self._reader.feed(payload):
            if not command.flag & RESPONSE:
                self._relay(command)
            elif forwarded := self.in_flight.pop(command.opaque, None):
                command.opaque = forwarded.call.request.opaque
                self._caller.send(command)
        if self._dismissed and not any(
            entry.call.request.code in WRITES for entry in self.in_flight.values()
        ):
            self.close(flush=True)
        elif was_full:
            self._on_ready()
