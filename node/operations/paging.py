"""Keep an operator's scan from getting in the way of sends, and let it go on in the next page."""

import asyncio
from base64 import urlsafe_b64decode, urlsafe_b64encode
from bisect import bisect_right
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import TypeVar

import msgspec

from kerolox.node.broker.errors import Refusal, invalid, quoted

T = TypeVar("T")

STEPS_PER_TURN = 500  # A step is about a microsecond's work, or two.
PAGE_S = 0.4  # After this, a page takes no further row.
ROW_S = 1.4  # After this, a row that is under way reads no more from the disk.


class Pace:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._began_at = self._loop.time()
        self._steps = 0

    @property
    def page_is_due(self) -> bool:
        return self._loop.time() - self._began_at > PAGE_S

    @property
    def row_is_due(self) -> bool:
        return self._loop.time() - self._began_at > ROW_S

    async def step(self, steps: int = 1) -> None:
        """Count work, and give the event loop a turn when there has been enough."""
        self._steps += steps
        if self._steps >= STEPS_PER_TURN:
            self._steps = 0
            await asyncio.sleep(0)

    async def slices(self, items: Sequence[T]) -> AsyncIterator[Sequence[T]]:
        for start in range(0, len(items), STEPS_PER_TURN):
            part = items[start : start + STEPS_PER_TURN]
            yield part
            await self.step(len(part))

    def ends_page(self, rows: Sequence[object], limit: int) -> bool:
        return len(rows) >= limit or self.page_is_due


def to_cursor(place: object) -> str:
    return urlsafe_b64encode(msgspec.msgpack.encode(place)).decode().rstrip("=")


def from_cursor(cursor: str, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(urlsafe_b64decode(cursor + "=="), type=kind)
    except (ValueError, msgspec.DecodeError):
        raise bad_cursor(cursor) from None


def bad_cursor(cursor: str) -> Refusal:
    return invalid(
        "bad_cursor", f"{quoted(cursor)} is not a cursor of this list", "Pass back the last page's `next`"
    )


def names_after(cursor: str, names: Iterable[str]) -> list[str]:
    ordered = sorted(names)
    return ordered[bisect_right(ordered, from_cursor(cursor, str)) :] if cursor else ordered


def cursor_after(name: str, names: Sequence[str]) -> str | None:
    return None if name == names[-1] else to_cursor(name)
