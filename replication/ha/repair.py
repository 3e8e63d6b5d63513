"""Lend log bytes to a replica that found damage in its own, and borrow them in turn."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing, suppress

from kerolox.protocol.errors import ProtocolError
from kerolox.replication.ha import messages
from kerolox.replication.ha.epochs import LogShape
from kerolox.replication.ha.messages import RangeRequest
from kerolox.replication.peer.exchange import ExchangeServer, Frame, next_frame
from kerolox.replication.peer.link import Link
from kerolox.replication.peer.peers import PeerError, Peers
from kerolox.store import Store, StoreError
from kerolox.store.log.repair import Unconfirmed

PURPOSE = "repair"
MAX_RANGE_BYTES = 8 * 1024 * 1024
EXCHANGE_TIMEOUT_S = 2.0


class RepairService:
    def __init__(self, store: Store, peers: Peers, shape: Callable[[], LogShape]) -> None:
        self.replicas: Sequence[str] = ()  # The group's others, as the configuration has them now.
        self.was_forced = False  # The group has had a forced election.
        self._store = store
        self._peers = peers
        self._shape = shape
        self._server = ExchangeServer(peers, PURPOSE, self._lend, EXCHANGE_TIMEOUT_S)

    async def run(self, on_mended: Callable[[str], None]) -> None:
        with self._store.repairing(lambda: self.fetch if self.replicas else None, on_mended):
            await self._server.run()

    async def fetch(self, offset: int, size: int) -> AsyncIterator[bytes]:
        """Yield each replica's copy of a range. The store verifies them."""
        for replica in self.replicas:
            pieces = []
            with suppress(PeerError, TimeoutError, ProtocolError):
                for start in range(offset, offset + size, MAX_RANGE_BYTES):
                    request = RangeRequest(start, min(MAX_RANGE_BYTES, offset + size - start))
                    pieces.append(await self._borrow(replica, request))
            if sum(map(len, pieces)) == size:
                data = b"".join(pieces)
                yield Unconfirmed(data) if any(isinstance(piece, Unconfirmed) for piece in pieces) else data

    async def _lend(self, link: Link) -> Frame:
        request = messages.decode(*await next_frame(link))
        if not isinstance(request, RangeRequest) or request.size > MAX_RANGE_BYTES:
            raise ProtocolError(f"a repair asks for a range of up to {MAX_RANGE_BYTES:,} bytes")
        data = b""
        with suppress(StoreError):
            data = await self._store.read_raw(*request) or b""
        in_doubt = isinstance(data, Unconfirmed) or self._may_differ(link, request)
        return messages.UNCONFIRMED_RANGE if in_doubt else messages.RANGE, data

    def _may_differ(self, link: Link, request: RangeRequest) -> bool:
        """After a forced election, two logs can differ even where both are confirmed."""
        theirs, ours = link.peer.details.get("epoch"), self._last_epoch_of(request)
        if theirs and ours:
            return bool(theirs != ours)
        return self.was_forced or bool(link.peer.details.get("was_forced"))  # One has lost its epochs.

    def _last_epoch_of(self, request: RangeRequest) -> int:
        return self._shape().epoch_at(request.offset + request.size - 1)

    async def _borrow(self, replica: str, request: RangeRequest) -> bytes:
        details = {"epoch": self._last_epoch_of(request), "was_forced": self.was_forced}
        with closing(await self._peers.dial(replica, PURPOSE, details)) as link:
            async with asyncio.timeout(EXCHANGE_TIMEOUT_S):
                link.send(messages.RANGE_REQUEST, request.encode())
                kind, data = await next_frame(link)
                return data if kind == messages.RANGE else Unconfirmed(data)
