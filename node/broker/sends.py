"""Check a send, and stage its records. It never waits. Most single sends take `express` instead."""

from typing import NamedTuple

from kerolox.node.broker.appender import Appender, disk_full
from kerolox.node.broker.call import INT32, Call
from kerolox.node.broker.due_times import DELAY, IS_HALF, TIMERS
from kerolox.node.broker.errors import Refusal
from kerolox.node.broker.light_queues import check_light_queues, reserve_light_queues
from kerolox.node.broker.scheduled_sends import Waiting
from kerolox.node.broker.topics import Catalog, Topic, no_such_queue, not_permitted
from kerolox.protocol.batch import decode_batch
from kerolox.protocol.codes import (
    INNER_BATCH_MASK,
    MULTI_TAG,
    PERM_WRITE,
    TRANSACTION_MASK,
    RequestCode,
    ResponseCode,
)
from kerolox.protocol.errors import ProtocolError
from kerolox.protocol.limits import MAX_BODY_BYTES, MAX_PROPERTIES_BYTES, REGION, RETRY_PREFIX
from kerolox.protocol.properties import (
    CHECKSUM,
    UNIQUE_KEY,
    decode_properties,
    encode_properties,
    without_property,
)
from kerolox.protocol.record import record_size
from kerolox.protocol.record_layout import BLANK_BYTES, CHECKSUM_BYTES
from kerolox.replication.ha.master import Master
from kerolox.store import DiskFull, RecordTooLarge, Writer
from kerolox.store.host import Host
from kerolox.store.log.light_queues import LIGHT_MARK
from kerolox.store.log.parked_records import PARKED, SOURCE, Message

MAX_BATCH_MESSAGES = 8192  # The response lists their ids in its header, which has a limit too.

_MAX_PROPERTIES_BYTES = MAX_PROPERTIES_BYTES - CHECKSUM_BYTES
_UNIQUE_KEY = f"\x02{UNIQUE_KEY}\x01"
_BROKERS_OWN = (CHECKSUM, "POP_CK", PARKED, SOURCE)  # A client may have copied them from a message.
_WAITS = (DELAY, *TIMERS, "TIMER_DEL_UNIQKEY", IS_HALF)


class FieldNames(NamedTuple):
    topic: str
    template: str
    template_queues: str
    queue_id: str
    sys_flag: str
    born_ms: str
    flag: str
    properties: str
    reconsume_times: str
    batch: str
    producer_group: str
    max_retries: str


_COMPACT_NAMES = FieldNames(*"bcdefghijmal")
_LONG_NAMES = FieldNames(
    "topic",
    "defaultTopic",
    "defaultTopicQueueNums",
    "queueId",
    "sysFlag",
    "bornTimestamp",
    "flag",
    "properties",
    "reconsumeTimes",
    "batch",
    "producerGroup",
    "maxReconsumeTimes",
)
_SEND = int(RequestCode.SEND_MESSAGE)


class Sends:
    def __init__(
        self,
        master: Master,
        appender: Appender,
        catalog: Catalog,
        waiting: Waiting,
        cluster: str,
        store_host: bytes,
        host: Host,
    ) -> None:
        self._master = master
        self._appender = appender
        self._catalog = catalog
        self._waiting = waiting
        self._store_host = store_host
        self._host = host
        self.id_format = f"{store_host.hex().upper()}%016X"
        self.stamp = encode_properties({"MSG_REGION": REGION, "TRACE_ON": "true", "CLUSTER": cluster})
        self._unique_prefix = host.random_id().upper()
        self._unique_count = 0
        self._next_queue = 0

    def send(self, call: Call) -> None:
        request = call.request
        fields, body = request.fields, request.body
        names = _LONG_NAMES if request.code == _SEND else _COMPACT_NAMES
        name, queue_id, sys_flag, born_ms, flag, reconsume_times = _read_header(call, names)
        if not 0 < len(body) <= MAX_BODY_BYTES:
            raise _bad_body(len(body))
        if sys_flag & INNER_BATCH_MASK:
            raise _unserved("inner batches")

        writer = self._appender.writer()
        if self._master.full_slaves:
            raise disk_full(self._master.full_slaves[0])
        stored = self._catalog.stored(writer.state, name)
        topic = stored or self._catalog.for_first_send(
            writer.state, name, fields.get(names.template, ""), call.number(names.template_queues, 4)
        )
        if not topic["perm"] & PERM_WRITE:
            raise not_permitted(name, "sending")
        if not 0 <= queue_id < topic["writeQueueNums"]:
            queue_id = self._other_queue(name, topic, queue_id)
        if topic["topicFilterType"] == "MULTI_TAG":
            sys_flag |= MULTI_TAG

        properties = fields.get(names.properties, "")
        unique_key = unique_key_in(properties)
        born_host = call.caller.born_host
        try:
            if fields.get(names.batch) in ("true", "1"):
                if sys_flag & TRANSACTION_MASK:
                    raise _cannot_wait()
                _batched_properties(properties.encode())  # Never stored, but the answer repeats its key.
                items = _batch_items(name, body)
                if not _are_plain([item[2] for item in items]):
                    items = [(flag, item_body, _batched_properties(rest)) for flag, item_body, rest in items]
                    check_light_queues(writer, [item[2] for item in items])
                if not stored:
                    self._create(call, writer, name, topic, [item[1:] for item in items])
                offsets, queue_offset = writer.stage_batch(
                    name, queue_id, sys_flag, born_ms, born_host, reconsume_times, items
                )
                self._appender.sends.unlisted += len(items) - 1
                ids = ",".join([self.id_format] * len(offsets)) % tuple(offsets)
            else:
                stamp = self.stamp
                if not unique_key:
                    unique_key = self._new_unique_key()
                    stamp += encode_properties({UNIQUE_KEY: unique_key})
                encoded = properties.encode()
                if looks_special(properties) or sys_flag & TRANSACTION_MASK or name.startswith(RETRY_PREFIX):
                    check_light_queues(writer, [encoded])
                    decoded = decode_properties(_stamped(_cleaned(encoded), stamp))
                    message = Message(
                        name, queue_id, flag, sys_flag, born_ms, born_host, reconsume_times, body, decoded
                    )
                    self._send_special(call, names, writer, message, None if stored else topic)
                    return
                encoded = _stamped(encoded, stamp)
                if not stored:
                    self._create(call, writer, name, topic, [(body, encoded)])
                offset, queue_offset = writer.stage(
                    name, queue_id, flag, sys_flag, born_ms, born_host, reconsume_times, body, encoded
                )
                ids = self.id_format % offset
        except DiskFull:
            raise disk_full("the master") from None
        except RecordTooLarge:
            raise self._too_large_for_segment() from None

        answer = self.answer_fields(ids, str(queue_id), str(queue_offset), unique_key)
        self._appender.sends.add(writer.end, call, answer)

    @staticmethod
    def answer_fields(ids: str, queue_id: str, queue_offset: str, unique_key: str) -> dict[str, str]:
        answer = {
            "msgId": ids,
            "queueId": queue_id,
            "queueOffset": queue_offset,
            "MSG_REGION": REGION,
            "TRACE_ON": "true",
        }
        if unique_key:
            answer["transactionId"] = unique_key
        return answer

    def _send_special(
        self, call: Call, names: FieldNames, writer: Writer, message: Message, new_topic: Topic | None
    ) -> None:
        producer_group = call.request.fields.get(names.producer_group, "")
        plan = self._waiting.plan(message, producer_group, call.number(names.max_retries, -1))
        if new_topic:
            stored = (message.body, encode_properties(message.properties))
            self._create(call, writer, message.topic, new_topic, [stored])
        if plan.wait and not message.topic.startswith(RETRY_PREFIX):
            reserve_light_queues(writer, message.properties)
        offset, answer = self._waiting.store(plan)
        answer |= {
            "msgId": self.id_format % offset,
            "transactionId": message.unique_key,
            "MSG_REGION": REGION,
            "TRACE_ON": "true",
        }
        self._appender.sends.add(writer.end, call, answer)

    def _other_queue(self, name: str, topic: Topic, queue_id: int) -> int:
        if queue_id < 0 < topic["writeQueueNums"]:  # An imported topic may have none.
            self._next_queue += 1
            return self._next_queue % topic["writeQueueNums"]
        # A queue that is still read takes sends, so that a producer with a cached route survives a shrink.
        if 0 <= queue_id < topic["readQueueNums"]:
            return queue_id
        raise no_such_queue(name, queue_id, max(topic["readQueueNums"], topic["writeQueueNums"]))

    def _create(
        self, call: Call, writer: Writer, name: str, topic: Topic, messages: list[tuple[bytes, bytes]]
    ) -> None:
        """A send that is refused stores nothing, not even its topic. So make the store's checks first."""
        hosts = (call.caller.born_host, self._store_host)
        size = sum(record_size(*hosts, name.encode(), *message) for message in messages)
        if size + BLANK_BYTES > self._master.store.settings.segment_size_bytes:
            raise self._too_large_for_segment()
        if self._master.store.nearly_full:
            raise disk_full("the master")
        writer.stage_changes(self._catalog.put(writer.state, name, topic, self._host.wall_ms()))

    def _new_unique_key(self) -> str:
        self._unique_count += 1
        return f"{self._unique_prefix}{self._unique_count:016X}"

    def _too_large_for_segment(self) -> Refusal:
        size = self._master.store.settings.segment_size_bytes
        cause = f"the message does not fit a log segment of {size:,} bytes"
        return Refusal(ResponseCode.MESSAGE_ILLEGAL, "too_large", cause, "Send smaller messages or batches")


def sent_topic(call: Call) -> str:
    """The topic that `send` would write to. A header may hold both spellings, and only one counts."""
    return call.text((_LONG_NAMES if call.request.code == _SEND else _COMPACT_NAMES).topic)


def sent_properties(call: Call) -> list[bytes]:
    """Of each message that `send` would put in a light queue, and perhaps of others."""
    names, request = _LONG_NAMES if call.request.code == _SEND else _COMPACT_NAMES, call.request
    if sent_topic(call).startswith(RETRY_PREFIX):
        return []
    if request.fields.get(names.batch) not in ("true", "1"):
        return [request.fields.get(names.properties, "").encode()]
    return [item[2] for item in _batch_items("", request.body)] if LIGHT_MARK in request.body else []


def _read_header(call: Call, names: FieldNames) -> tuple[str, int, int, int, int, int]:
    fields = call.request.fields
    try:
        sys_flag, flag = int(fields[names.sys_flag]), int(fields[names.flag])
        born_ms, reconsume_times = int(fields[names.born_ms]), int(fields.get(names.reconsume_times, 0))
        if not (sys_flag | flag | reconsume_times | born_ms >> 32) >> 31:
            return fields[names.topic], int(fields[names.queue_id]), sys_flag, born_ms, flag, reconsume_times
    except (KeyError, ValueError):
        pass
    # A number is negative, or something is wrong. The slow way names the field.
    return (
        call.text(names.topic),
        call.number(names.queue_id),
        call.number(names.sys_flag, legal=INT32),
        call.number(names.born_ms),
        call.number(names.flag, legal=INT32),
        call.number(names.reconsume_times, 0, INT32),
    )


def _batch_items(topic: str, body: bytes) -> list[tuple[int, bytes, bytes]]:
    if topic.startswith(RETRY_PREFIX):
        raise Refusal(
            ResponseCode.MESSAGE_ILLEGAL, "bad_batch", "a retry topic takes no batches", "Send singly"
        )
    try:
        items = decode_batch(body)
    except ProtocolError as fault:
        raise Refusal(
            ResponseCode.MESSAGE_ILLEGAL, "bad_batch", str(fault), "Check how it is encoded"
        ) from None
    if len(items) > MAX_BATCH_MESSAGES:
        cause, remedy = (
            f"the batch has {len(items):,} messages",
            f"Send at most {MAX_BATCH_MESSAGES:,} at once",
        )
        raise Refusal(ResponseCode.MESSAGE_ILLEGAL, "too_large", cause, remedy)
    return items


def unique_key_in(properties: str) -> str:
    return f"\x02{properties}".rpartition(_UNIQUE_KEY)[2].partition("\x02")[0]


def looks_special(properties: str) -> bool:
    """A cheap first look, for properties that need a careful second one. It is quicker than one pattern."""
    return (
        "DELAY\x01" in properties
        or "TIMER_DEL" in properties
        or "TRAN_MSG\x01" in properties
        or "POP_CK\x01" in properties
        or "__CRC32#" in properties
        or "INNER_MULTI_DISPATCH\x01" in properties
        or "KEROLOX_" in properties
    )


def _are_plain(batch: list[bytes]) -> bool:
    """Whether `_batched_properties` would leave each as it is."""
    are_closed = {properties[-1:] for properties in batch} <= {b"\x02", b""}
    return (
        are_closed
        and max(map(len, batch)) <= _MAX_PROPERTIES_BYTES
        and not looks_special(b"".join(batch).decode("latin-1"))
    )


def _batched_properties(properties: bytes) -> bytes:
    if looks_special(properties.decode("latin-1")):
        decoded = decode_properties(properties)
        if any(decoded.get(name, "0") not in ("0", "false") for name in _WAITS):
            raise _cannot_wait()
        properties = _cleaned(properties)
    return _stamped(properties, b"")


def _cleaned(properties: bytes) -> bytes:
    for name in _BROKERS_OWN:
        if name.encode() in properties:
            properties = without_property(properties, name)
    return properties


def _stamped(properties: bytes, stamp: bytes) -> bytes:
    if properties and properties[-1] != 2:
        properties += b"\x02"
    if len(properties) + len(stamp) > _MAX_PROPERTIES_BYTES:
        cause = f"the message's properties take {len(properties):,} bytes"
        remedy = f"Keep them within {_MAX_PROPERTIES_BYTES - len(stamp):,}"
        raise Refusal(ResponseCode.MESSAGE_ILLEGAL, "too_large", cause, remedy)
    return properties + stamp


def _bad_body(size: int) -> Refusal:
    if size == 0:
        return Refusal(
            ResponseCode.SYSTEM_ERROR, "empty_body", "the message has no body", "Send at least one byte"
        )
    cause, remedy = f"the body has {size:,} bytes", f"Keep a message or a batch within {MAX_BODY_BYTES:,}"
    return Refusal(ResponseCode.MESSAGE_ILLEGAL, "too_large", cause, remedy)


def _cannot_wait() -> Refusal:
    """To store them as ordinary messages would deliver them early, or uncommitted."""
    cause = "a batch cannot hold delayed, timed or transactional messages"
    return Refusal(ResponseCode.MESSAGE_ILLEGAL, "bad_batch", cause, "Send them singly")


def _unserved(feature: str) -> Refusal:
    return Refusal(
        ResponseCode.MESSAGE_ILLEGAL,
        "not_served",
        f"Kerolox does not serve {feature}",
        "Send a plain message",
    )
