"""Links that carry one request and its answer, served one at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from kerolox.protocol.errors import ProtocolError
from kerolox.replication.peer.link import Frames, Link
from kerolox.replication.peer.peers import Peers

MAX_WAITING_LINKS = 16

Answerer = Callable[[Link, Frames], Awaitable[tuple[int, bytes]]]


class ExchangeServer:
    def __init__(self, peers: Peers, purpose: str, answer: Answerer, timeout_s: float) -> None:
        """`answer` returns the frame to send. After a ProtocolError from it, none is sent."""
        self._answer = answer
        self._timeout_s = timeout_s
        self._waiting: asyncio.Queue[Link] = asyncio.Queue(MAX_WAITING_LINKS)
        peers.serve(purpose, self._accept)

    def _accept(self, link: Link) -> None:
        if self._waiting.full():
            link.close()
        else:
            self._waiting.put_nowait(link)

    async def run(self) -> None:
        while True:
            with closing(await self._waiting.get()) as link, suppress(TimeoutError, ProtocolError):
                if link.closed:
                    continue  # Its sender has given up.
                async with asyncio.timeout(self._timeout_s):
                    frames = Frames(link)
                    link.send(*await self._answer(link, frames))
                    await frames.next()  # The sender closes first, or the answer might not leave our buffer.
