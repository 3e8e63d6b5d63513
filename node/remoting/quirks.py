"""What stock clients need beyond the protocol."""

import re
from collections.abc import Mapping
from typing import Any

import orjson

from kerolox.node.broker.call import Request
from kerolox.node.broker.errors import NotYet, Refusal
from kerolox.node.broker.pulls import Pull, PullResult, PullStatus
from kerolox.node.broker.topics import MessageQueue
from kerolox.node.remoting.codec import is_true, ok
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import Command
from kerolox.protocol.limits import MAX_TOPIC_LENGTH

STANDARD_JSON_VERSION = 401
# Kerolox has no thread pools to wait for, but mqadmin's `clusterList` needs these.
NO_THREAD_POOLS = {"pageCacheLockTimeMills": 0} | {
    f"{pool}ThreadPoolQueue{what}": 0 for pool in ("send", "pull") for what in ("Size", "HeadWaitTimeMills")
}

_QUOTED_ID = re.compile(rb'"(\d+)":(?=")')
_ENUMS = {  # The first of each stands in for whatever we do not know.
    "messageModel": {"1": "CLUSTERING", "0": "BROADCASTING"},
    "consumeType": {"1": "CONSUME_PASSIVELY", "0": "CONSUME_ACTIVELY"},
    "consumeFromWhere": {
        "0": "CONSUME_FROM_LAST_OFFSET",
        "4": "CONSUME_FROM_FIRST_OFFSET",
        "5": "CONSUME_FROM_TIMESTAMP",
    },
}


def enum_name(member: str, given: object) -> str:
    """In a heartbeat C++ writes numbers, and Go "BroadCasting"."""
    names, text = _ENUMS[member], str(given).upper()
    return text if text in names.values() else names.get(text, next(iter(names.values())))


def takes_quoted_ids(request: Command) -> bool:
    return request.version >= STANDARD_JSON_VERSION or is_true(request, "acceptStandardJsonOnly")


def with_bare_ids(answer: Command) -> Command:
    """RocketMQ writes integer keys without quotes, and older clients depend on it."""
    answer.body = _QUOTED_ID.sub(rb"\1:", answer.body)
    return answer


def offset_table(rows: Mapping[MessageQueue, object], request: Command) -> Command:
    """Java reads this only with objects as keys, which JSON does not have."""
    pairs = [
        b"%b:%b" % (orjson.dumps({"brokerName": broker, "queueId": id_, "topic": topic}), orjson.dumps(value))
        for (topic, id_, broker), value in rows.items()
    ]
    return ok(request, b'{"offsetTable":{%b}}' % b",".join(pairs))


def admit_unsigned(frame: Command) -> bool:
    """Go's pull consumer never signs a request for a route, since RocketMQ's name servers check nothing.

    Only what a route needs goes on, so a stranger can have next to nothing held or forwarded.
    """
    if frame.code != RequestCode.GET_ROUTEINFO_BY_TOPIC:
        return False
    kept = ("topic", "acceptStandardJsonOnly")
    frame.fields = {name: frame.fields[name][: MAX_TOPIC_LENGTH + 1] for name in kept if name in frame.fields}
    frame.body, frame.remark = b"", ""
    return True


def in_place_of_refusal(
    request: Request[Any], frame: Command, refusal: Refusal, closing: bool
) -> PullResult | None:
    """A consumer asks again at once after an empty pull, where an error would pause it for 3 s.

    But Go's would ask again on a connection that is closing, and wait 30 s for that.
    """
    if isinstance(request, Pull) and isinstance(refusal, NotYet) and not (closing and frame.language == "GO"):
        return PullResult(PullStatus.NOTHING_NEW, request.offset, 0, request.offset)
    return None
