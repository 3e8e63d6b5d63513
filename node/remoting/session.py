"""One client's connection: read its requests, get each to the master, and write the answers.

Invariants: writes reach the log in the order that they arrived, also when some are held through
an election. A client that floods, or never reads, stops being read; it does not grow our memory.
"""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from kerolox.node.broker.call import ANSWER_WITHIN_S, Call, OnAnswer
from kerolox.node.broker.errors import WRITES, NotYet, Refusal, unknown_outcome
from kerolox.node.broker.pulls import PULLS
from kerolox.node.remoting.client_requests import Questions
from kerolox.protocol.address import Address
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.errors import KeroloxError, ProtocolError
from kerolox.protocol.frames import ONE_WAY, RESPONSE, Command, FrameReader

log = logging.getLogger("kerolox.node")

MAX_OUTPUT_BYTES = 256 * 1024  # Gathered for one write.
MAX_HELD_CALLS = 1024
MAX_HELD_BYTES = 8 * 1024 * 1024
MAX_SLOW_CALLS = 256
TIMER_GRAIN_S = 0.02

_BEFORE_A_COMMIT = WRITES | PULLS  # A pull carries an offset too, which must not land on a newer one.


class Pipe(Protocol):
    """The part of a transport that a session needs."""

    def write(self, data: bytes) -> None: ...

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def close(self) -> None: ...

    def abort(self) -> None: ...


class Courier(Protocol):
    """Gets a session's calls to whoever serves them."""

    def deliver(self, call: Call) -> None:
        """Raises NotYet if the call should be held, or another Refusal."""

    def take_sends(self, data: bytes) -> int:
        """Deliver the plain sends with which the bytes begin, if it can at once. Return their size."""

    def last_resort(self, call: Call, refusal: Refusal) -> None:
        """Answer a held call whose time is up."""

    def expire(self, now: float) -> None: ...

    def set_reading(self, reading: bool) -> None: ...

    def close(self) -> None: ...


class Session:
    courier: Courier  # Both are assigned before the first byte arrives.
    refusals: Counter[str]

    def __init__(
        self,
        pipe: Pipe,
        born_host: bytes,
        start_task: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        check: Callable[[Call], None] | None = None,
    ) -> None:
        self.born_host = born_host
        self.reader = FrameReader()
        self.held: deque[tuple[Call, Refusal]] = deque()
        self.closed = False
        self._pipe = pipe
        self._start_task = start_task
        self._admit = partial(self._dispatch_if_allowed, check) if check else self._dispatch
        self._is_checked = check is not None
        self._loop = asyncio.get_running_loop()
        self.last_heard_at = self._loop.time()
        self._inbox: deque[Command] = deque()
        self._questions = Questions(self.send)
        self._held_bytes = 0
        self._slow: deque[tuple[Call, Coroutine[Any, Any, None]]] = deque()
        self._slow_task: asyncio.Task[None] | None = None
        self._output: list[bytes] = []
        self._output_bytes = 0
        self._writable = True
        self._reading = True
        self._lingering = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = float("inf")

    @property
    def congested(self) -> bool:
        return not self._writable or len(self._slow) >= MAX_SLOW_CALLS

    def receive(self, data: bytes) -> None:
        if self.closed:
            return
        self.last_heard_at = self._loop.time()
        must_queue = self._inbox or self.held or self._is_checked or self.congested
        try:
            self._inbox += self.reader.feed(data, None if must_queue else self.courier.take_sends)
        except ProtocolError as fault:
            self.abort(str(fault))
        else:
            self._pump()

    def send(self, command: Command) -> None:
        self.send_frames(command.encode())

    def send_frames(self, frames: bytes) -> None:
        if not self._output:
            self._loop.call_soon(self._flush)
        self._output.append(frames)
        self._output_bytes += len(frames)
        if self._output_bytes >= MAX_OUTPUT_BYTES:
            self._flush()

    def ask(self, request: Command, due: float, on_answer: OnAnswer) -> bool:
        return self._writable and not self.closed and self._questions.ask(request, due, on_answer)

    def set_writable(self, writable: bool) -> None:
        self._writable = writable
        self.courier.set_reading(writable)
        if writable:
            self._loop.call_soon(self.release)

    def spawn(self, call: Call, work: Coroutine[Any, Any, None]) -> None:
        if self.closed:
            work.close()
            return
        self._slow.append((call, work))
        self._start_slow_work()

    def retry(self, call: Call) -> None:
        self._hold(call, NotYet("no_master", "the master went away before it answered", "Retry"))

    def release(self) -> None:
        """Something changed: try the held calls again, in order, and then whatever waits behind them."""
        if self._writable:
            held, self.held, self._held_bytes = self.held, deque(), 0
            for call, refusal in held:
                if self._writable:
                    self._dispatch(call)
                else:
                    self._hold(call, refusal)
        self._start_slow_work()
        self._pump()
        if self._lingering and not self.held:
            self.abort()

    def linger(self) -> bool:
        """The client has closed. Say whether we stay, to pass on the one-way requests that we still hold."""
        self.held = deque(entry for entry in self.held if entry[0].request.flag & ONE_WAY)
        self._lingering = bool(self.held)
        return self._lingering

    def wake_at(self, due: float) -> None:
        if due < self._timer_due and not self.closed:
            if self._timer:
                self._timer.cancel()
            self._timer_due = due
            self._timer = self._loop.call_later(
                max(0, due - self._loop.time()) + TIMER_GRAIN_S, self._on_timer
            )

    def finish(self) -> None:
        """Answer what can be answered, and close once that has gone out."""
        self.courier.close()
        self._give_up(float("inf"))
        self._flush()
        self._pipe.close()
        self.on_lost()

    def abort(self, reason: str | None = None) -> None:
        if reason:
            log.warning("Closed the connection from %s: %s.", Address.unpack(self.born_host), reason)
        self._pipe.abort()
        self.on_lost()

    def on_lost(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._questions.close()
        self.courier.close()
        if self._timer:
            self._timer.cancel()
        if self._slow_task:
            self._slow_task.cancel()
        while self._slow:
            self._slow.pop()[1].close()
        self._inbox.clear()
        self.held.clear()

    def _pump(self) -> None:
        inbox, deadline = self._inbox, self._loop.time() + ANSWER_WITHIN_S
        while inbox and self._writable and not ((self.held or self._slow) and self._is_full()):
            request = inbox.popleft()
            if request.flag & RESPONSE:
                self._questions.take_answer(request)
            else:
                self._admit(Call(self, request, deadline))
        if self._reading == bool(inbox) and not self.closed:
            self._reading = not inbox
            (self._pipe.resume_reading if self._reading else self._pipe.pause_reading)()

    def _is_full(self) -> bool:
        return len(self.held) >= MAX_HELD_CALLS or self._held_bytes >= MAX_HELD_BYTES or self.congested

    def _dispatch_if_allowed(self, check: Callable[[Call], None], call: Call) -> None:
        try:
            check(call)
        except Exception as error:
            call.refuse(as_refusal(error))
        else:
            self._dispatch(call)

    def _dispatch(self, call: Call) -> None:
        if self.held and call.request.code in WRITES:
            first = _BEFORE_A_COMMIT if call.request.code == RequestCode.UPDATE_CONSUMER_OFFSET else WRITES
            ahead = next((entry for entry in reversed(self.held) if entry[0].request.code in first), None)
            if ahead:
                self._hold(call, ahead[1])
                return
        try:
            self.courier.deliver(call)
        except NotYet as refusal:
            self._hold(call, refusal.with_traceback(None))
        except Exception as error:
            call.refuse(as_refusal(error))

    def _hold(self, call: Call, refusal: Refusal) -> None:
        if not self.closed:
            self.held.append((call, refusal))
            self._held_bytes += call.size_bytes
            self.wake_at(call.deadline)

    def _on_timer(self) -> None:
        self._timer, self._timer_due = None, float("inf")
        now = self._loop.time()
        self.courier.expire(now)
        self._give_up(now)
        self.release()

    def _give_up(self, now: float) -> None:
        held, self.held, self._held_bytes = self.held, deque(), 0
        for call, refusal in held:
            if call.deadline > now:
                self._hold(call, refusal)
                continue
            try:
                self.courier.last_resort(call, refusal)
            except Exception as error:
                call.refuse(as_refusal(error))

    def _start_slow_work(self) -> None:
        if self._slow and self._writable and self._slow_task is None:
            self._slow_task = self._start_task(self._do_slow_work())

    async def _do_slow_work(self) -> None:
        """One at a time, so that a client cannot have many large answers built at once."""
        while self._slow and self._writable:
            call, work = self._slow.popleft()
            try:
                await work
            except Exception as error:
                call.refuse(as_refusal(error))
            self._pump()
        self._slow_task = None

    def _flush(self) -> None:
        output, self._output, self._output_bytes = self._output, [], 0
        if output and not self.closed:
            with suppress(RuntimeError):  # uvloop's word for a connection whose loss we have yet to hear of.
                self._pipe.write(b"".join(output))


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, KeroloxError):
        return unknown_outcome("store_error", str(error))
    log.error("A request failed unexpectedly.", exc_info=error)
    return unknown_outcome("internal_error", "the node met a fault of its own, which is in its log")
