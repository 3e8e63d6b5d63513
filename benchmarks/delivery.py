"""The time from send to delivery, in an open loop.

Invariant: a message is timed from when the schedule wanted it sent. So a stall counts against
every message that was due during it, and not only against the one that met it.
"""

import re
import select
import time
from contextlib import ExitStack, closing

import numpy as np

from benchmarks.broker import ANSWER_TIMEOUT_S, Broker, pull_request, queue_ends
from benchmarks.errors import BenchmarkError
from benchmarks.load import PIPELINED, LoadGenerator, Meter, Sends, Turn
from benchmarks.messages import USUAL
from benchmarks.wire import Connection, Header
from kerolox.protocol.codes import ResponseCode

BEAT_S = 0.001  # The messages of one beat are due together, and go out on the next connection in turn.
PULL_MESSAGES = 32
PULL_WAIT_MS = 15_000

_NUMBER = re.compile(rb"KEYS\x01order-(\d+)")


class _Run:
    def __init__(self, generator: LoadGenerator, broker: Broker, connections: list[Connection]) -> None:
        self.sends = Sends(broker, USUAL)
        self.latencies_s: list[float] = []
        self.refused = 0
        self._generator = generator
        self._connections = connections
        self._consumer, *self._producers = connections
        self._due_at: dict[int, float] = {}
        self._unanswered = 0
        for queue, end in enumerate(queue_ends(broker.master)):
            self._pull(queue, end)

    def follow_schedule(self, rate: float, seconds: float) -> None:
        began = time.perf_counter()
        for beat in range(max(1, round(seconds / BEAT_S))):
            due_at = began + beat * BEAT_S
            while self._read(max(0.0, due_at - time.perf_counter())) and time.perf_counter() < due_at:
                pass
            count = int((beat + 1) * BEAT_S * rate) - int(beat * BEAT_S * rate)
            numbers = self._generator.take_numbers(count)
            self._due_at.update(dict.fromkeys(numbers, due_at))
            self._unanswered += count
            producer = self._producers[beat % len(self._producers)]
            producer.socket.sendall(self.sends.frames(numbers))
        while self._due_at or self._unanswered:
            if not self._read(ANSWER_TIMEOUT_S):
                raise BenchmarkError(f"{len(self._due_at):,} messages were never delivered")

    def _read(self, wait_s: float) -> bool:
        ready = select.select(self._connections, [], [], wait_s)[0]  # Unlike epoll, it can wait under 1 ms.
        for connection in ready:
            for header, body in connection.receive():
                (self._on_pulled if connection is self._consumer else self._on_stored)(header, body)
        return bool(ready)

    def _on_stored(self, header: Header, body: memoryview) -> None:
        self._unanswered -= 1
        if header["code"]:
            self.refused += 1
            self._due_at.pop(header["opaque"], None)
        else:
            self.sends.accept(header, len(body))

    def _on_pulled(self, header: Header, body: memoryview) -> None:
        if header["code"] not in (
            ResponseCode.SUCCESS,
            ResponseCode.PULL_NOT_FOUND,
            ResponseCode.PULL_RETRY_IMMEDIATELY,
        ):
            raise BenchmarkError(f"a pull was answered with code {header['code']}: {header.get('remark')}")
        now = time.perf_counter()
        due = [self._due_at.pop(int(number), None) for number in _NUMBER.findall(body)]
        self.latencies_s += [now - due_at for due_at in due if due_at is not None]
        self._pull(header["opaque"], int(header["extFields"]["nextBeginOffset"]))

    def _pull(self, queue: int, offset: int) -> None:
        request = pull_request(queue, offset, PULL_MESSAGES, queue, wait_ms=PULL_WAIT_MS)
        self._consumer.socket.sendall(request.encode())


def deliver(generator: LoadGenerator, broker: Broker, rate: float, seconds: float) -> Turn:
    with ExitStack() as stack:
        count = 1 + PIPELINED.connections
        run = _Run(
            generator, broker, [stack.enter_context(closing(Connection(broker.master))) for _ in range(count)]
        )
        meter = Meter(broker)
        run.follow_schedule(rate, seconds)
        elapsed_s, broker_cpu_s, own_cpu_s = meter.spent()
    if not run.latencies_s:
        raise BenchmarkError(f"{broker.name} delivered nothing at {rate:,.0f} messages a second")
    messages = run.sends.verify(run.refused)
    return Turn(messages, elapsed_s, broker_cpu_s, own_cpu_s, np.array(run.latencies_s), refused=run.refused)
