"""Read what a client says of its consumers, in each stock client's dialect."""

from typing import Any, NamedTuple

import orjson

from kerolox.node.broker.errors import Refusal, check_name, quoted
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.limits import group_name_fault

MAX_HEARTBEAT_BYTES = 2 * 1024 * 1024
MAX_CLIENT_ID_LENGTH = 1024
MAX_PRODUCER_GROUP_LENGTH = 255

_MANNERS = {
    "consumeType": {"1": "CONSUME_PASSIVELY", "0": "CONSUME_ACTIVELY"},
    "consumeFromWhere": {
        "0": "CONSUME_FROM_LAST_OFFSET",
        "4": "CONSUME_FROM_FIRST_OFFSET",
        "5": "CONSUME_FROM_TIMESTAMP",
    },
}


class Subscription(NamedTuple):
    expression: str
    kind: str = "TAG"
    version: int = 0

    def tags(self) -> frozenset[str] | None:
        """None takes every message. A client's own tag hashes are ignored: Go's and C++'s can be wrong."""
        if self.kind != "TAG":
            cause = f"Kerolox does not serve {quoted(self.kind)} filters"
            raise Refusal(
                ResponseCode.SUBSCRIPTION_PARSE_FAILED, "not_served", cause, "Filter by tag, or with SQL92"
            )
        if self.expression.strip() in ("", "*"):
            return None
        tags = frozenset(filter(None, (tag.strip() for tag in self.expression.split("||"))))
        if not tags:
            cause = f"the filter {quoted(self.expression)} names no tag"
            raise Refusal(
                ResponseCode.SUBSCRIPTION_PARSE_FAILED,
                "bad_filter",
                cause,
                "Write '*', or tags joined by '||'",
            )
        return tags

    def normal_form(self) -> str:
        """Equal for filters that differ only in spelling."""
        if self.kind != "TAG":
            return self.expression
        return "||".join(sorted({tag.strip() for tag in self.expression.split("||")} - {""})) or "*"

    def described(self, topic: str) -> dict[str, Any]:
        """As RocketMQ's tools read it."""
        tags = [] if self.kind != "TAG" or self.normal_form() == "*" else self.normal_form().split("||")
        return {
            "topic": topic,
            "subString": self.expression,
            "expressionType": self.kind,
            "subVersion": min(max(0, self.version), 2**63 - 1),
            "tagsSet": tags,
        }


class Heartbeat(NamedTuple):
    client_id: str
    groups: dict[str, dict[str, Subscription]]  # Consumer group to topic to subscription.
    broadcasting: frozenset[str]  # The groups in which every member takes every message.
    producing: tuple[str, ...]  # Producer groups.
    manners: dict[str, dict[str, str]]  # What each consumer group says of itself, for tools to show.


def parse_heartbeat(body: bytes) -> Heartbeat:
    if len(body) > MAX_HEARTBEAT_BYTES:
        raise _malformed(f"has {len(body):,} bytes, over the limit of {MAX_HEARTBEAT_BYTES:,}")
    try:
        members = orjson.loads(body)
        client_id = _text(members["clientID"])
        groups = {
            _text(consumer["groupName"]): {
                _text(entry["topic"]): _subscription(entry)
                for entry in consumer.get("subscriptionDataSet") or ()
            }
            for consumer in members.get("consumerDataSet") or ()
        }
        broadcasting = frozenset(
            consumer["groupName"]
            for consumer in members.get("consumerDataSet") or ()
            if str(consumer.get("messageModel")).upper() in ("BROADCASTING", "0")  # C++ writes a number.
        )
        manners = {each["groupName"]: _manner(each) for each in members.get("consumerDataSet") or ()}
        producers = [_text(each["groupName"]) for each in members.get("producerDataSet") or ()]
    except (AttributeError, KeyError, TypeError, ValueError) as fault:
        raise _malformed(f"cannot be read ({quoted(repr(fault))})") from None
    if not 0 < len(client_id) <= MAX_CLIENT_ID_LENGTH:
        raise _malformed(
            f"has a client id of {len(client_id):,} characters, not 1 to {MAX_CLIENT_ID_LENGTH:,}"
        )
    for group in groups:
        check_name(group_name_fault(group))
    producing = tuple(dict.fromkeys(group for group in producers if len(group) <= MAX_PRODUCER_GROUP_LENGTH))
    return Heartbeat(client_id, groups, broadcasting, producing, manners)


def _manner(consumer: Any) -> dict[str, str]:
    """C++ writes numbers."""
    known = {name: (choices, str(consumer.get(name))) for name, choices in _MANNERS.items()}
    return {
        name: choices.get(given) or (given if given in choices.values() else next(iter(choices.values())))
        for name, (choices, given) in known.items()
    }


def _subscription(entry: Any) -> Subscription:
    expression, kind = _text(entry.get("subString") or "*"), _text(entry.get("expressionType") or "TAG")
    return Subscription(expression, kind, int(entry.get("subVersion") or 0))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value


def _malformed(fault: str) -> Refusal:
    return Refusal(ResponseCode.SYSTEM_ERROR, "bad_heartbeat", f"the heartbeat {fault}", "Check the client")
