"""Find messages, and follow a topic."""

import asyncio
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType

from kerolox.admin.http.limits import LOAD
from kerolox.admin.http.replies import JSON_HEADERS, ApiError, json_reply, started_node
from kerolox.client import Message, UnreadableBody
from kerolox.node.broker.errors import Refusal
from kerolox.node.cluster.id_lookup import Found
from kerolox.node.cluster.replica_groups import UNREACHABLE
from kerolox.node.operations import requests as questions
from kerolox.node.operations.results import Answer, RecordPage
from kerolox.protocol.codes import COMPRESSED
from kerolox.protocol.errors import ProtocolError
from kerolox.protocol.message_id import MessageId
from kerolox.protocol.record import Record, decode_records

WRITE_BYTES = 16 * 1024  # A page goes out in pieces of this size, with a turn for the loop after each.

IdText = Annotated[str, Meta(description="Give the offsetMsgId that the send returned: 32 or 56 hex digits")]


class MessageView(Struct):
    id: str
    unique_id: str
    topic: str
    replica_group: str
    queue: int
    queue_offset: int
    tag: str | None
    keys: list[str]
    properties: dict[str, str]
    born_ms: int
    store_ms: int
    body_size: int | None
    body_base64: str | None
    body_error: str | UnsetType = UNSET


class MessagePage(Answer):
    messages: list[MessageView]
    next: str | None


class ById(Struct):
    id: IdText
    max_body_bytes: questions.BodyLimit | UnsetType = UNSET


async def by_id(request: web.Request, asked: ById) -> web.StreamResponse:
    group, record, _ = await require_message(request, asked.id)
    reply = json_reply(await _describe(group, record, asked.max_body_bytes))
    await reply.prepare(request)  # Within our turn, which bounds the memory of those that read slowly.
    await reply.write_eof()
    return reply


async def find(request: web.Request, question: questions.ListMessages) -> web.StreamResponse:
    return await stream_page(request, await started_node(request).ask(question), question)


async def search(request: web.Request, question: questions.Search) -> web.StreamResponse:
    node = started_node(request)
    try:
        message_id = MessageId.parse(question.q.strip())
    except ProtocolError:
        message_id = None
    found = None
    try:
        found = await node.locate(message_id) if message_id and not question.cursor else None
    except Refusal as refusal:  # A unique id looks the same. The page below names the group that is out.
        if refusal.error != UNREACHABLE:
            raise
    if found and question.topic in (found.record.topic, UNSET):
        page = RecordPage([found.data], None, replica_groups=[found.replica_group])
        return await stream_page(request, page, question)
    return await stream_page(request, await node.ask(question), question)


async def tail(request: web.Request, question: questions.Tail) -> web.StreamResponse:
    """A master holds a question only for a moment, so a longer wait takes several."""
    loop = asyncio.get_running_loop()
    due = loop.time() + question.wait_ms / 1000
    while True:
        page = await started_node(request).ask(question)
        wait_ms = int((due - loop.time()) * 1000)
        if page.records or wait_ms <= 0 or request.transport is None:
            break
        question = msgspec.structs.replace(question, cursor=page.next, wait_ms=wait_ms)
    async with request.app[LOAD].turn():
        return await stream_page(request, page, question)


async def require_message(request: web.Request, text: str) -> Found:
    try:
        message_id = MessageId.parse(text)
    except ProtocolError as error:
        cause, _, remedy = str(error).rpartition("; ")
        raise ApiError(400, "malformed_id", cause, remedy) from None
    found = await started_node(request).locate(message_id)
    if found is None:
        remedy = "give the offsetMsgId and not the unique id; an old message may have passed its retention"
        raise ApiError(404, "no_such_message", f"no message has the id {message_id}", remedy)
    return found


async def stream_page(
    request: web.Request,
    page: RecordPage,
    asked: questions.Listing,
    more_fields: Callable[[str, Record], dict[str, Any]] = lambda group, record: {},
) -> web.StreamResponse:
    """Only one expanded body is in memory at a time, however well the page compresses."""
    reply = web.StreamResponse(headers=JSON_HEADERS)
    with suppress(ConnectionError):  # The reader has gone, as that of a tail always does in the end.
        await reply.prepare(request)
        pending = b'{"messages":['
        for position, (group, data) in enumerate(zip(page.replica_groups, page.records, strict=True)):
            (record,) = decode_records(data)
            fields = await _describe(group, record, asked.max_body_bytes)
            described = msgspec.json.encode(fields | more_fields(group, record))
            pending += b"," + described if position else described
            if len(pending) >= WRITE_BYTES:
                await reply.write(pending)
                await asyncio.sleep(0)
                pending = b""
        rest = {"next": page.next, **({"unreachable": page.unreachable} if page.unreachable else {})}
        await reply.write_eof(b"%b],%b\n" % (pending, msgspec.json.encode(rest)[1:]))
    return reply


async def _describe(group: str, record: Record, max_body_bytes: int | UnsetType) -> dict[str, Any]:
    def work() -> dict[str, Any]:
        message = Message(record)
        fields = {
            "id": message.id,
            "unique_id": message.unique_id,
            "topic": message.topic,
            "replica_group": group,
            "queue": message.queue,
            "queue_offset": message.queue_offset,
            "tag": message.tag,
            "keys": message.keys,
            "properties": message.properties,
            "born_ms": message.born_ms,
            "store_ms": message.store_ms,
        }
        try:
            body = message.body
        except UnreadableBody as fault:  # One such message must not hide the others on its page.
            return fields | {"body_size": None, "body_base64": None, "body_error": str(fault)}
        shown = body if max_body_bytes is UNSET else body[:max_body_bytes]
        return fields | {"body_size": len(body), "body_base64": b64encode(shown).decode()}

    # It may expand a thousandfold, and sends must not wait for that.
    return await asyncio.to_thread(work) if record.sys_flag & COMPRESSED else work()
