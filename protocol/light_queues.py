"""Light queues: one stored message also appears in each queue that its INNER_MULTI_DISPATCH names. No I/O.

As in RocketMQ, a light queue is queue 0 of a name that starts with `%LMQ%`, and the record itself holds its
offset in each, in INNER_MULTI_QUEUE_OFFSET. So light queues are derived from the log like any other.
"""

from collections.abc import Mapping

from kerolox.protocol.limits import NameFault, topic_name_fault

LIGHT_PREFIX = "%LMQ%"
MULTI_DISPATCH = "INNER_MULTI_DISPATCH"
MULTI_OFFSETS = "INNER_MULTI_QUEUE_OFFSET"
MAX_LIGHT_NAMES = 1000  # Of one message.


def light_names(listed: str) -> list[str]:
    """Each once, in order."""
    return list(dict.fromkeys(filter(None, listed.split(","))))


def light_name_fault(name: str) -> NameFault | None:
    if name.startswith(LIGHT_PREFIX) and name != LIGHT_PREFIX:
        return topic_name_fault(name)
    return NameFault(f"{name[:140]!r} is not a light queue's name", f"write {LIGHT_PREFIX} and then a name")


def light_offset(properties: Mapping[str, str], name: str) -> int | None:
    """Where a message lies in a light queue. Its own queue offset is that in its topic."""
    return paired_offsets(properties.get(MULTI_DISPATCH, ""), properties.get(MULTI_OFFSETS, "")).get(name)


def paired_offsets(listed_names: str, listed_offsets: str) -> dict[str, int]:
    """Lists that do not match put a message in no light queue, as in RocketMQ."""
    names, offsets = listed_names.split(","), listed_offsets.split(",")
    if len(names) != len(offsets):
        return {}
    return {
        name: int(offset)
        for name, offset in zip(names, offsets, strict=True)
        if name.startswith(LIGHT_PREFIX) and offset.isascii() and offset.isdigit() and len(offset) < 19
    }
