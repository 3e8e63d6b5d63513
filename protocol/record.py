"""One record as a Python value, for whoever looks at single messages. `record_layout` knows its bytes."""

from dataclasses import dataclass
from typing import NewType

from kerolox.protocol.batch import ItemCursor, encode_batch
from kerolox.protocol.errors import ProtocolError
from kerolox.protocol.message_id import MessageId
from kerolox.protocol.properties import CHECKSUM, KEYS, TAGS, UNIQUE_KEY, decode_properties
from kerolox.protocol.record_layout import (
    BLANK_BYTES,
    CHECKSUM_BYTES,
    MAGIC_BLANK,
    MAGIC_V1,
    MAGIC_V2,
    MIN_RECORD_BYTES,
    RecordBuilder,
    RecordCursor,
)

LogOffset = NewType("LogOffset", int)  # Counts bytes of the CommitLog.
QueueOffset = NewType("QueueOffset", int)  # Counts messages of one queue.


@dataclass(slots=True)
class Record:
    size: int
    queue_id: int
    flag: int
    queue_offset: QueueOffset
    log_offset: LogOffset
    sys_flag: int
    born_ms: int
    born_host: bytes
    store_ms: int
    store_host: bytes
    reconsume_times: int
    prepared_offset: int
    body: bytes
    topic: str
    properties: dict[str, str]  # Without the checksum.

    @property
    def id(self) -> MessageId:
        return MessageId(self.store_host, self.log_offset)

    @property
    def tag(self) -> str | None:
        return self.properties.get(TAGS)

    @property
    def keys(self) -> list[str]:
        return [key for key in self.properties.get(KEYS, "").split(" ") if key]

    @property
    def unique_key(self) -> str | None:
        return self.properties.get(UNIQUE_KEY)


@dataclass(slots=True)
class SegmentEnd:
    """A blank. The rest of the segment is unused."""

    size: int  # The bytes left in the segment, the blank's own included.


@dataclass(slots=True)
class Damaged:
    reason: str


def record_size(born_host: bytes, store_host: bytes, topic: bytes, body: bytes, properties: bytes) -> int:
    """The size of what `encode_record` returns."""
    variable = len(born_host) + len(store_host) + len(topic) + len(body) + len(properties)
    return MIN_RECORD_BYTES - 16 + CHECKSUM_BYTES + variable


def encode_record(
    topic: bytes,
    queue_id: int,
    queue_offset: int,
    log_offset: int,
    flag: int,
    sys_flag: int,
    born_ms: int,
    born_host: bytes,
    store_ms: int,
    store_host: bytes,
    reconsume_times: int,
    body: bytes,
    properties: bytes,
    prepared_offset: int = 0,
) -> bytes:
    """`properties` is empty or ends with its separator, and has no checksum of its own."""
    builder, item = RecordBuilder(store_host), ItemCursor()
    builder.begin(topic, queue_id, sys_flag, born_ms, born_host, reconsume_times, prepared_offset)
    item.open(encode_batch([(flag, body, properties)]))
    item.advance()
    builder.add(item, queue_offset, log_offset, store_ms)
    return builder.output.take()


def decode_record(
    data: bytes, position: int = 0, *, require_checksum: bool = True
) -> Record | SegmentEnd | Damaged:
    """Decode what starts at `position`. RocketMQ's own records may have only the body's CRC."""
    cursor = RecordCursor(data)
    if not cursor.move_to(position):
        return _other_than_a_record(data[position : position + BLANK_BYTES], len(data) - position)
    if not cursor.checksum_holds():
        if require_checksum:
            return Damaged("its checksum does not match")
        if not cursor.body_crc_holds():
            return Damaged("its body's CRC does not match")
    try:
        topic = cursor.topic().decode()
    except UnicodeDecodeError:
        return Damaged("its topic is not text")
    properties = decode_properties(cursor.properties())
    properties.pop(CHECKSUM, None)
    return Record(*cursor.head(), cursor.body(), topic, properties)  # type: ignore[arg-type]


def decode_records(data: bytes) -> list[Record]:
    """Decode the body of a pull's or a look-up's response."""
    records = []
    position = 0
    while position < len(data):
        record = decode_record(data, position, require_checksum=False)
        if not isinstance(record, Record):
            reason = record.reason if isinstance(record, Damaged) else "it is a blank"
            raise ProtocolError(f"the response holds a damaged message at byte {position:,}: {reason}")
        records.append(record)
        position += record.size
    return records


def _other_than_a_record(opening: bytes, bytes_left: int) -> SegmentEnd | Damaged:
    size, magic = int.from_bytes(opening[:4]), int.from_bytes(opening[4:])
    if len(opening) < BLANK_BYTES:
        return Damaged("it is cut short")
    if magic == MAGIC_BLANK and size >= BLANK_BYTES:
        return SegmentEnd(size)
    if magic not in (MAGIC_V1, MAGIC_V2):
        return Damaged(f"its magic number is {magic:#010x}")
    if not MIN_RECORD_BYTES <= size <= bytes_left:
        return Damaged(f"its size is {size:,} bytes, with {bytes_left:,} left")
    return Damaged("the lengths of its parts do not add up to its size")
