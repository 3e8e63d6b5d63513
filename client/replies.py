"""Pair the replies that brokers push to this client with the requests that wait for them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from kerolox.client.connection import Connection
from kerolox.client.directory import Directory
from kerolox.client.presence import Presence
from kerolox.protocol.codes import RequestCode, ResponseCode
from kerolox.protocol.frames import Command
from kerolox.protocol.properties import CORRELATION_ID, decode_properties


class Replies:
    def __init__(self, directory: Directory) -> None:
        self.presence = Presence(
            directory, "kerolox-python", RequestCode.PUSH_REPLY_MESSAGE_TO_CLIENT, self._on_reply
        )
        self._waiting: dict[str, asyncio.Future[Command]] = {}

    @contextmanager
    def expecting(self, correlation_id: str) -> Iterator[asyncio.Future[Command]]:
        reply = self._waiting[correlation_id] = asyncio.get_running_loop().create_future()
        try:
            yield reply
        finally:
            del self._waiting[correlation_id]

    def _on_reply(self, connection: Connection, push: Command) -> None:
        properties = decode_properties(push.fields.get("properties", "").encode())
        reply = self._waiting.get(properties.get(CORRELATION_ID, ""))
        if reply and not reply.done():
            reply.set_result(push)
        connection.answer(push, ResponseCode.SUCCESS)
