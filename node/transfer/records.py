"""Change a record in place, and make the records that fill a damaged range. No I/O. See `chunks.VOID`."""

from collections.abc import Collection

from kerolox.protocol.light_queues import MULTI_DISPATCH
from kerolox.protocol.record import encode_record
from kerolox.protocol.record_layout import CHECKSUM_BYTES, MIN_RECORD_BYTES, revised, without_checksum
from kerolox.store.log.chunks import ROLLED_BACK, VOID, cursor_at, property_value
from kerolox.store.views.scan import QueueKey

NO_HOST = bytes(8)  # The store host of what we make up. No id that was ever issued has it.
VOID_KEY = ("-", 0)
LOST_PROPERTY = b"LOST_TO_DAMAGE\x01true\x02"


def renumbered(record: bytes, queue_offset: int) -> bytes:
    old = cursor_at(record)
    sys_flag = old.sys_flag | ROLLED_BACK if queue_offset == VOID else old.sys_flag
    return revised(record, queue_offset, sys_flag, old.body(), old.properties())


def with_body(record: bytes, body: bytes) -> bytes:
    """Spaces make up the old length."""
    old = cursor_at(record)
    return revised(record, old.queue_offset(), old.sys_flag, body.ljust(len(old.body())), old.properties())


def out_of_light_queues(record: bytes, names: Collection[str]) -> bytes:
    """In lower case, a name is no light queue's."""
    old = cursor_at(record)
    properties = old.properties()
    listed = property_value(properties, b"\x02%b\x01" % MULTI_DISPATCH.encode())
    kept = b",".join(
        name.lower() if name.decode(errors="replace") in names else name for name in listed.split(b",")
    )
    pair = MULTI_DISPATCH.encode() + b"\x01"
    properties = properties.replace(pair + listed, pair + kept)
    return revised(record, old.queue_offset(), old.sys_flag, old.body(), properties)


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
    return record if checksum else without_checksum(record)
