"""Send messages over HTTP. They take the path of any client's batch, with the same guarantee."""

import time
from typing import Annotated

from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType, field

from kerolox.admin.http.replies import ApiError, started_node
from kerolox.client import InvalidArgument
from kerolox.client.arguments import message_body, message_properties
from kerolox.client.unique_ids import new_unique_id
from kerolox.node.broker.due_times import DELAY, TIMERS, is_half
from kerolox.node.cluster.fan_out.joining import require_unambiguous
from kerolox.node.operations.requests import Offset, QueueId, ReplicaGroupName, TopicName
from kerolox.protocol.batch import Item, encode_batch
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import Command
from kerolox.protocol.limits import MAX_BODY_BYTES, REGION, TEMPLATE_TOPIC
from kerolox.protocol.properties import encode_properties

MAX_MESSAGES = 1000

# A master adds it only to single messages, and Java's consumers trace none that lacks it.
_REGION = encode_properties({"MSG_REGION": REGION})


class NewMessage(Struct, forbid_unknown_fields=True):
    body: str | UnsetType = UNSET
    body_base64: bytes | UnsetType = UNSET
    tag: str | None = None
    keys: list[str] = field(default_factory=list)
    properties: dict[str, str] = field(default_factory=dict)
    delay_ms: Offset | UnsetType = UNSET
    deliver_at_ms: Offset | UnsetType = UNSET


class Send(Struct):
    topic: TopicName
    messages: Annotated[
        list[NewMessage],
        Meta(
            min_length=1,
            max_length=MAX_MESSAGES,
            examples=[[{"body": "hello", "tag": "paid", "keys": ["order-17"]}]],
            description=f"Give a list of 1 to {MAX_MESSAGES} messages",
        ),
    ]
    replica_group: ReplicaGroupName | UnsetType = UNSET
    queue: QueueId | UnsetType = UNSET
    create: Annotated[bool, Meta(description="Give true to create a missing topic, if that is allowed")] = (
        False
    )


class Receipt(Struct):
    id: str
    unique_id: str
    replica_group: str
    queue: int
    queue_offset: int | None  # None while it waits.


class Receipts(Struct):
    receipts: list[Receipt]


async def send(request: web.Request, order: Send) -> Receipts:
    unique_ids = [new_unique_id() for _ in order.messages]
    items = [_item(at, message, unique_ids[at]) for at, message in enumerate(order.messages)]
    fields = {
        "producerGroup": "KEROLOX_HTTP",
        "topic": order.topic,
        "defaultTopic": TEMPLATE_TOPIC if order.create else "",
        "queueId": str(-1 if order.queue is UNSET else order.queue),
        "sysFlag": "0",
        "bornTimestamp": str(time.time_ns() // 1_000_000),
        "flag": "0",
    }
    if len(items) == 1:  # A batch's framing would keep a body of the largest size out.
        _, body, properties = items[0]
        fields["properties"] = properties.decode()
    else:
        body, fields["batch"] = (
            encode_batch([(flag, body, rest + _REGION) for flag, body, rest in items]),
            "true",
        )
    if len(body) > MAX_BODY_BYTES:
        cause = f"the messages take {len(body):,} bytes, and a batch holds {MAX_BODY_BYTES:,}"
        raise ApiError(400, "too_large", cause, "send fewer at once")
    node = started_node(request)
    if order.replica_group is UNSET:
        require_unambiguous(node.replica_groups(), order.queue)
    group, response = await node.send(
        Command(RequestCode.SEND_MESSAGE, fields, body), order.replica_group or None
    )
    answer = response.fields
    queue, first = int(answer["queueId"]), int(answer["queueOffset"])
    ids = zip(answer["msgId"].split(","), unique_ids, strict=True)
    waits = "recallHandle" in answer or (len(items) == 1 and _waits(order.messages[0].properties))
    return Receipts(
        [Receipt(*pair, group, queue, None if waits else at) for at, pair in enumerate(ids, first)]
    )


def _waits(properties: dict[str, str]) -> bool:
    """For a message that the master has taken, and so has found its delay level to be a number."""
    return is_half(properties) or int(properties.get(DELAY, 0)) > 0


def _timer(message: NewMessage) -> dict[str, str]:
    given = {"TIMER_DELAY_MS": message.delay_ms, "TIMER_DELIVER_MS": message.deliver_at_ms}
    timer = {name: str(value) for name, value in given.items() if value is not UNSET}
    if timer and len(timer) + len(message.properties.keys() & {DELAY, *TIMERS}) > 1:
        raise InvalidArgument(
            "it has two delays; give only one of delay_ms, deliver_at_ms and a timer's property"
        )
    return timer


def _item(position: int, message: NewMessage, unique_id: str) -> Item:
    try:
        bodies = [body for body in (message.body, message.body_base64) if body is not UNSET]
        if len(bodies) != 1:
            raise InvalidArgument(f"it has {len(bodies)} bodies; give either body or body_base64")
        properties = message_properties(unique_id, message.tag, message.keys, message.properties)
        return 0, message_body(bodies[0]), properties.encode() + encode_properties(_timer(message))
    except InvalidArgument as fault:
        cause, _, remedy = str(fault).rpartition("; " if "; " in str(fault) else ". ")
        raise ApiError(400, "invalid_message", f"messages[{position}]: {cause}", remedy) from None
