"""Links that carry one request and its answer, served one at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from kerolox.protocol.errors import ProtocolError
from kerolox.replication.peer.link import Link
from kerolox.replication.peer.peers import Peers

MAX_WAITING_LINKS = 16

Frame = tuple[int, bytes]  # Its kind and its payload.


async def next_frame(link: Link) -> Frame:
    """The two sides take turns, so any frame behind it is dropped."""
    heard: asyncio.Future[Frame | None] = asyncio.get_running_loop().create_future()

    def hear(frame: Frame | None = None) -> None:
        if not heard.done():
            heard.set_result(frame)

    link.start(lambda kind, payload: hear((kind, payload)), on_close=hear)
    if frame := await heard:
        return frame
    raise ProtocolError("the link closed")


class ExchangeServer:
    def __init__(
        self, peers: Peers, purpose: str, answer: Callable[[Link], Awaitable[Frame]], timeout_s: float
    ) -> None:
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
                    link.send(*await self._answer(link))
                    if not link.closed:  # The sender closes first, or the answer might not leave our buffer.
                        await next_frame(link)
