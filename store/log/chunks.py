"""Check and walk runs of stored records without decoding them. No I/O.

Invariant: a record is intact if its checksum holds and it names the offset at which it lies.
Below the import boundary, the body's CRC and consistent lengths stand in for the checksum.
A blank is intact if it names exactly the bytes left in its segment.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import itemgetter
from struct import Struct
from struct import error as StructError
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from kerolox.protocol.codes import BORN_HOST_V6, STORE_HOST_V6
from kerolox.protocol.properties import KEYS, TAGS, UNIQUE_KEY
from kerolox.protocol.record import (
    BLANK_BYTES,
    CHECKSUM_BYTES,
    CRC_MASK,
    MAGIC_V1,
    MAGIC_V2,
    MIN_RECORD_BYTES,
    checksum_holds,
    checksums_hold,
    encode_blank,
)

MAX_RECORD_BYTES = 16 * 2**20  # Far above the largest message. It bounds what a damaged size makes us read.

PLACE = Struct(">II20xq")  # Size, magic, and the record's own log offset.

# Size, queue id, queue offset, sysFlag, store time and body size, by the widths of the two hosts.
_HOST_FLAGS = BORN_HOST_V6 | STORE_HOST_V6
_HOST_BYTES = {
    born_flag | store_flag: (born_bytes, store_bytes)
    for born_flag, born_bytes in ((0, 8), (BORN_HOST_V6, 20))
    for store_flag, store_bytes in ((0, 8), (STORE_HOST_V6, 20))
}
_HEADS = {flags: Struct(f">I8xi4xq8xi8x{born}xq{store}x12xI") for flags, (born, store) in _HOST_BYTES.items()}
# Size, magic, queue id, queue offset, log offset, sysFlag's last byte and body size.
_IDENTITIES = {flags: Struct(f">II4xi4xqq3xB{28 + sum(hosts)}xI") for flags, hosts in _HOST_BYTES.items()}
_FRONT, _PAIR = itemgetter(slice(-CHECKSUM_BYTES)), itemgetter(slice(-CHECKSUM_BYTES, None))
_PLAIN_HEAD = Struct(">III16xqi44xI")  # Size, magic, body CRC, log offset, sysFlag and body size.
_LAST_SYS_FLAG_BYTE = 39
_LAST_MAGIC_BYTE = 7
_V2 = MAGIC_V2 & 0xFF
_MAGICS = (MAGIC_V1, MAGIC_V2)

# The store tools keep every offset, so they leave two kinds of record that no master writes. Both are in
# RocketMQ's rollback state. A *void* has this queue offset, and is in no queue and no index. A *stand-in*
# holds a lost message's place in its queue, and consumers pass over it.
VOID = -1
ROLLED_BACK = 0xC
_USUAL_FLAGS = _HOST_FLAGS | 0x4  # With the last bit set, a record may be a stand-in.

TAGS_MARKER, KEYS_MARKER, UNIQUE_KEY_MARKER = (
    b"\x02%b\x01" % name.encode() for name in (TAGS, KEYS, UNIQUE_KEY)
)

# Position, size, topic, queue id, queue offset, store time, properties. A plain tuple, for speed.
Head = tuple[int, int, bytes, int, int, int, bytes]


class Chunk(NamedTuple):
    """A run of whole records within one segment, perhaps closed by its blank."""

    offset: int
    data: bytes
    end: int  # The next segment's start, if a blank closes the run.

    def records_bytes(self, segment_size_bytes: int) -> int:
        """The size without the blank. Records leave room for one, so only a blank can end a segment."""
        closed = self.data and self.end % segment_size_bytes == 0
        return len(self.data) - BLANK_BYTES if closed else len(self.data)


def claimed_size(data: bytes, offset: int, position: int = 0) -> int:
    """The size of the record that seems to start at this log offset, or 0."""
    if len(data) - position < PLACE.size:
        return 0
    size, magic, own_offset = PLACE.unpack_from(data, position)
    is_record = magic in _MAGICS and own_offset == offset and MIN_RECORD_BYTES <= size <= MAX_RECORD_BYTES
    return size if is_record else 0


def last_claimed_end(data: bytes, offset: int) -> int | None:
    """Where the last record ends that seems to start in `data`, which was read at this log offset."""
    magic, position = MAGIC_V1.to_bytes(4)[:3], len(data)  # The part that both versions share.
    while (position := data.rfind(magic, 4, position) - 4) >= 0:
        if size := claimed_size(data, offset + position, position):
            return offset + position + size
        position += 4
    return None


def is_intact(record: bytes, offset: int, imported_end: int = 0) -> bool:
    if not 0 < claimed_size(record, offset) == len(record):
        return False
    return checksum_holds(record) if offset >= imported_end else _body_crc_holds(record, 0, len(record))


def is_stand_in(record: bytes) -> bool:
    return record[_LAST_SYS_FLAG_BYTE] & ROLLED_BACK == ROLLED_BACK


def _body_crc_holds(data: bytes, position: int, size: int) -> bool:
    """All that RocketMQ's own records can prove."""
    body_start = position + _HEADS[data[position + _LAST_SYS_FLAG_BYTE] & _HOST_FLAGS].size
    body_end = body_start + int.from_bytes(data[body_start - 4 : body_start])
    topic_start = body_end + (2 if data[position + _LAST_MAGIC_BYTE] == _V2 else 1)
    topic_end = topic_start + int.from_bytes(data[body_end:topic_start])
    return (
        topic_end + 2 + int.from_bytes(data[topic_end : topic_end + 2]) == position + size
        and crc32(data[body_start:body_end]) & CRC_MASK == int.from_bytes(data[position + 8 : position + 12])
        and data[topic_start:topic_end].isascii()
    )


def intact_prefix(data: bytes, offset: int, segment_size_bytes: int, imported_end: int = 0) -> Chunk:
    """The longest run of intact records with which `data`, read at this log offset, begins."""
    room = segment_size_bytes - offset % segment_size_bytes
    limit = min(len(data), room - BLANK_BYTES)
    imported_bytes = imported_end - offset
    if imported_bytes > 0:
        position = _imported_at_a_glance(data, offset, min(limit, imported_bytes))
    else:
        position = _intact_at_a_glance(data, offset, limit)
    while size := claimed_size(data, offset + position, position):
        if position + size > limit or not (
            checksum_holds(data[position : position + size])
            if position >= imported_bytes
            else _body_crc_holds(data, position, size)
        ):
            break
        position += size
    if data.startswith(encode_blank(room - position), position):
        return Chunk(offset, data[: position + BLANK_BYTES], offset + room)
    return Chunk(offset, data[:position], offset + position)


def _intact_at_a_glance(data: bytes, offset: int, limit: int) -> int:
    """Walk by the sizes, and verify all checksums together. Give 0 if one fails, for a closer look."""
    fronts, pairs = [], []
    position, last_start, unpack = 0, limit - MIN_RECORD_BYTES, PLACE.unpack_from
    while position <= last_start:
        size, magic, own_offset = unpack(data, position)
        end = position + size
        if magic != MAGIC_V1 or own_offset != offset + position or end > limit:
            break
        if not MIN_RECORD_BYTES <= size <= MAX_RECORD_BYTES:
            break
        fronts.append(data[position : end - CHECKSUM_BYTES])
        pairs.append(data[end - CHECKSUM_BYTES : end])
        position = end
    return position if checksums_hold(fronts, pairs) else 0


def _imported_at_a_glance(data: bytes, offset: int, limit: int) -> int:
    """`_body_crc_holds` for the usual record, which is V1 with IPv4 hosts. Stop at any other."""
    position, last_start, unpack = 0, limit - MIN_RECORD_BYTES, _PLAIN_HEAD.unpack_from
    while position <= last_start:
        size, magic, body_crc, own_offset, flags, body_size = unpack(data, position)
        end, body_start = position + size, position + _PLAIN_HEAD.size
        body_end = body_start + body_size
        if magic != MAGIC_V1 or own_offset != offset + position or flags & _HOST_FLAGS:
            break
        if not body_end + 3 <= end <= limit or size > MAX_RECORD_BYTES:
            break
        topic_end = body_end + 1 + data[body_end]
        if topic_end + 2 > end or topic_end + 2 + (data[topic_end] << 8 | data[topic_end + 1]) != end:
            break
        if crc32(data[body_start:body_end]) & CRC_MASK != body_crc or not data[body_end:topic_end].isascii():
            break
        position = end
    return position


def continue_queue(
    records: Sequence[bytes], offsets: tuple[int, ...], topic: bytes, queue_id: int, queue_offset: int
) -> bool:
    """Whether records read at these log offsets are all intact, and are this queue's from that offset on.

    It says no to some that are, such as a mix of IPv4 and IPv6. No Python code runs for each record.
    """
    count = len(records)
    try:
        hosts = records[0][_LAST_SYS_FLAG_BYTE] & _HOST_FLAGS
        layout = _IDENTITIES[hosts]
        sizes, magics, ids, queue_offsets, own_offsets, flags, body_sizes = zip(
            *map(layout.unpack_from, records), strict=True
        )
    except (IndexError, StructError):
        return False
    named, topic_starts = b"%c%b" % (len(topic), topic), map(layout.size.__add__, body_sizes)
    return (
        own_offsets == offsets
        and queue_offsets == tuple(range(queue_offset, queue_offset + count))
        and ids.count(queue_id) == magics.count(MAGIC_V1) == count
        and sizes == tuple(map(len, records))
        and all(each & _USUAL_FLAGS == hosts for each in set(flags))
        and all(map(bytes.startswith, records, repeat(named), topic_starts))
        and checksums_hold(list(map(_FRONT, records)), list(map(_PAIR, records)))
    )


def head_at(data: bytes, position: int = 0) -> Head:
    """Take apart an intact record."""
    layout = _HEADS[data[position + _LAST_SYS_FLAG_BYTE] & _HOST_FLAGS]
    size, queue_id, queue_offset, _, store_ms, body_size = layout.unpack_from(data, position)
    topic_start = position + layout.size + body_size + 1
    topic_end = topic_start + data[topic_start - 1]
    if data[position + _LAST_MAGIC_BYTE] == _V2:
        topic_start += 1
        topic_end = topic_start + int.from_bytes(data[topic_start - 2 : topic_start])
    properties = data[topic_end + 2 : position + size]
    return position, size, data[topic_start:topic_end], queue_id, queue_offset, store_ms, properties


def heads(chunk: Chunk, segment_size_bytes: int) -> Iterator[Head]:
    """Of all records but the voids."""
    position, stop = 0, chunk.records_bytes(segment_size_bytes)
    while position < stop:
        head = head_at(chunk.data, position)
        if head[4] != VOID:
            yield head
        position += head[1]


def body_of(data: bytes, position: int) -> bytes:
    layout = _HEADS[data[position + _LAST_SYS_FLAG_BYTE] & _HOST_FLAGS]
    start = position + layout.size
    return data[start : start + layout.unpack_from(data, position)[-1]]


def property_value(properties: bytes, marker: bytes) -> bytes:
    """Agrees with `decode_properties`: the last pair of that name with a value wins."""
    rest = b"\x02" + properties
    while rest:
        rest, found, after = rest.rpartition(marker)
        if found and (value := after.partition(b"\x02")[0]):
            return value
    return b""


def index_keys(properties: bytes) -> list[bytes]:
    """What a record is indexed under, in RocketMQ's order."""
    keys = [property_value(properties, UNIQUE_KEY_MARKER)]
    keys += property_value(properties, KEYS_MARKER).split(b" ")
    return keys if all(keys) else [key for key in keys if key]
