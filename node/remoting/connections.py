"""The three ways for a session to reach a node: a client's socket, a peer's link, and its own calls."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from kerolox.node.broker.errors import Refusal, unknown_outcome
from kerolox.node.cluster.forwarding import CLIENT_BYTES, DISMISSED, PURPOSE
from kerolox.node.cluster.router import Line, Origin, Switchboard
from kerolox.protocol.address import Address
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.frames import Command, FrameReader
from kerolox.replication.peer.link import Link

HIGH_WATER_BYTES = 1024 * 1024
MAX_OWN_CALLS = 1024
_NOWHERE = bytes(8)


class ClientConnection(asyncio.Protocol):
    _line: Line

    def __init__(self, board: Switchboard) -> None:
        self._board = board

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        pipe = cast(asyncio.Transport, transport)
        pipe.set_write_buffer_limits(HIGH_WATER_BYTES)
        peer = pipe.get_extra_info("peername")  # None if the client has already gone.
        self._line = self._board.connect(pipe, Address(*peer[:2]).pack() if peer else _NOWHERE, Origin.CLIENT)

    def data_received(self, data: bytes) -> None:
        self._line.receive(data)

    def eof_received(self) -> bool:
        return self._line.session.linger()

    def pause_writing(self) -> None:
        self._line.session.set_writable(False)

    def resume_writing(self) -> None:
        self._line.session.set_writable(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._line.session.on_lost()


class ForwardedConnection:
    """A client of another node. Its records carry the client's address, not that node's."""

    def __init__(self, board: Switchboard, link: Link, on_close: Callable[[Link], None]) -> None:
        self._link = link
        self._on_close = on_close
        self.pause_reading, self.resume_reading = link.pause_reading, link.resume_reading
        self.abort = link.close
        born_host = _NOWHERE
        with suppress(KeyError, TypeError, ValueError):
            born_host = Address.unpack(bytes.fromhex(link.peer.details["client"])).pack()
        line = board.connect(self, born_host, Origin.PEER)
        self._session = line.session
        link.on_frame = lambda _kind, payload: line.receive(payload)
        link.on_close = self._on_lost
        link.on_writable = lambda: self._session.set_writable(True)
        link.start()

    def write(self, data: bytes) -> None:
        self._link.send(CLIENT_BYTES, data)
        if not self._link.writable:
            self._session.set_writable(False)

    def close(self) -> None:
        self._link.close(flush=True)

    def _on_lost(self) -> None:
        self._on_close(self._link)
        self._session.on_lost()


class ForwardedConnections:
    """Accepts other nodes' clients, except while the master hands over."""

    def __init__(self, board: Switchboard) -> None:
        self._board = board
        self._links: dict[Link, ForwardedConnection] = {}
        board.on_quiet = self._on_quiet
        self._on_quiet(False)

    def _accept(self, link: Link) -> None:
        self._links[link] = ForwardedConnection(self._board, link, self._links.__delitem__)

    def _on_quiet(self, quiet: bool) -> None:
        if not quiet:
            self._board.peers.serve(PURPOSE, self._accept)
            return
        self._board.peers.stop_serving(PURPOSE)
        for link in self._links:
            link.send(DISMISSED)


class OwnConnection:
    """Lets the node ask a group what a client could, and so be forwarded and held in the same way."""

    def __init__(self, board: Switchboard, group: str, replica: str | None = None) -> None:
        """With `replica`, it asks that node and not the master."""
        self.closed = False
        self._reader = FrameReader()
        self._waiting: dict[int, asyncio.Future[Command]] = {}
        self._opaque = 0
        self._line = board.connect(self, _NOWHERE, Origin.NODE, group)
        if replica:
            self._line.pin(replica)

    async def call(self, request: Command) -> Command:
        if self.closed or len(self._waiting) >= MAX_OWN_CALLS:
            raise Refusal(
                ResponseCode.SERVICE_NOT_AVAILABLE,
                "busy",
                "the node is busy or stopping",
                "Retry in a moment",
            )
        request.opaque = self._opaque = (self._opaque + 1) % 2**31
        response: asyncio.Future[Command] = asyncio.get_running_loop().create_future()
        self._waiting[request.opaque] = response
        self._line.receive(request.encode())
        return await response

    def write(self, data: bytes) -> None:
        for command in self._reader.feed(data):
            response = self._waiting.pop(command.opaque, None)
            if response and not response.done():
                response.set_result(command)

    def close(self) -> None:
        self.closed = True
        for response in self._waiting.values():
            if not response.done():
                response.set_exception(unknown_outcome("stopping", "the node stopped before the answer came"))

    abort = close

    def pause_reading(self) -> None:
        """MAX_OWN_CALLS is the back-pressure here."""

    resume_reading = pause_reading
