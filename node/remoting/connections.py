"""The two ways for a session to reach a node: a client's socket, and a peer's link."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from kerolox.node.cluster.router import NOWHERE, Origin
from kerolox.node.remoting.forwarding import CLIENT_BYTES, DISMISSED, PURPOSE
from kerolox.node.remoting.session import Remoting, Session
from kerolox.protocol.address import Address
from kerolox.replication.peer.link import Link
from kerolox.replication.peer.peers import Peers

HIGH_WATER_BYTES = 1024 * 1024


class ClientConnection(asyncio.Protocol):
    _session: Session

    def __init__(self, remoting: Remoting) -> None:
        self._remoting = remoting

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        pipe = cast(asyncio.Transport, transport)
        pipe.set_write_buffer_limits(HIGH_WATER_BYTES)
        peer = pipe.get_extra_info("peername")  # None if the client has already gone.
        self._session = Session(
            self._remoting, pipe, Address(*peer[:2]).pack() if peer else NOWHERE, Origin.CLIENT
        )

    def data_received(self, data: bytes) -> None:
        self._session.receive(data)

    def eof_received(self) -> bool:
        return self._session.linger()

    def pause_writing(self) -> None:
        self._session.set_writable(False)

    def resume_writing(self) -> None:
        self._session.set_writable(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._session.on_lost()


class ForwardedConnection:
    """A client of another node. Its records carry the client's address, not that node's."""

    def __init__(self, remoting: Remoting, link: Link, on_close: Callable[[Link], object]) -> None:
        self._link = link
        self._on_close = on_close
        self.pause_reading, self.resume_reading = link.pause_reading, link.resume_reading
        self.abort = link.close
        born_host = NOWHERE
        with suppress(KeyError, TypeError, ValueError):
            born_host = Address.unpack(bytes.fromhex(link.peer.details["client"])).pack()
        self._session = session = Session(remoting, self, born_host, Origin.PEER)
        link.start(
            lambda _kind, data: session.receive(data), self._on_lost, lambda: session.set_writable(True)
        )

    def write(self, data: bytes) -> None:
        self.writelines([data])

    def writelines(self, pieces: list[bytes]) -> None:
        self._link.send(CLIENT_BYTES, *pieces)
        if not self._link.writable:
            self._session.set_writable(False)

    def close(self) -> None:
        self._link.close(flush=True)

    def dismiss(self) -> None:
        self._session.flush()  # The answer to the very request for a hand-over may be there.
        self._link.send(DISMISSED)

    def _on_lost(self) -> None:
        self._on_close(self._link)
        self._session.on_lost()


class ForwardedConnections:
    """Accepts other nodes' clients, except while the master hands over."""

    def __init__(self, remoting: Remoting, peers: Peers) -> None:
        self._remoting = remoting
        self._peers = peers
        self._links: dict[Link, ForwardedConnection] = {}
        self.set_quiet(False)

    def set_quiet(self, quiet: bool) -> None:
        if not quiet:
            self._peers.serve(PURPOSE, self._accept)
            return
        self._peers.stop_serving(PURPOSE)
        for connection in self._links.values():
            connection.dismiss()

    def _accept(self, link: Link) -> None:
        self._links[link] = ForwardedConnection(self._remoting, link, self._links.__delitem__)
