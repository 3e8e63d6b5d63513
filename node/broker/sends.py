"""Check a run of sends, and stage their records. It never waits."""

from collections.abc import Sequence

from msgspec import Struct

from kerolox.node.broker.access import User
from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import Call, Handled, Handlers, Write
from kerolox.node.broker.errors import IllegalMessage, Malformed, NotYet, Refusal, TooLarge, as_refusal
from kerolox.node.broker.light_queues import check_light_queues, named_light_queues, reserve_light_queues
from kerolox.node.broker.retry_size import ROOM_IN_SEGMENT_BYTES
from kerolox.node.broker.scheduled_sends import ScheduledSends
from kerolox.node.broker.send_items import (
    PropertyScan,
    batched,
    cannot_wait,
    cleaned,
    cleaned_batch,
    resent,
    stamped,
)
from kerolox.node.broker.topics import Catalog, Topic, no_such_queue, not_permitted
from kerolox.protocol.batch import ItemWriter, decode_batch
from kerolox.protocol.flags import INNER_BATCH_MASK, MULTI_TAG, PERM_WRITE, TRANSACTION_MASK
from kerolox.protocol.light_queues import MULTI_DISPATCH
from kerolox.protocol.limits import MAX_BODY_BYTES, MAX_PROPERTIES_BYTES, REGION, RETRY_PREFIX
from kerolox.protocol.message_id import MessageId
from kerolox.protocol.properties import (
    UNIQUE_KEY,
    decode_properties,
    encode_properties,
)
from kerolox.protocol.record import record_size
from kerolox.protocol.record_layout import BLANK_BYTES
from kerolox.replication.ha.master import Master
from kerolox.store import DiskFull, RecordTooLarge
from kerolox.store.host import Host
from kerolox.store.log.light_queues import LIGHT_MARK
from kerolox.store.log.parked_records import Message
from kerolox.store.log.writer import Writer


class Send(Struct, gc=False):
    """One message, or a batch of them for one queue."""

    topic: str
    queue_id: int  # Below 0, the broker chooses.
    body: bytes
    properties: bytes
    born_ms: int
    flag: int = 0
    sys_flag: int = 0
    reconsume_times: int = 0
    is_batch: bool = False  # The body holds the messages, each with its own flag and properties.
    template: str = ""  # The topic from which a missing one is made, with at most this many queues.
    template_queues: int = 4
    producer_group: str = ""
    max_retries: int = -1

    def authorize(self, user: User) -> None:
        user.require_write(self.topic)
        carrier = self.body if self.is_batch else self.properties
        if carrier.find(LIGHT_MARK) >= 0 and not self.topic.startswith(RETRY_PREFIX):
            if self.is_batch:
                PropertyScan().read_batch(self.body)
            each = [item[2] for item in decode_batch(self.body)] if self.is_batch else [self.properties]
            for properties in each:
                for name in named_light_queues(properties):
                    user.require_write(name)


class Receipt(Struct, gc=False):
    store_host: bytes
    log_offsets: Sequence[int]  # One for each message.
    queue_id: int
    queue_offset: int  # The first message's.
    unique_key: str
    recall_handle: str = ""

    @property
    def ids(self) -> list[MessageId]:
        return [MessageId(self.store_host, log_offset) for log_offset in self.log_offsets]


class SendMessages(Write[list[Receipt | Refusal]]):
    """They are stored in order. One that is refused does not keep the others out."""

    sends: list[Send]

    def authorize(self, user: User) -> None:
        for send in self.sends:
            send.authorize(user)


class Sends:
    def __init__(
        self,
        master: Master,
        appender: Appender,
        catalog: Catalog,
        scheduled: ScheduledSends,
        cluster: str,
        store_host: bytes,
        host: Host,
    ) -> None:
        self.handlers: Handlers = {SendMessages: self.send}
        self._master = master
        self._appender = appender
        self._catalog = catalog
        self._scheduled = scheduled
        self._store_host = store_host
        self._host = host
        self._stamp = encode_properties({"MSG_REGION": REGION, "TRACE_ON": "true", "CLUSTER": cluster})
        self._scan = PropertyScan()
        self._item = ItemWriter()
        self._unique_prefix = host.random_id().upper()
        self._unique_count = 0
        self._next_queue = 0
        self._room_bytes = master.store.settings.segment_size_bytes - ROOM_IN_SEGMENT_BYTES
        self._sure_body_bytes = min(MAX_BODY_BYTES, self._room_bytes - MAX_PROPERTIES_BYTES)

    def send(self, request: SendMessages, call: Call) -> Handled:
        writer, self._appender.in_run = self._writer(), True
        try:
            self._stage_run(writer, request, call)
        finally:
            self._appender.in_run = False
        return Handled.LATER

    def _stage_run(self, writer: Writer, request: SendMessages, call: Call) -> None:
        born_host, messages = call.caller.born_host, 0
        results: list[Receipt | Refusal] = []
        name, stored = "", None
        for send in request.sends:
            try:
                if stored is None or send.topic != name:
                    name, stored = send.topic, self._catalog.stored(writer.state, send.topic)
                receipt = self._stage(writer, send, stored, born_host, call)
            except Exception as error:
                refusal = self._appender.unless_in_doubt(as_refusal(error))
                if isinstance(refusal, NotYet) and not messages:
                    raise refusal from None  # Nothing is staged, so the whole run can be held.
                results.append(refusal.with_traceback(None))
            else:
                results.append(receipt)
                messages += len(receipt.log_offsets)
        self._appender.answer_sends(writer, call, results, messages)

    def store(self, send: Send, born_host: bytes) -> Receipt:
        """For another write that stores a message."""
        writer = self._writer()
        return self._stage(writer, send, self._catalog.stored(writer.state, send.topic), born_host, None)

    def _writer(self) -> Writer:
        writer = self._appender.writer()
        if self._master.full_slaves:
            raise self._appender.disk_full(self._master.full_slaves[0])
        return writer

    def _stage(
        self, writer: Writer, send: Send, stored: Topic | None, born_host: bytes, call: Call | None
    ) -> Receipt:
        name, queue_id, sys_flag, body = send.topic, send.queue_id, send.sys_flag, send.body
        if not 0 < len(body) <= self._sure_body_bytes:
            self._check_size(send)
        if sys_flag & INNER_BATCH_MASK:
            raise IllegalMessage("not_served", "Kerolox does not serve inner batches", "Send a plain message")
        topic = stored or self._catalog.for_first_send(
            writer.state, name, send.template, send.template_queues
        )
        if not topic["perm"] & PERM_WRITE:
            raise not_permitted(name, "sending")
        if not 0 <= queue_id < topic["writeQueueNums"]:
            queue_id = self._other_queue(name, topic, queue_id)
        if topic["topicFilterType"] == "MULTI_TAG":
            sys_flag |= MULTI_TAG
        properties, stamp = send.properties, self._stamp
        unique_key = self._scan.read(properties)
        if not (unique_key or send.is_batch):
            unique_key = self._new_unique_key()
            stamp += encode_properties({UNIQUE_KEY: unique_key})
        try:
            if send.is_batch:
                items = self._checked_batch(writer, send)
            elif self._scan.is_special or sys_flag & TRANSACTION_MASK or name.startswith(RETRY_PREFIX):
                if name.startswith(RETRY_PREFIX):
                    decoded = resent(properties, stamp)
                else:
                    check_light_queues(writer, [properties])
                    decoded = decode_properties(stamped(cleaned(properties), stamp))
                message = Message(
                    name, queue_id, send.flag, sys_flag, send.born_ms, born_host, send.reconsume_times,
                    body, decoded,
                )  # fmt: skip
                return self._schedule(writer, send, message, None if stored else topic, call)
            else:
                self._item.add(send.flag, body, stamped(properties, stamp))
                items = self._item.output.take()
            if not stored:
                self._create(writer, name, topic, born_host, [item[1:] for item in decode_batch(items)])
            log_offsets, queue_offset = writer.stage_items(
                name, queue_id, sys_flag, send.born_ms, born_host, send.reconsume_times, items, False
            )
        except DiskFull:
            raise self._appender.disk_full("the master") from None
        except RecordTooLarge:
            raise self._too_large_for_segment() from None
        return Receipt(self._store_host, log_offsets, queue_id, queue_offset, unique_key)

    def _check_size(self, send: Send) -> None:
        """The message's retry must fit a segment too."""
        if not 0 < len(send.body) <= MAX_BODY_BYTES:
            raise _bad_body(len(send.body))
        if len(send.body) + len(send.properties) > self._room_bytes and not send.topic.startswith(
            RETRY_PREFIX
        ):
            raise self._too_large_for_segment()

    def _checked_batch(self, writer: Writer, send: Send) -> bytes:
        if send.sys_flag & TRANSACTION_MASK:
            raise cannot_wait()
        # The send's own properties are never stored, but the receipt repeats their key.
        stamped(batched(send.properties) if self._scan.is_special else send.properties, b"")
        if send.topic.startswith(RETRY_PREFIX):
            raise IllegalMessage("bad_batch", "a retry topic takes no batches", "Send singly")
        self._scan.read_batch(send.body)
        if not self._scan.is_special:
            return send.body
        items = cleaned_batch(send.body)
        check_light_queues(writer, [item[2] for item in decode_batch(items)])
        return items

    def _schedule(
        self, writer: Writer, send: Send, message: Message, new: Topic | None, call: Call | None
    ) -> Receipt:
        """It may be a timer, a retry or a half message, and so wait before it is delivered."""
        plan = self._scheduled.plan(message, send.producer_group, send.max_retries)
        if new:
            stored = (message.body, encode_properties(message.properties))
            self._create(writer, message.topic, new, message.born_host, [stored])
        if plan.due and MULTI_DISPATCH in message.properties and not message.topic.startswith(RETRY_PREFIX):
            reserve_light_queues(writer, message.properties)
        log_offset, queue_id, queue_offset, handle = self._scheduled.store(plan, call)
        return Receipt(self._store_host, (log_offset,), queue_id, queue_offset, message.unique_key, handle)

    def _other_queue(self, name: str, topic: Topic, queue_id: int) -> int:
        if queue_id < 0 < topic["writeQueueNums"]:  # An imported topic may have none.
            self._next_queue += 1
            return self._next_queue % topic["writeQueueNums"]
        # A queue that is still read takes sends, so that a producer with a cached route survives a shrink.
        if 0 <= queue_id < topic["readQueueNums"]:
            return queue_id
        raise no_such_queue(name, queue_id, max(topic["readQueueNums"], topic["writeQueueNums"]))

    def _create(
        self, writer: Writer, name: str, topic: Topic, born_host: bytes, messages: list[tuple[bytes, bytes]]
    ) -> None:
        """A send that is refused stores nothing, not even its topic. So make the store's checks first."""
        hosts = (born_host, self._store_host)
        size = sum(record_size(*hosts, name.encode(), *message) for message in messages)
        if size + BLANK_BYTES > self._master.store.settings.segment_size_bytes:
            raise self._too_large_for_segment()
        if self._master.store.nearly_full:
            raise self._appender.disk_full("the master")
        writer.stage_changes(self._catalog.put(writer.state, name, topic, self._host.wall_ms()))

    def _new_unique_key(self) -> str:
        self._unique_count += 1
        return f"{self._unique_prefix}{self._unique_count:016X}"

    def _too_large_for_segment(self) -> Refusal:
        size = self._master.store.settings.segment_size_bytes
        cause = f"the message does not fit a log segment of {size:,} bytes"
        return TooLarge("too_large", cause, "Send smaller messages or batches")


def _bad_body(size: int) -> Refusal:
    if size == 0:
        return Malformed("empty_body", "the message has no body", "Send at least one byte")
    cause, remedy = f"the body has {size:,} bytes", f"Keep a message or a batch within {MAX_BODY_BYTES:,}"
    return TooLarge("too_large", cause, remedy)
