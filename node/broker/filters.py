"""Apply SQL92 filters to pulls. Clients do not filter again, so nothing that fails one may go out."""

from functools import lru_cache
from weakref import WeakValueDictionary

from kerolox.node.broker.access import User
from kerolox.node.broker.call import Call, Read
from kerolox.node.broker.errors import BadFilter
from kerolox.node.broker.subscriptions import Subscription
from kerolox.protocol.properties import decode_properties
from kerolox.protocol.sql import SQL92, SqlError, SqlFilter
from kerolox.store import Pulled
from kerolox.store.log.chunks import head_at, is_stand_in

MAX_CACHED_FILTERS = 256
MAX_SIFTED_MESSAGES = 800  # By one pull, as in RocketMQ.
MAX_SIFTING_STEPS = 20_000  # So a long filter looks at fewer, and holds the event loop no longer.


class CheckFilter(Read[None]):
    during_takeover = True

    topic: str
    subscription: Subscription

    def authorize(self, user: User) -> None:
        user.require_read(self.topic)


_in_use: WeakValueDictionary[str, SqlFilter] = WeakValueDictionary()  # So all waiting pulls share theirs.


@lru_cache(MAX_CACHED_FILTERS)
def sql_filter(expression: str) -> SqlFilter:
    try:
        return _in_use.get(expression) or _in_use.setdefault(expression, SqlFilter(expression))
    except SqlError as error:
        raise BadFilter("bad_filter", error.cause, error.remedy) from None


def compiled(subscription: Subscription) -> tuple[frozenset[str] | None, SqlFilter | None]:
    """Its tags, or its SQL filter, or neither if it takes every message."""
    if subscription.kind == SQL92:
        return None, sql_filter(subscription.expression)
    return subscription.tags(), None


def check_filter(request: CheckFilter, call: Call) -> None:
    compiled(request.subscription)


def sifting_limit(sql: SqlFilter) -> int:
    return max(1, min(MAX_SIFTED_MESSAGES, MAX_SIFTING_STEPS // sql.steps))


def sift(pulled: Pulled, sql: SqlFilter, max_messages: int) -> Pulled:
    """Keep the first matches of a read that skipped nothing, not even stand-ins."""
    data, position = pulled.data, 0
    next_offset = pulled.next_offset - pulled.count
    records: list[bytes] = []
    while position < len(data) and len(records) < max_messages:
        _, size, _, _, _, _, properties = head_at(data, position)
        if sql.matches(decode_properties(properties)):
            record = data[position : position + size]
            records += [] if is_stand_in(record) else [record]
        position += size
        next_offset += 1
    return Pulled(b"".join(records), len(records), next_offset)
