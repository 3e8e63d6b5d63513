"""The ways to page through several replica groups, and to write to them all."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from kerolox.node.broker.errors import Invalid, Refusal, Unavailable, Unfinished
from kerolox.node.broker.pace import Pace
from kerolox.node.cluster.replica_groups import ReplicaGroups, Replies, named, no_master, unreachable
from kerolox.node.operations.paging import from_cursor, to_cursor
from kerolox.node.operations.requests import Paged, WriteOperation, result_type
from kerolox.node.operations.results import ClusterResult

A = TypeVar("A")
R = TypeVar("R")
Whole = TypeVar("Whole", bound=ClusterResult)


def noting(replies: Replies[Any], result: Whole) -> Whole:
    result.unreachable = sorted(replies.unreachable) or UNSET
    return result


def union(lists: Iterable[Iterable[str]]) -> list[str]:
    return sorted({name for names in lists for name in names})


def grouped(rows: Iterable[tuple[str, R]]) -> dict[str, list[R]]:
    found: dict[str, list[R]] = {}
    for name, row in rows:
        found.setdefault(name, []).append(row)
    return dict(sorted(found.items()))


def require_unambiguous(groups: list[str], queue: int | UnsetType) -> None:
    if queue is not UNSET and len(groups) > 1:
        cause = f"every replica group has a queue {queue}"
        raise Invalid("ambiguous_queue", cause, f"Give its replica group too: one of {named(groups)}")


async def by_name(
    groups: ReplicaGroups,
    request: Paged[Whole],
    rows_of: Callable[[str, Whole], Iterable[tuple[str, R]]],
    join: Callable[[list[R]], Iterable[object]],
) -> Whole:
    """Join pages that each began after one name. Only the names that all have reached are complete.

    `rows_of` gives a replica group's rows, each with its name. `join` takes all that share a name.
    """
    replies = await groups.ask_all(request)
    pages: list[Any] = replies.require_any()
    end = min((from_cursor(page.next, str) for page in pages if page.next), default=None)
    named_rows = (each for group, page in replies.answers.items() for each in rows_of(group, page))
    complete = [(name, same) for name, same in grouped(named_rows).items() if end is None or name <= end]
    if len(complete) > request.limit:
        end = complete[request.limit - 1][0]
    rows = [row for _, same in complete[: request.limit] for row in join(same)]
    joined: Whole = result_type(type(request))(rows, None if end is None else to_cursor(end))
    return noting(replies, joined)


async def in_turn(field: str, groups: ReplicaGroups, request: Paged[Any]) -> Any:
    """List one group's rows after another's. `field` is the page's name for them."""
    start, inner = from_cursor(request.cursor, tuple[str, str]) if request.cursor else ("", "")
    rows: list[Any] = []
    passed: Replies[Any] = Replies()
    cursor, pace = None, Pace()
    for group in (name for name in groups.names() if name >= start):
        at = inner if group == start else ""
        if rows and pace.ends_page(rows, request.limit):
            cursor = to_cursor((group, at))
            break
        replies = await groups.ask_all(replace(request, cursor=at, limit=request.limit - len(rows)), [group])
        for kind, outcomes in vars(replies).items():
            getattr(passed, kind).update(outcomes)
        if page := replies.answers.get(group):
            rows += getattr(page, field)
            if page.next:
                cursor = to_cursor((group, page.next))
                break
    if passed.refused or not request.cursor:  # On a later page, the groups that have it may be behind us.
        passed.require_any()
    return noting(passed, result_type(type(request))(**{field: rows}, next=cursor))


async def everywhere(groups: ReplicaGroups, request: WriteOperation[A]) -> list[A]:
    """For a write that a group cannot catch up with: it is begun only if every group can take it."""
    plans = await groups.ask_all(replace(request, dry_run=True))
    planned = plans.require_all()
    if unable := [group for group in plans.answers if not groups.takes_writes(group)]:
        raise unreachable({group: _refusing(groups, group) for group in unable})
    if request.dry_run:
        return planned
    replies = await groups.ask_all(request, plans.answers)
    if replies.answers and (faults := replies.refused | replies.unreachable):
        why = next(iter(faults.values())).cause
        cause = f"it is done in {named(replies.answers)}, but perhaps not in {named(faults)} ({why})"
        raise Unfinished("partly_done", cause, "Repeat it")
    return replies.require_all()


def _refusing(groups: ReplicaGroups, group: str) -> Refusal:
    if master := groups.masters.get(group):
        return Unavailable("unavailable", master.status["unready"], "Retry")
    return no_master()
