"""RocketMQ's attributes of a topic. One is kept if it is true of Kerolox, and refused otherwise."""

from collections.abc import Mapping

from kerolox.node.broker.errors import Invalid, quoted

MESSAGE_TYPE = "message.type"

_HONOURED = {
    # RocketMQ's broker too takes every type into any topic. Only its proxy refuses by this.
    MESSAGE_TYPE: ("NORMAL", "FIFO", "DELAY", "TRANSACTION", "MIXED", "UNSPECIFIED"),
    "cleanup.policy": ("DELETE",),
    "queue.type": ("SimpleCQ",),
    "reserve.time": ("-1",),  # As long as the store keeps it.
}


def is_honoured(name: str, value: object) -> bool:
    return value in _HONOURED.get(name, ())


def edited(attributes: Mapping[str, str], edits: str) -> dict[str, str]:
    """`edits` is as `mqadmin updateTopic -a` takes it: `+name=value,-name`."""
    result = dict(attributes)
    for edit in filter(None, edits.split(",")):
        sign, (name, has_value, value) = edit[0], edit[1:].partition("=")
        if sign == "-" and not has_value:
            result.pop(name, None)
        elif sign != "+" or not has_value:
            cause = f"{quoted(edit)} neither sets nor removes an attribute"
            raise Invalid("bad_field", cause, "Write +NAME=VALUE or -NAME")
        elif is_honoured(name, value):
            result[name] = value
        else:
            remedy = f"Give {' or '.join(_HONOURED[name])}" if name in _HONOURED else "Leave it out"
            raise Invalid("not_honoured", f"Kerolox does not honour the attribute {quoted(edit[1:])}", remedy)
    return result
