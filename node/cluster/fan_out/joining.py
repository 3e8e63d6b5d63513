"""The ways to page through several replica groups, and to give them all one order."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from kerolox.node.broker.errors import Refusal, invalid
from kerolox.node.cluster.replica_groups import ReplicaGroups, Replies, named, no_master, unreachable
from kerolox.node.operations.paging import Pace, from_cursor, to_cursor
from kerolox.node.operations.requests import Order, Paged, answer_type
from kerolox.node.operations.results import Answer
from kerolox.protocol.codes import UNKNOWN, ResponseCode

A = TypeVar("A")
R = TypeVar("R")
Whole = TypeVar("Whole", bound=Answer)


def noting(replies: Replies[Any], answer: Whole) -> Whole:
    answer.unreachable = sorted(replies.unreachable) or UNSET
    return answer


def union(lists: Iterable[Iterable[str]]) -> list[str]:
    return sorted({name for names in lists for name in names})


def grouped(rows: Iterable[R], key: Callable[[R], str]) -> dict[str, list[R]]:
    found: dict[str, list[R]] = {}
    for row in rows:
        found.setdefault(key(row), []).append(row)
    return dict(sorted(found.items()))


def require_unambiguous(groups: list[str], queue: int | UnsetType) -> None:
    if queue is not UNSET and len(groups) > 1:
        cause = f"every replica group has a queue {queue}"
        raise invalid("ambiguous_queue", cause, f"Give its replica group too: one of {named(groups)}")


def by_name(
    rows: Iterable[R], key: Callable[[R], str], cursors: Iterable[str | None], limit: int
) -> tuple[list[list[R]], str | None]:
    """Join pages that each began after one name. Only the names that all have reached are complete."""
    end = min((from_cursor(cursor, str) for cursor in cursors if cursor), default=None)
    complete = [(name, same) for name, same in grouped(rows, key).items() if end is None or name <= end]
    if len(complete) > limit:
        end = complete[limit - 1][0]
    return [same for _, same in complete[:limit]], None if end is None else to_cursor(end)


async def in_turn(field: str, groups: ReplicaGroups, question: Paged[Any]) -> Any:
    """List one group's rows after another's. `field` is the page's name for them."""
    start, inner = from_cursor(question.cursor, tuple[str, str]) if question.cursor else ("", "")
    rows: list[Any] = []
    passed: Replies[Any] = Replies()
    cursor, pace = None, Pace()
    for group in (name for name in groups.names() if name >= start):
        at = inner if group == start else ""
        if rows and pace.ends_page(rows, question.limit):
            cursor = to_cursor((group, at))
            break
        replies = await groups.ask_all(
            replace(question, cursor=at, limit=question.limit - len(rows)), [group]
        )
        for kind, outcomes in vars(replies).items():
            getattr(passed, kind).update(outcomes)
        if page := replies.answers.get(group):
            rows += getattr(page, field)
            if page.next:
                cursor = to_cursor((group, page.next))
                break
    if passed.refused or not question.cursor:  # On a later page, the groups that have it may be behind us.
        passed.require_any()
    return noting(passed, answer_type(type(question))(**{field: rows}, next=cursor))


async def everywhere(groups: ReplicaGroups, order: Order[A]) -> list[A]:
    """For an order that a group cannot catch up with: it is begun only if every group can take it."""
    plans = await groups.ask_all(replace(order, dry_run=True))
    planned = plans.require_all()
    if unable := [group for group in plans.answers if not groups.takes_writes(group)]:
        raise unreachable({group: _refusing(groups, group) for group in unable})
    if order.dry_run:
        return planned
    replies = await groups.ask_all(order, plans.answers)
    if replies.answers and (faults := replies.refused | replies.unreachable):
        why = next(iter(faults.values())).cause
        cause = f"it is done in {named(replies.answers)}, but perhaps not in {named(faults)} ({why})"
        raise Refusal(ResponseCode.SERVICE_NOT_AVAILABLE, "partly_done", cause, "Repeat it", UNKNOWN)
    return replies.require_all()


def _refusing(groups: ReplicaGroups, group: str) -> Refusal:
    if master := groups.masters.get(group):
        return Refusal(ResponseCode.SERVICE_NOT_AVAILABLE, "unavailable", master.status["unready"], "Retry")
    return no_master()
