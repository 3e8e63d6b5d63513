"""Change a record in place, and make the records that fill a damaged range. No I/O. See `chunks.VOID`."""

from collections.abc import Collection
from struct import Struct

from zlib_ng.zlib_ng import crc32

from kerolox.protocol.light_queues import MULTI_DISPATCH
from kerolox.protocol.record import (
    CHECKSUM_BYTES,
    CRC_MASK,
    MIN_RECORD_BYTES,
    checksum_holds,
    checksum_pair,
    encode_record,
)
from kerolox.store.log.chunks import ROLLED_BACK, VOID, body_of, head_at, property_value
from kerolox.store.views.queue_files import QueueKey

NO_HOST = bytes(8)  # The store host of what we make up. No id that was ever issued has it.
VOID_KEY = ("-", 0)
LOST_PROPERTY = b"LOST_TO_DAMAGE\x01true\x02"

_QUEUE_OFFSET = Struct(">q")
_BODY_CRC_AT, _QUEUE_OFFSET_AT, _LAST_SYS_FLAG_BYTE = 8, 20, 39


def renumbered(record: bytes, queue_offset: int) -> bytes:
    changed = bytearray(record)
    _QUEUE_OFFSET.pack_into(changed, _QUEUE_OFFSET_AT, queue_offset)
    if queue_offset == VOID:
        changed[_LAST_SYS_FLAG_BYTE] |= ROLLED_BACK
    return _sealed(changed, record)


def with_body(record: bytes, body: bytes) -> bytes:
    """Spaces make up the old length."""
    old, head = body_of(record, 0), head_at(record)
    end = len(record) - len(head[6]) - 2 - len(head[2]) - 1
    changed = bytearray(record)
    changed[end - len(old) : end] = body = body.ljust(len(old))
    changed[_BODY_CRC_AT : _BODY_CRC_AT + 4] = (crc32(body) & CRC_MASK).to_bytes(4)
    return _sealed(changed, record)


def out_of_light_queues(record: bytes, names: Collection[str]) -> bytes:
    """In lower case, a name is no light queue's."""
    properties = head_at(record)[6]
    listed = property_value(properties, b"\x02%b\x01" % MULTI_DISPATCH.encode())
    kept = b",".join(
        name.lower() if name.decode(errors="replace") in names else name for name in listed.split(b",")
    )
    pair = MULTI_DISPATCH.encode() + b"\x01"
    return _sealed(
        bytearray(record[: -len(properties)] + properties.replace(pair + listed, pair + kept)), record
    )


def least_bytes(key: QueueKey, body: bytes, properties: bytes, *, checksum: bool) -> int:
    return MIN_RECORD_BYTES + len(key[0].encode()) + len(body) + len(properties) + checksum * CHECKSUM_BYTES


def made_up(
    key: QueueKey,
    queue_offset: int,
    offset: int,
    size: int,
    store_ms: int,
    body: bytes,
    properties: bytes,
    *,
    checksum: bool,
) -> bytes:
    """A void or a stand-in of exactly this size. Without the checksum it fits where RocketMQ's record was."""
    spare = size - least_bytes(key, body, properties, checksum=checksum)
    record = encode_record(
        key[0].encode(), key[1], queue_offset, offset, 0, ROLLED_BACK, store_ms, NO_HOST,
        store_ms, NO_HOST, 0, body + b" " * spare, properties,
    )  # fmt: skip
    if checksum:
        return record
    return (
        size.to_bytes(4) + record[4 : size - len(properties) - 2] + len(properties).to_bytes(2) + properties
    )


def _sealed(changed: bytearray, old: bytes) -> bytes:
    if checksum_holds(old):
        changed[-CHECKSUM_BYTES:] = checksum_pair(crc32(changed[:-CHECKSUM_BYTES]))
    return bytes(changed)
