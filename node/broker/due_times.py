"""Read from a message's properties whether it must wait, and until when. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from kerolox.node.broker.errors import IllegalMessage, Malformed, Refusal, quoted
from kerolox.protocol.limits import DELAY_LEVELS_S
from kerolox.store.log.parked_records import Kind

DELAY = "DELAY"
TIMER_DUE = "TIMER_OUT_MS"
IS_HALF = "TRAN_MSG"
PRODUCER_GROUP = "PGROUP"
CHECK_TIMES = "TRANSACTION_CHECK_TIMES"
FIRST_CHECK_AFTER = "CHECK_IMMUNITY_TIME_IN_SECONDS"
# Each with its unit in ms, or 0 for a time of day. The first that is there counts.
TIMERS = {"TIMER_DELAY_SEC": 1000, "TIMER_DELAY_MS": 1, "TIMER_DELIVER_MS": 0}

MAX_WAIT_DAYS = 366
FIRST_CHECK_MS = 6000

_MAX_WAIT_MS = MAX_WAIT_DAYS * 86_400_000


class Due(NamedTuple):
    kind: Kind
    due_ms: int


def is_half(properties: Mapping[str, str]) -> bool:
    return properties.get(IS_HALF, "").lower() == "true"


def delay_of(properties: Mapping[str, str], now_ms: int) -> Due | None:
    """When its delay level or timer ends, or None if the message is due."""
    if DELAY in properties and (level := _number(properties, DELAY, Malformed)) > 0:
        return Due(Kind.DELAY, _after(now_ms, 1000 * DELAY_LEVELS_S[min(level, len(DELAY_LEVELS_S)) - 1]))
    for name, unit_ms in TIMERS.items():
        if name in properties:
            value = _number(properties, name, IllegalMessage)
            wait_ms = value * unit_ms if unit_ms else value - now_ms
            if wait_ms > _MAX_WAIT_MS:
                cause = f"{name} is {quoted(properties[name])}, which is more than {MAX_WAIT_DAYS} days ahead"
                raise IllegalMessage("bad_timer", cause, "Check its unit, or choose an earlier time")
            return Due(Kind.TIMER, _after(now_ms, wait_ms) if unit_ms else value) if wait_ms > 0 else None
    return None


def first_check(properties: Mapping[str, str], now_ms: int) -> Due:
    asked_s = _number(properties, FIRST_CHECK_AFTER, IllegalMessage, -1)
    wait_ms = FIRST_CHECK_MS if asked_s < 0 else min(1000 * asked_s, _MAX_WAIT_MS)
    return Due(Kind.HALF, _after(now_ms, wait_ms))


def _after(now_ms: int, wait_ms: int) -> int:
    """The clock drops the part of a millisecond that has passed, which would make the wait too short."""
    return now_ms + 1 + wait_ms


def _number(properties: Mapping[str, str], name: str, refusal: type[Refusal], default: int = 0) -> int:
    try:
        return int(properties.get(name, default))
    except ValueError:
        cause = f"the property {name} is {quoted(properties[name])}"
        raise refusal("bad_timer", cause, "Give a whole number") from None
