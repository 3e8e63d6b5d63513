"""Find messages, and follow a topic."""

import asyncio
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType

from kerolox.admin.http.errors import BadRequest, NotFound
from kerolox.admin.http.limits import LOAD
from kerolox.admin.http.replies import JSON_HEADERS, json_reply, started_node
from kerolox.client import Message, UnreadableBody
from kerolox.node.broker.errors import Refusal, quoted
from kerolox.node.broker.letters import identity_of
from kerolox.node.cluster.id_lookup import Found
from kerolox.node.cluster.replica_groups import UNREACHABLE
from kerolox.node.operations import requests
from kerolox.node.operations.results import ClusterResult, RecordPage
from kerolox.protocol.errors import ProtocolError
from kerolox.protocol.flags import COMPRESSED
from kerolox.protocol.message_id import MessageId
from kerolox.protocol.record import Record, decode_records

WRITE_BYTES = 16 * 1024  # A page goes out in pieces of this size, with a turn for the loop after each.

_ID_REMEDY = "Give the offsetMsgId that the send returned: 32 or 56 hex digits"
IdText = Annotated[str, Meta(description=_ID_REMEDY)]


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


class MessagePage(ClusterResult):
    messages: list[MessageView]
    next: str | None


class ById(Struct):
    id: IdText
    max_body_bytes: requests.BodyLimit | UnsetType = UNSET


async def by_id(request: web.Request, params: ById) -> web.StreamResponse:
    group, record, _ = await require_message(request, params.id)
    reply = json_reply(await _describe(group, record, params.max_body_bytes))
    await reply.prepare(request)  # Within our turn, which bounds the memory of those that read slowly.
    await reply.write_eof()
    return reply


async def find(request: web.Request, params: requests.ListMessages) -> web.StreamResponse:
    return await stream_page(request, await started_node(request).ask(params), params)


async def search(request: web.Request, params: requests.Search) -> web.StreamResponse:
    node = started_node(request)
    try:
        message_id = MessageId.parse(params.q.strip())
    except ProtocolError:
        message_id = None
    found = None
    try:
        found = await node.locate(message_id) if message_id and not params.cursor else None
    except Refusal as refusal:  # A unique id looks the same. The page below names the group that is out.
        if refusal.error != UNREACHABLE:
            raise
    if found and params.topic in (found.record.topic, UNSET):
        page = RecordPage([found.data], None, replica_groups=[found.replica_group])
        return await stream_page(request, page, params)
    return await stream_page(request, await node.ask(params), params)


async def tail(request: web.Request, params: requests.Tail) -> web.StreamResponse:
    """A master holds a tail only for a moment, so a longer wait takes several."""
    loop = asyncio.get_running_loop()
    due = loop.time() + params.wait_ms / 1000
    while True:
        page = await started_node(request).ask(params)
        wait_ms = int((due - loop.time()) * 1000)
        if page.records or wait_ms <= 0 or request.transport is None:
            break
        params = msgspec.structs.replace(params, cursor=page.next, wait_ms=wait_ms)
    async with request.app[LOAD].turn():
        return await stream_page(request, page, params)


async def require_message(request: web.Request, text: str) -> Found:
    try:
        message_id = MessageId.parse(text)
    except ProtocolError:
        raise BadRequest("malformed_id", f"{quoted(text)} is not an offsetMsgId", _ID_REMEDY) from None
    found = await started_node(request).locate(message_id)
    if found is None:
        remedy = "give the offsetMsgId and not the unique id; an old message may have passed its retention"
        raise NotFound("no_such_message", f"no message has the id {message_id}", remedy)
    return found


async def stream_page(
    request: web.Request,
    page: RecordPage,
    params: requests.Listing,
    more_fields: Callable[[str, Record], dict[str, Any]] = lambda group, record: {},
) -> web.StreamResponse:
    """Only one expanded body is in memory at a time, however well the page compresses."""
    reply = web.StreamResponse(headers=JSON_HEADERS)
    with suppress(ConnectionError):  # The reader has gone, as that of a tail always does in the end.
        await reply.prepare(request)
        pending = b'{"messages":['
        for position, (group, data) in enumerate(zip(page.replica_groups, page.records, strict=True)):
            (record,) = decode_records(data)
            fields = await _describe(group, record, params.max_body_bytes)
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
        message, first = Message(record), identity_of(record)
        fields = {
            "id": str(first.id),
            "unique_id": message.unique_id,
            "topic": message.topic,
            "replica_group": group,
            "queue": message.queue,
            "queue_offset": message.queue_offset,
            "tag": message.tag,
            "keys": message.keys,
            "properties": message.properties,
            "born_ms": message.born_ms,
            "store_ms": first.store_ms,
        }
        try:
            body = message.body
        except UnreadableBody as fault:  # One such message must not hide the others on its page.
            return fields | {"body_size": None, "body_base64": None, "body_error": str(fault)}
        shown = body if max_body_bytes is UNSET else body[:max_body_bytes]
        return fields | {"body_size": len(body), "body_base64": b64encode(shown).decode()}

    # It may expand a thousandfold, and sends must not wait for that.
    return await asyncio.to_thread(work) if record.sys_flag & COMPRESSED else work()
