"""One syntax for a place in a queue, shared by the API, the command line and the console. No I/O."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from kerolox.node.broker.errors import Invalid, quoted
from kerolox.node.config.units import parse_duration
from kerolox.node.operations.requests import LAST, POSITIONS, Offset

_EPOCH = datetime.fromtimestamp(0, UTC)
# In a URL, a zone's + that nobody encoded arrives as a space.
_ZONE_AFTER_SPACE = re.compile(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$")


class Position(NamedTuple):
    kind: Literal["offset", "before_end", "time_ms"]
    value: Offset


EARLIEST = Position("offset", 0)
LATEST = Position("before_end", 0)


def parse_position(text: str, now_ms: int) -> Position:
    """A time without a zone is in UTC."""
    text = text.strip()
    if named := {"earliest": EARLIEST, "latest": LATEST}.get(text.lower()):
        return named
    if re.fullmatch("-?[0-9]+", text):
        return Position("before_end" if text[0] == "-" else "offset", min(abs(int(text)), LAST))
    with suppress(ValueError):
        return Position("time_ms", max(0, now_ms - parse_duration(text)))
    with suppress(ValueError):
        moment = datetime.fromisoformat(_ZONE_AFTER_SPACE.sub(r"\1+\2", text).upper())
        since_epoch = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
        return Position("time_ms", max(0, since_epoch // timedelta(milliseconds=1)))
    raise Invalid("bad_position", f"{quoted(text)} is not a position", POSITIONS)
