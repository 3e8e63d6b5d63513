"""One Remoting connection: many calls at once, each paired with its response.

Invariant: a call raises Unreachable only if no byte of its request was written, and
OutcomeUnknown otherwise. The producer's promise about NotStored rests on that.
"""

import asyncio
import os
import ssl
from collections.abc import Callable
from typing import Any, Self, cast

from kerolox.client.errors import OutcomeUnknown, Unreachable
from kerolox.client.forks import open_sockets
from kerolox.client.security import NO_SECURITY, Security
from kerolox.protocol.address import Address
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.errors import ProtocolError
from kerolox.protocol.frames import ONE_WAY, RESPONSE, Command, FrameReader
from kerolox.protocol.signature import sign

MAX_CALLS_IN_FLIGHT = 4096  # Further calls wait their turn.
WRITE_BATCH_BYTES = 64 * 1024  # The requests of one loop turn share a write, up to this size.
DEAD_AFTER_S = 3.0  # A live node answers everything but a long poll sooner than this.


class Connection(asyncio.Protocol):
    def __init__(self, address: Address, max_calls: int, security: Security = NO_SECURITY) -> None:
        self.address = address
        self._security = security
        self.on_request: Callable[[Command], None] = self.decline  # The broker's own requests.
        self.on_close: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport
        self._reader = FrameReader()
        self._calls: dict[int, asyncio.Future[Command | None]] = {}  # None: no response will come.
        self._slots = asyncio.Semaphore(max_calls)
        self._writable = asyncio.Event()
        self._writable.set()
        self._unwritten: list[bytes] = []
        self._unwritten_bytes = 0
        self._last_opaque = 0
        self._silent_since = self._loop.time()
        self._closed_because: str | None = None

    @classmethod
    async def open(
        cls,
        address: Address,
        *,
        timeout_s: float = 3.0,
        max_calls: int = MAX_CALLS_IN_FLIGHT,
        security: Security = NO_SECURITY,
    ) -> Self:
        options: dict[str, Any] = {"ssl": security.tls} if security.tls else {}
        try:
            async with asyncio.timeout(timeout_s):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: cls(address, max_calls, security), address.host, address.port, **options
                )
        except (OSError, UnicodeError) as fault:
            raise Unreachable(f"cannot connect to {address}: {_describe(fault)}") from None
        return connection

    @property
    def closed(self) -> bool:
        return self._closed_because is not None

    @property
    def silent_s(self) -> float:
        """How long calls have been waiting without one byte from the node."""
        return self._loop.time() - self._silent_since if self._calls else 0.0

    async def call(self, request: Command, *, timeout_s: float = 3.0) -> Command:
        """Send `request`, whose `opaque` is overwritten, and return the response, whatever its code."""
        deadline = self._loop.time() + timeout_s
        if self._slots.locked() or not self._writable.is_set():
            await self._wait_for_room(deadline)
        else:
            await self._slots.acquire()
        try:
            if self.closed or self._transport.is_closing():
                raise Unreachable(f"{self.address} {self._closed_because or 'closed the connection'}")
            response = await self._exchange(request, deadline)
        finally:
            self._slots.release()
        if response is None:
            cause = self._closed_because or f"gave no answer within {timeout_s:.1f} s"
            if self._loop.time() - self._silent_since >= DEAD_AFTER_S:
                self.close("stopped answering")
            raise OutcomeUnknown(f"{self.address} {cause}")
        return response

    def answer(self, request: Command, code: int, remark: str = "") -> None:
        """Answer one of the broker's own requests."""
        if not request.flag & ONE_WAY and self._writable.is_set():
            self._write(request.reply(code, remark=remark).encode())

    def decline(self, request: Command) -> None:
        self.answer(
            request,
            ResponseCode.REQUEST_CODE_NOT_SUPPORTED,
            f"the Python client does not serve {request.code}",
        )

    def fileno(self) -> int:
        socket = None if self._loop.is_closed() else self._transport.get_extra_info("socket")
        return int(socket.fileno()) if socket else -1

    def close(self, because: str = "was disconnected by this client") -> None:
        """Drop the connection, and fail the calls that wait. `because` follows the address in their text."""
        if self.closed:
            return
        self._closed_because = because
        open_sockets.discard(self)
        self._transport.abort()
        self._writable.set()
        for call in self._calls.values():
            _settle(call, None)
        self.on_close()

    async def _wait_for_room(self, deadline: float) -> None:
        """Take a slot, and return in a loop turn in which the socket has room."""
        try:
            async with asyncio.timeout_at(deadline):
                await self._slots.acquire()
                try:
                    while not self._writable.is_set():
                        await self._writable.wait()
                except BaseException:
                    self._slots.release()
                    raise
        except TimeoutError:
            raise Unreachable(f"{self.address} is not keeping up with earlier requests") from None

    async def _exchange(self, request: Command, deadline: float) -> Command | None:
        request.opaque = opaque = self._last_opaque = (self._last_opaque + 1) % 2**31
        if self._security.access_key:
            sign(request, self._security.access_key, self._security.secret_key)
        frame = request.encode()
        if not self._calls:
            self._silent_since = self._loop.time()
        call: asyncio.Future[Command | None] = self._loop.create_future()
        self._calls[opaque] = call
        timer = self._loop.call_at(deadline, _settle, call, None)
        try:
            self._write(frame)
            return await call
        finally:
            timer.cancel()
            del self._calls[opaque]

    def _write(self, frame: bytes) -> None:
        self._unwritten.append(frame)
        self._unwritten_bytes += len(frame)
        if self._unwritten_bytes >= WRITE_BATCH_BYTES or len(self._calls) == 1:
            self._flush()
        elif len(self._unwritten) == 1:
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        frames, self._unwritten, self._unwritten_bytes = self._unwritten, [], 0
        if frames and not self._transport.is_closing():
            self._transport.write(b"".join(frames))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        open_sockets.add(self)

    def data_received(self, data: bytes) -> None:
        self._silent_since = self._loop.time()
        try:
            commands = self._reader.feed(data)
        except ProtocolError as fault:
            self.close(f"does not speak Remoting; is it a node's client port? ({fault})")
            return
        for command in commands:
            if not command.flag & RESPONSE:
                self.on_request(command)
            elif call := self._calls.get(command.opaque):
                _settle(call, command)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("closed the connection")

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()


def _settle(call: asyncio.Future[Command | None], response: Command | None) -> None:
    if not call.done():
        call.set_result(response)


def _describe(fault: Exception) -> str:
    if isinstance(fault, TimeoutError):
        return "it does not answer"
    if isinstance(fault, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {fault.verify_message}"
    if isinstance(fault, ssl.SSLError):
        return f"the TLS handshake failed: {fault.reason}"
    if isinstance(fault, ConnectionError) and fault.errno:
        return os.strerror(fault.errno).lower()  # asyncio's own text hides the cause.
    return str(fault) or "it closed the connection"
