"""A writer that measures a cluster's pause, and not its own time-out.

It sends to every node on a fixed beat, and waits for no answer before the next send. So whenever
any node could get a message confirmed, one is already on its way to it.
"""

import itertools
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

from benchmarks.broker import QUEUES
from benchmarks.messages import FIRST_NUMBER, Receipt, SendFrames
from kerolox.protocol.address import Address
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.frames import Command, FrameReader

BEAT_S = 0.005  # Answers are read on the beat too, so this is the error of a measured pause.
SENDS_PER_BEAT = 4  # To each node.


class Acknowledgement(NamedTuple):
    at: float  # By time.monotonic().
    receipt: Receipt


class _Line:
    """The connection to one node, made again whenever it breaks. It never blocks."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._socket: socket.socket | None = None

    def exchange(self, frames: bytes) -> list[Command]:
        """Send these unless the socket is full, and return the responses that have come."""
        if self._socket is None:
            self._socket, self._reader, self._unsent = socket.socket(), FrameReader(), b""
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.connect_ex(self._address)
        responses: list[Command] = []
        try:
            with suppress(BlockingIOError):
                self._unsent = self._unsent or frames
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
            with suppress(BlockingIOError):
                while data := self._socket.recv(65536):
                    responses += self._reader.feed(data)
                self.close()
        except ConnectionError:
            self.close()
        return responses

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None


class SteadyWriter:
    def __init__(self, addresses: Sequence[Address]) -> None:
        self.rate = len(addresses) * SENDS_PER_BEAT / BEAT_S
        self.latest_number = FIRST_NUMBER  # Any higher number is sent after this was read.
        self.acknowledgements: list[
            Acknowledgement
        ] = []  # Others may only read it, and delete from its start.
        self._lines = [_Line(address) for address in addresses]
        self._stopping = False

    @contextmanager
    def running(self) -> Iterator[None]:
        with ThreadPoolExecutor(1) as pool:
            thread = pool.submit(self._run)
            try:
                yield
            finally:
                self._stopping = True
                thread.result()
                for line in self._lines:
                    line.close()

    def _run(self) -> None:
        frames, numbers = SendFrames(), itertools.count(FIRST_NUMBER)
        while not self._stopping:
            for line in self._lines:
                batch = list(itertools.islice(numbers, SENDS_PER_BEAT))
                self.latest_number = batch[-1]
                for response in line.exchange(b"".join(map(frames.frame, batch))):
                    if response.code == ResponseCode.SUCCESS:
                        number, queue_offset = response.opaque, int(response.fields["queueOffset"])
                        receipt = Receipt(number, number % QUEUES, queue_offset)
                        self.acknowledgements.append(Acknowledgement(time.monotonic(), receipt))
            time.sleep(BEAT_S - time.monotonic() % BEAT_S)
