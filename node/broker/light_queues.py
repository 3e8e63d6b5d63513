"""Check the light queues that a send names, and serve them. The store's writer gives the offsets in them."""

from collections.abc import Mapping

from kerolox.node.broker.errors import Conflict, IllegalMessage, TooLarge
from kerolox.protocol.light_queues import (
    MAX_LIGHT_NAMES,
    MULTI_DISPATCH,
    light_name_fault,
    light_names,
    light_offset,
)
from kerolox.protocol.limits import MAX_PROPERTIES_BYTES
from kerolox.protocol.properties import decode_properties
from kerolox.protocol.record_layout import RecordCursor, revised
from kerolox.store import Writer

MAX_LIGHT_QUEUES = 100_000
OFFSET_BYTES = 13  # Twelve digits and a comma.
RESERVED_BYTES = 1024  # For all else that the broker may add before the message is delivered.


def named_light_queues(properties: bytes) -> list[str]:
    if MULTI_DISPATCH.encode() not in properties:
        return []
    return light_names(decode_properties(properties).get(MULTI_DISPATCH, ""))


def check_light_queues(writer: Writer, messages: list[bytes]) -> None:
    """Takes the properties of each message of a send."""
    new: dict[str, None] = {}
    for properties in messages:
        if not (names := named_light_queues(properties)):
            continue
        size = len(properties) + len(names) * OFFSET_BYTES + RESERVED_BYTES
        if len(names) > MAX_LIGHT_NAMES or size > MAX_PROPERTIES_BYTES:
            cause = f"with offsets in {len(names):,} light queues, the properties could take {size:,} bytes"
            remedy = f"Name at most {MAX_LIGHT_NAMES:,}, and stay within {MAX_PROPERTIES_BYTES:,} bytes"
            raise TooLarge("too_large", cause, remedy)
        for name in names:
            if not writer.has_light_queue(name):
                if fault := light_name_fault(name):
                    raise IllegalMessage("illegal_name", fault.cause, fault.remedy)
                new[name] = None
    if new and writer.light_queue_count + len(new) > MAX_LIGHT_QUEUES:
        cause = f"that would make over {MAX_LIGHT_QUEUES:,} light queues"
        raise Conflict("too_many_light_queues", cause, "Delete some, as topics")


def reserve_light_queues(writer: Writer, properties: Mapping[str, str]) -> None:
    """For a message that waits. Its delivery cannot be refused, so its queues count from now on."""
    writer.stage_light_queues(light_names(properties.get(MULTI_DISPATCH, "")))


def in_light_queue(records: bytes, name: str) -> bytes:
    """Each with its offset in that light queue as its queue offset, which is what push consumers commit."""
    cursor, start, served = RecordCursor(records), 0, []
    while cursor.move_to(start):
        record, properties = records[start : cursor.end], cursor.properties()
        offset = light_offset(decode_properties(properties), name)
        served.append(
            record if offset is None else revised(record, offset, cursor.sys_flag, cursor.body(), properties)
        )
        start = cursor.end
    return b"".join(served) + records[start:]
