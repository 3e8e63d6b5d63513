"""Sends on the wire: frames to `Send`s, and receipts to frames. And the reverse, for a node's own sends."""

from typing import cast

from msgspec import Struct, defstruct, to_builtins
from msgspec.structs import fields as attributes_of

from kerolox.node.broker.call import Int32, Int64
from kerolox.node.broker.sends import Receipt, Send
from kerolox.node.remoting.codec import header
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import Command
from kerolox.protocol.limits import REGION
from kerolox.protocol.message_id import MessageId

_LONG = int(RequestCode.SEND_MESSAGE)
SEND_CODES = frozenset({_LONG, int(RequestCode.SEND_MESSAGE_V2), int(RequestCode.SEND_BATCH_MESSAGE)})

_COMPACT_NAMES = {
    "producer_group": "a",
    "topic": "b",
    "default_topic": "c",
    "default_topic_queue_nums": "d",
    "queue_id": "e",
    "sys_flag": "f",
    "born_timestamp": "g",
    "flag": "h",
    "properties": "i",
    "reconsume_times": "j",
    "max_reconsume_times": "l",
    "batch": "m",
}


class _Header(Struct, gc=False, rename="camel"):
    topic: str
    queue_id: Int64
    sys_flag: Int32
    born_timestamp: Int64
    flag: Int32
    properties: str = ""
    reconsume_times: Int32 = 0
    batch: str = ""
    default_topic: str = ""
    default_topic_queue_nums: Int64 = 4
    producer_group: str = ""
    max_reconsume_times: Int64 = -1


_same = [(a.name, a.type) if a.required else (a.name, a.type, a.default) for a in attributes_of(_Header)]
_read_long = header(_Header)
_read_compact = header(cast(type[_Header], defstruct("_Compact", _same, gc=False, rename=_COMPACT_NAMES)))


def read_send(frame: Command, compact: bool | None = None) -> Send:
    """A header may hold both spellings, and only that of the frame's code counts."""
    given = (_read_compact if (frame.code != _LONG if compact is None else compact) else _read_long)(frame)
    return Send(
        given.topic,
        given.queue_id,
        frame.body,
        given.properties.encode(),
        given.born_timestamp,
        given.flag,
        given.sys_flag,
        given.reconsume_times,
        given.batch in ("true", "1"),
        given.default_topic,
        given.default_topic_queue_nums,
        given.producer_group,
        given.max_reconsume_times,
    )


def receipt_frame(receipt: Receipt, frame: Command) -> Command:
    id_format = receipt.store_host.hex().upper() + "%016X"
    fields = {
        "msgId": ",".join([id_format] * len(receipt.log_offsets)) % tuple(receipt.log_offsets),
        "queueId": str(receipt.queue_id),
        "queueOffset": str(receipt.queue_offset),
        "MSG_REGION": REGION,
        "TRACE_ON": "true",
    }
    if receipt.unique_key:
        fields["transactionId"] = receipt.unique_key
    if receipt.recall_handle:
        fields["recallHandle"] = receipt.recall_handle
    return frame.reply(0, fields)


def send_frame(send: Send) -> Command:
    given = _Header(
        send.topic, send.queue_id, send.sys_flag, send.born_ms, send.flag, send.properties.decode(),
        send.reconsume_times, str(send.is_batch).lower(), send.template, send.template_queues,
        send.producer_group, send.max_retries,
    )  # fmt: skip
    return Command(_LONG, {name: str(value) for name, value in to_builtins(given).items()}, send.body)


def read_receipt(answer: Command) -> Receipt:
    fields = answer.fields
    ids = [MessageId.parse(text) for text in fields["msgId"].split(",")]
    return Receipt(
        ids[0].store_host,
        [each.log_offset for each in ids],
        int(fields["queueId"]),
        int(fields["queueOffset"]),
        fields.get("transactionId", ""),
        fields.get("recallHandle", ""),
    )
