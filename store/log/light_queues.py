"""Give a record its offsets in light queues, and read them back. No I/O.

Invariant: in the log, only the writer sets INNER_MULTI_QUEUE_OFFSET. Whatever a client sent, or a copy of a
stored message brought along, is dropped. So a light queue's offsets have no gap and no repeat.
"""

from collections.abc import Callable

from kerolox.protocol.light_queues import (
    MULTI_DISPATCH,
    MULTI_OFFSETS,
    light_name_fault,
    light_names,
    paired_offsets,
)
from kerolox.protocol.limits import MAX_PROPERTIES_BYTES
from kerolox.protocol.properties import encode_properties, without_property
from kerolox.protocol.record_layout import CHECKSUM_BYTES
from kerolox.store.log.chunks import property_value

LIGHT_MARK = b"INNER_MULTI_"  # A cheap first look, for properties that need a second one.

_NAMES_MARKER, _OFFSETS_MARKER = (b"\x02%b\x01" % name.encode() for name in (MULTI_DISPATCH, MULTI_OFFSETS))
# RocketMQ leaves offsets in the copies that it makes in these topics, and does not dispatch them.
_NEVER_DISPATCHED = (b"%RETRY%", b"rmq_sys_", b"SCHEDULE_TOPIC_XXXX")
# Nor do we give offsets to a message that is not delivered yet, or that has been before.
_NEVER_NUMBERED = (*_NEVER_DISPATCHED, b"%DLQ%", b"KEROLOX_", b"RMQ_SYS_", b"TRANS_CHECK_MAX_TIME_TOPIC")


def light_places(topic: bytes, properties: bytes) -> dict[str, int]:
    """The light queues that a stored record is in, and its offset in each."""
    if LIGHT_MARK not in properties or topic.startswith(_NEVER_DISPATCHED):
        return {}
    names, offsets = (property_value(properties, marker) for marker in (_NAMES_MARKER, _OFFSETS_MARKER))
    return paired_offsets(names.decode(errors="replace"), offsets.decode(errors="replace"))


class Numbering:
    """For the records of one send. `taken` counts only once they are staged."""

    def __init__(self, topic: bytes, next_offset: Callable[[str, int], int]) -> None:
        self._is_numbered = not topic.startswith(_NEVER_NUMBERED)
        self._next_offset = next_offset
        self.taken: dict[str, int] = {}  # Each light queue's next offset after these records.

    def stamp(self, properties: bytes) -> bytes:
        if LIGHT_MARK not in properties:
            return properties
        properties = without_property(properties, MULTI_OFFSETS)
        listed = property_value(properties, _NAMES_MARKER).decode(errors="replace")
        names = [name for name in light_names(listed) if not light_name_fault(name)]
        if not (names and self._is_numbered):
            return properties
        offsets = {name: self.taken.get(name) or self._next_offset(name, 0) for name in names}
        stamp = {MULTI_DISPATCH: ",".join(offsets), MULTI_OFFSETS: ",".join(map(str, offsets.values()))}
        stamped = without_property(properties, MULTI_DISPATCH) + encode_properties(stamp)
        if len(stamped) + CHECKSUM_BYTES > MAX_PROPERTIES_BYTES:
            return properties  # A send keeps room for them, so this is an imported message, due only now.
        self.taken |= {name: offset + 1 for name, offset in offsets.items()}
        return stamped
