"""Bound what the admin port can take from a node: connections, requests under way, and their memory."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web

from kerolox.admin.http.errors import BadRequest, BodyTooLarge, NotReady

MAX_REQUESTS = 128
MAX_CONNECTIONS = 192  # Well within the file descriptors that client connections leave free.
MAX_TURNS = 16  # Requests that hold megabytes of messages. Others of their kind wait.
TURN_TIMEOUT_S = 60.0
BODY_TIMEOUT_S = 30.0
MAX_SMALL_BODY_BYTES = 64 * 1024
MAX_SEND_BODY_BYTES = 12 * 2**20  # A batch of 4 MiB, as base64 or with its text escaped.


class Load:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(MAX_TURNS)
        self._busy: set[web.RequestHandler] = set()

    def make_room(self, connections: list[web.RequestHandler]) -> None:
        """The oldest idle connections give way, so that forgotten ones cannot lock an operator out."""
        alive = [connection for connection in connections if connection.transport]
        idle = [connection for connection in alive if connection not in self._busy]
        for connection in idle[: max(0, len(alive) + 1 - MAX_CONNECTIONS)]:
            connection.force_close()

    @contextmanager
    def admit(self, request: web.Request) -> Iterator[None]:
        if len(self._busy) >= MAX_REQUESTS:
            raise _busy(f"this node is already answering {MAX_REQUESTS} requests")
        self._busy.add(request.protocol)
        try:
            yield
        finally:
            self._busy.discard(request.protocol)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(TURN_TIMEOUT_S), self._turns:
                yield
        except TimeoutError:
            raise _busy(f"the request did not end within {TURN_TIMEOUT_S:g} s") from None


LOAD = web.AppKey("load", Load)


async def read_body(request: web.Request, max_bytes: int) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > max_bytes:
                    cause = f"the request's body is over {max_bytes:,} bytes"
                    raise BodyTooLarge("too_large", cause, "send less at once")
    except (TimeoutError, ConnectionError, web.RequestPayloadError):
        cause = "the request's body did not arrive whole and readable"
        raise BadRequest("malformed_body", cause, "send it again, with no Content-Encoding") from None
    return body


def _busy(cause: str) -> NotReady:
    return NotReady("busy", cause, "make fewer at once, or ask another node")
