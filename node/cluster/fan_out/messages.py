"""Merge the replica groups' pages of messages by their store times.

Invariant: the cursor holds, for each group, the place of its first message that no page has given.
So none is missed or repeated, whatever the masters' clocks say, and whichever group is out for a while.
"""

import asyncio
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from heapq import merge
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from kerolox.node.broker.errors import Invalid
from kerolox.node.cluster.fan_out.joining import noting
from kerolox.node.cluster.replica_groups import ReplicaGroups
from kerolox.node.operations import requests
from kerolox.node.operations.merge import MAX_PAGE_BYTES, Place
from kerolox.node.operations.messages import KeyPlace
from kerolox.node.operations.paging import from_cursor, to_cursor
from kerolox.node.operations.positions import parse_position
from kerolox.node.operations.results import RecordPage
from kerolox.protocol.record import Record, decode_records

# A tail asks again after this long. To wait at every master would leave a request behind at all but one.
TAIL_PAUSE_S = 0.1
TAIL_PAUSE_PER_GROUP_S = 0.005
_LATEST_MS = 2**47  # In the year 6429, which can still be written as a date.

Rank = Callable[[Record], Any]


class Places(NamedTuple):
    start: str  # For a group that joins the walk late.
    cursors: dict[str, str | None]  # None: that group has no more.


async def find(groups: ReplicaGroups, request: requests.ListMessages) -> RecordPage:
    by_key = bool(request.key or request.unique_id)
    return await _page(groups, request, (lambda record: -record.store_ms) if by_key else _oldest_first)


async def search(groups: ReplicaGroups, request: requests.Search) -> RecordPage:
    return await _page(groups, request, lambda record: (record.topic, -record.store_ms))


async def tail(groups: ReplicaGroups, request: requests.Tail) -> RecordPage:
    page = await _page(groups, replace(request, wait_ms=0), _oldest_first)
    if not page.records:
        pause_s = TAIL_PAUSE_S + TAIL_PAUSE_PER_GROUP_S * len(groups.names())
        await asyncio.sleep(min(pause_s, request.wait_ms / 1000))
    return page


def _oldest_first(record: Record) -> int:
    return record.store_ms


async def _page(groups: ReplicaGroups, request: requests.Listing, rank: Rank) -> RecordPage:
    is_tail = isinstance(request, requests.Tail)
    start, cursors = _resume(groups, request.cursor) if request.cursor else _begin(groups, request)
    cursors = {group: cursors.get(group, "") for group in groups.names()}
    unfinished = {group: cursor for group, cursor in cursors.items() if cursor is not None}
    share = min(request.limit, 1 + 2 * request.limit // max(1, len(unfinished)))
    late = {"start": start} if is_tail and request.cursor else {}
    replies = await groups.ask_each(
        {group: replace(request, cursor=cursor, limit=share, **late) for group, cursor in unfinished.items()}
    )
    if replies.refused or (unfinished and (is_tail or not request.cursor)):
        replies.require_any()
    if not is_tail:
        cursors |= dict.fromkeys(replies.absent)
    pages = {group: decode_records(b"".join(page.records)) for group, page in replies.answers.items()}
    # Nothing may pass a group whose next message is not known yet. A tail waits for nobody.
    limiting = {group for group, page in replies.answers.items() if page.next and not is_tail}
    taken = list(_take(pages, limiting, rank, request.limit))
    for group, page in replies.answers.items():
        left = pages[group][sum(each == group for each, _ in taken) :]
        cursors[group] = _rewound(page.place, left[0], rank) if left else page.next
    has_more = is_tail or any(cursors[group] is not None for group in replies.answers)
    page = RecordPage(
        [replies.answers[group].records[at] for group, at in taken],
        to_cursor(Places(start, cursors)) if has_more else None,
        replica_groups=[group for group, _ in taken],
    )
    return noting(replies, page)


def _resume(groups: ReplicaGroups, cursor: str) -> Places:
    """A walk may date from when there was one group. All that the others hold is then new."""
    try:
        return from_cursor(cursor, Places)
    except Invalid:
        from_cursor(cursor, list[Any])
        return Places("earliest", {groups.oldest(): cursor})


def _begin(groups: ReplicaGroups, request: requests.Listing) -> Places:
    """A tail takes from a group that it could not ask at first all that was stored since it began."""
    if not isinstance(request, requests.Tail):
        return Places("", {})
    now_ms = groups.wall_ms()
    position = parse_position(request.start, now_ms)
    if position.kind == "offset":
        return Places(request.start, {})
    time_ms = min(position.value, _LATEST_MS) if position.kind == "time_ms" else now_ms
    return Places(datetime.fromtimestamp(time_ms / 1000, UTC).isoformat(), {})


def _take(
    pages: dict[str, list[Record]], limiting: set[str], rank: Rank, limit: int
) -> Iterator[tuple[str, int]]:
    """Gives each record's replica group, and its index in that group's page."""
    if any(not pages[group] for group in limiting):
        return
    streams = [[(rank(each), group, at) for at, each in enumerate(page)] for group, page in pages.items()]
    size_bytes = 0
    for _, group, at in islice(merge(*streams), limit):
        yield group, at
        size_bytes += pages[group][at].size
        if size_bytes >= MAX_PAGE_BYTES or (group in limiting and at == len(pages[group]) - 1):
            return


def _rewound(place: str, record: Record, rank: Rank) -> str:
    """The cursor from which a group's next page begins with this record."""
    if rank is _oldest_first:
        return to_cursor(from_cursor(place, Place)._replace(log_offset=record.log_offset))
    return to_cursor(from_cursor(place, KeyPlace)._replace(topic=record.topic, before=record.log_offset + 1))
