"""The load generator: a closed loop on plain sockets, the same for both brokers.

Invariant: a message counts only if its response says 0, and a turn's figures are returned only
after the broker has been seen to hold what it acknowledged.

The generator shares the machine with the broker. So during a turn it only counts responses, and it
parses and checks them afterwards.
"""

import select
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from benchmarks.broker import ANSWER_TIMEOUT_S, Broker, call, pull_request, queue_ends, succeeded, wait_for
from benchmarks.errors import BenchmarkError
from benchmarks.messages import (
    FIRST_NUMBER,
    PLACEHOLDER,
    USUAL,
    Messages,
    Receipt,
    SendFrames,
    check_stored,
    cut_at_numbers,
)
from benchmarks.wire import Connection, Header, parse_head
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import Command

RECEIPTS_CHECKED = 50  # Of each turn, evenly spread.


@dataclass(frozen=True)
class Shape:
    name: str
    title: str
    connections: int
    in_flight: int  # On each connection.
    messages: Messages = USUAL


PIPELINED = Shape("4x16", "Sends, 4×16", 4, 16)
SPREAD = Shape("64x1", "Sends, 64×1", 64, 1)
SINGLE = Shape("1x1", "Sends, 1×1", 1, 1)
BATCHES = Shape("batch", "Batches of 32, 4×2", 4, 2, Messages(batch=32))
PULLS = Shape("pull", "Pulls of 32, 2×4", 2, 4, Messages(batch=32))
SHAPES = (PIPELINED, SPREAD, SINGLE, BATCHES, PULLS)
LARGE = Shape("64KiB", "Bodies of 64 KiB, 4×16", 4, 16, Messages(body_bytes=64 * 1024))


@dataclass(frozen=True)
class Turn:
    messages: int
    seconds: float
    broker_cpu_s: float
    generator_cpu_s: float
    latencies_s: NDArray[np.float64]  # Of each request.
    answered_at: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))  # By time.perf_counter().
    refused: int = 0  # Requests.

    @property
    def rate(self) -> float:
        return self.messages / self.seconds

    @property
    def p50_ms(self) -> float:
        return float(np.percentile(self.latencies_s, 50)) * 1e3

    @property
    def p99_ms(self) -> float:
        return float(np.percentile(self.latencies_s, 99)) * 1e3

    @property
    def broker_cpu_us(self) -> float:
        return self.broker_cpu_s / self.messages * 1e6

    @property
    def generator_cpu_us(self) -> float:
        return self.generator_cpu_s / self.messages * 1e6


class Meter:
    """Counts time and CPU from its making."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._began = self._read()

    def spent(self) -> tuple[float, float, float]:
        """Seconds: of the clock, of the broker's CPU, and of ours."""
        now, began = self._read(), self._began
        return now[0] - began[0], now[1] - began[1], now[2] - began[2]

    def _read(self) -> tuple[float, float, float]:
        return time.perf_counter(), self._broker.cpu_s(), time.process_time()


class Traffic(Protocol):
    def frames(self, numbers: range) -> bytes: ...

    def accept(self, header: Header, body_bytes: int) -> None:
        """Note a successful response."""

    def verify(self, refused: int) -> int:
        """Return the number of messages moved."""


class Sends(SendFrames):
    def __init__(self, broker: Broker, messages: Messages, *, retained: int | None = None) -> None:
        """Where retention runs during a turn, only its last `retained` receipts can still be pulled."""
        super().__init__(messages, broker.access.secret)
        self._retained = retained
        self._broker, self._messages = broker, messages
        self._stored_before = self._stored()
        self._proof = "recallHandle" if messages.timer else "queueOffset"
        self._receipts: list[tuple[int, str]] = []

    def accept(self, header: Header, body_bytes: int) -> None:
        self._receipts.append((header["opaque"], header["extFields"][self._proof]))

    def verify(self, refused: int) -> int:
        accepted, messages, broker = len(self._receipts), self._messages, self._broker
        # RocketMQ fills its queues after it answers, and may store a send that it refuses.
        least, most = (
            (0, 0) if messages.timer else (accepted * messages.batch, (accepted + refused) * messages.batch)
        )

        def has_grown() -> bool:
            return least <= self._stored() - self._stored_before <= most

        wait_for(f"the queues to grow by {least:,} messages", has_grown, 60, 0.01)
        kept = self._receipts[-(self._retained or accepted) :]
        sample = dict([*kept[:: len(kept) // RECEIPTS_CHECKED + 1], kept[-1]])
        if messages.timer:
            for number, handle in sample.items():  # Only a pending timer can be recalled.
                fields = {"topic": messages.place(number)[0], "recallHandle": handle}
                succeeded(call(broker.master, Command(RequestCode.RECALL_MESSAGE, fields), broker.access))
        else:
            receipts = [Receipt(n, messages.place(n)[1], int(offset)) for n, offset in sample.items()]
            check_stored(broker.master, receipts, messages, broker.access)
        return accepted * messages.batch

    def _stored(self) -> int:
        master, queues, access = self._broker.master, self._messages.queues, self._broker.access
        return sum(sum(queue_ends(master, topic, queues, access)) for topic in self._messages.topics)


class Pulls:
    """Reads a topic from offset 0. A turn goes on where the last stopped, and starts over at the end."""

    def __init__(self, broker: Broker, messages: Messages, tag: str = "*") -> None:
        (topic,), batch = messages.topics, messages.batch
        ends = queue_ends(broker.master, topic, messages.queues, broker.access)
        places = [
            (queue, offset)
            for offset in range(0, max(ends), batch)
            for queue, end in enumerate(ends)
            if offset + batch <= end
        ]
        if not places:
            raise BenchmarkError(f"no queue holds {batch} messages to pull; use a longer warm-up")
        requests = (pull_request(*place, batch, PLACEHOLDER, topic=topic, tag=tag) for place in places)
        self._pieces = [cut_at_numbers(broker.access.encode(request)) for request in requests]
        self._offsets = [offset for _, offset in places]
        self._messages = messages
        self._asked = self._shift = self._pulled = self._hollow = 0

    def __len__(self) -> int:
        """The pulls that read everything once."""
        return len(self._pieces)

    def frames(self, numbers: range) -> bytes:
        pieces, places = self._pieces, len(self._pieces)
        shift = self._shift = self._asked - numbers.start  # The same all through a turn.
        self._asked += len(numbers)
        return b"".join([(b"%d" % number).join(pieces[(number + shift) % places]) for number in numbers])

    def accept(self, header: Header, body_bytes: int) -> None:
        """A broker may give fewer messages than it was asked for, and only those count."""
        offset = self._offsets[(header["opaque"] + self._shift) % len(self._offsets)]
        passed = int(header["extFields"]["nextBeginOffset"]) - offset
        self._pulled += passed
        self._hollow += (
            not 0 < passed <= self._messages.batch or body_bytes < passed * self._messages.body_bytes
        )

    def verify(self, refused: int) -> int:
        if self._hollow:
            raise BenchmarkError(f"{self._hollow:,} pulls did not hold the messages that they passed")
        pulled, self._pulled = self._pulled, 0
        return pulled


class _Exchange(NamedTuple):
    numbers: range
    sent_at: NDArray[np.float64]  # In the order of the numbers.
    heads: list[bytes]
    read_at: NDArray[np.float64]  # In the order of the heads.


class LoadGenerator:
    def __init__(self) -> None:
        self._next_number = FIRST_NUMBER  # So no key is ever sent twice.

    def take_numbers(self, count: int) -> range:
        self._next_number += count
        return range(self._next_number - count, self._next_number)

    def turn(self, broker: Broker, shape: Shape, seconds: float, *, sign_ahead: int = 0) -> Turn:
        """A turn of sends."""
        sends = Sends(broker, shape.messages)
        sends.sign_ahead(range(self._next_number, self._next_number + sign_ahead))
        return self.run(broker, shape, sends, lambda elapsed_s: elapsed_s >= seconds)

    def run_requests(self, broker: Broker, shape: Shape, traffic: Traffic, requests: int) -> Turn:
        """A turn of at least this many requests."""
        end = self._next_number + requests
        return self.run(broker, shape, traffic, lambda _: self._next_number >= end)

    def run(self, broker: Broker, shape: Shape, traffic: Traffic, is_over: Callable[[float], bool]) -> Turn:
        """`is_over` is asked often, with the seconds so far."""
        with ExitStack() as stack:
            connections = [
                stack.enter_context(closing(Connection(broker.master, broker.access)))
                for _ in range(shape.connections)
            ]
            meter = Meter(broker)
            numbers, sent_at, heads, read_at = self._drive(connections, traffic, shape.in_flight, is_over)
            spent = meter.spent()
        answered, accepted = np.empty(len(heads), np.int64), np.zeros(len(heads), bool)
        for place, (header, body_bytes) in enumerate(map(parse_head, heads)):
            answered[place] = header["opaque"] - numbers.start
            if not header["code"]:
                accepted[place] = True
                traffic.accept(header, body_bytes)
        if not np.array_equal(np.sort(answered), np.arange(len(numbers))):
            raise BenchmarkError(f"{broker.name} did not answer each request of {shape.name} exactly once")
        refused = len(heads) - int(accepted.sum())
        if refused == len(heads):
            raise BenchmarkError(f"{broker.name} refused all {refused:,} requests of a turn of {shape.name}")
        latencies_s = (read_at - sent_at[answered])[accepted]
        return Turn(traffic.verify(refused), *spent, latencies_s, read_at[accepted], refused)

    def _drive(
        self,
        connections: Sequence[Connection],
        traffic: Traffic,
        in_flight: int,
        is_over: Callable[[float], bool],
    ) -> _Exchange:
        """Replace each answered request until the turn is over, then wait for the rest."""
        ends = {each.fileno(): (each.receive_heads, each.socket.sendall) for each in connections}
        heads: list[bytes] = []
        writes: list[float] = []  # Flat pairs: a moment, and a count of frames.
        reads: list[float] = []
        clock, frames = time.perf_counter, traffic.frames
        first, began = self._next_number, clock()
        with select.epoll() as poller:
            for descriptor, (_, send) in ends.items():
                poller.register(descriptor, select.EPOLLIN)
                data = frames(self.take_numbers(in_flight))
                writes += (clock(), in_flight)
                send(data)
            number, is_running = self._next_number, True
            while unanswered := number - first - len(heads):
                if not (ready := poller.poll(ANSWER_TIMEOUT_S, len(ends))):
                    raise BenchmarkError(f"{unanswered} requests got no answer in {ANSWER_TIMEOUT_S:g} s")
                is_running = is_running and not is_over(clock() - began)
                for descriptor, _ in ready:
                    receive, send = ends[descriptor]
                    if count := receive(heads):
                        reads += (clock(), count)
                        if is_running:
                            data = frames(range(number, number + count))
                            number += count
                            writes += (clock(), count)
                            send(data)
                self._next_number = number
        return _Exchange(range(first, number), _moments(writes), heads, _moments(reads))


def _moments(pairs: list[float]) -> NDArray[np.float64]:
    """One for each frame."""
    return np.repeat(np.array(pairs[::2]), np.array(pairs[1::2], np.int64))
