"""Decide which of the other replica groups' topics a group takes over. No I/O, no clock.

Each group keeps its own table of topics, and beside it a mark for each name, which says what is news.

Invariant: only topics and their settings spread, never a deletion. So a group that returns late
cannot drop a message that it has acknowledged.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from kerolox.protocol.flags import PERM_READ, PERM_WRITE
from kerolox.protocol.light_queues import LIGHT_PREFIX
from kerolox.protocol.limits import DEAD_LETTER_PREFIX, RETRY_PREFIX
from kerolox.store import State

if TYPE_CHECKING:
    from kerolox.node.broker.topics import Topic

TOPICS = "topics"
MARKS = "topic_marks"

_MADE_AT_FIRST_USE = (RETRY_PREFIX, DEAD_LETTER_PREFIX, LIGHT_PREFIX)


class Mark(NamedTuple):
    """Stamps: wall-clock milliseconds, raised above every stamp that the writer knew for the name."""

    created: int = 1  # The default is that of a topic from the time when there was one group.
    ordered: int = 0  # When an operator last set it for the whole cluster. RocketMQ's request sets one group.
    deleted: int = 0


class Offer(NamedTuple):
    topic: "Topic"
    mark: Mark


def mark_of(state: State, name: str) -> Mark:
    return Mark(*state.table(MARKS).get(name, ()))


def spreads(name: str) -> bool:
    return not name.startswith(_MADE_AT_FIRST_USE)


def offer(name: str, own: State, others: Iterable[State]) -> Offer | None:
    """What the group with the tables `own` should store under this name, if that is anything new."""
    if not spreads(name):
        return None
    mine, has_it = mark_of(own, name), name in own.table(TOPICS)
    held = [
        Offer(topic, mark_of(state, name)) for state in others if (topic := state.table(TOPICS).get(name))
    ]
    if has_it:
        news = [each for each in held if each.mark.ordered > max(mine.ordered, mine.deleted)]
    else:
        news = [each for each in held if max(each.mark.created, each.mark.ordered) > mine.deleted]
    if not news:
        return None
    topic, mark = max(news, key=_preference)
    return Offer(topic, mark._replace(deleted=mine.deleted))


def _preference(each: Offer) -> tuple[int, int, int]:
    """Of equally new settings the most open, since one group may have been closed to drain it."""
    return each.mark.ordered, each.topic["perm"] & (PERM_READ | PERM_WRITE), each.topic["writeQueueNums"]
