"""Carry an operator's order to the node that can take the step, and its answer back.

One link carries one order, in its hello, and one frame in reply. An order is never passed on twice.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from kerolox.protocol.errors import ProtocolError
from kerolox.replication.controller.steps import StepRefused
from kerolox.replication.peer.fields import Fields
from kerolox.replication.peer.link import Frames, Link
from kerolox.replication.peer.peers import PeerError, Peers

PURPOSE = "order"
ANSWER = 16
MAX_WAITING_LINKS = 16
STEP_TIMEOUT_S = 4.0

REMOVE, ELECT, RECOVER = "remove", "elect", "recover"


class Order(NamedTuple):
    verb: str
    dry_run: bool
    node: str | None = None
    group: str | None = None
    min_in_sync: int = 1

    @classmethod
    def from_json(cls, value: Any) -> "Order":
        fields = Fields(value)
        verb, dry_run = fields.take("verb", str), fields.take("dry_run", bool)
        node, group = fields.optional("node", str), fields.optional("group", str)
        return cls(verb, dry_run, node, group, fields.take("min_in_sync", int))


class StepInDoubt(StepRefused):
    """It may yet take effect."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "See `kerolox cluster status` for whether it took effect")


class Courier:
    def __init__(self, peers: Peers, obey: Callable[[Order], Awaitable[str]]) -> None:
        self._peers = peers
        self._obey = obey
        self._waiting: asyncio.Queue[Link] = asyncio.Queue(MAX_WAITING_LINKS)
        peers.serve(PURPOSE, self._accept)

    async def run(self) -> None:
        while True:
            link = await self._waiting.get()
            with suppress(TimeoutError, ProtocolError):
                async with asyncio.timeout(2 * STEP_TIMEOUT_S):
                    await self._answer(link)
            link.close()

    async def send(self, name: str, order: Order) -> str:
        try:
            link = await self._peers.dial(name, PURPOSE, order._asdict())
        except PeerError as error:
            raise StepInDoubt(str(error)) from None
        try:
            async with asyncio.timeout(STEP_TIMEOUT_S + 1):
                fields = Fields.parse((await Frames(link).next())[1])
            if (remedy := fields.optional("remedy", str)) is None:
                return fields.take("plan", str)
            cause = fields.take("cause", str)
            raise StepInDoubt(cause) if fields.take("in_doubt", bool) else StepRefused(cause, remedy)
        except (TimeoutError, ProtocolError):
            raise StepInDoubt(f"{name} took the order, but did not answer") from None
        finally:
            link.close()

    def _accept(self, link: Link) -> None:
        if self._waiting.full():
            link.close()
        else:
            self._waiting.put_nowait(link)

    async def _answer(self, link: Link) -> None:
        if link.closed:
            return  # Its sender has given up.
        frames = Frames(link)
        answer: dict[str, object]
        try:
            answer = {"plan": await self._obey(Order.from_json(link.peer.details))}
        except StepRefused as error:
            answer = {"cause": error.cause, "remedy": error.remedy, "in_doubt": type(error) is StepInDoubt}
        link.send(ANSWER, orjson.dumps(answer))
        await frames.next()  # The sender closes first, or the answer might not leave our buffer.
