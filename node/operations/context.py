"""The parts of a mastership that operations work with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.errors import Refusal, quoted
from kerolox.node.broker.groups import Groups
from kerolox.node.broker.offsets import Offsets
from kerolox.node.broker.pulls import Pulls
from kerolox.node.broker.scheduler import Depot
from kerolox.node.broker.topics import Catalog, Topic
from kerolox.node.operations.paging import Pace
from kerolox.node.operations.queues import TopicReader
from kerolox.protocol.codes import ResponseCode
from kerolox.store import Change, State, Store
from kerolox.store.host import Host

A = TypeVar("A")


@dataclass(frozen=True)
class Context:
    replica_group: str
    store: Store
    appender: Appender
    catalog: Catalog
    groups: Groups
    offsets: Offsets
    pulls: Pulls
    depot: Depot
    host: Host

    @property
    def state(self) -> State:
        """The tables at the log's end. Raises while a new master cannot know them yet."""
        return self.appender.state()

    def topic(self, name: str) -> Topic:
        if topic := self.catalog.find(self.state, name):
            return topic
        remedy = "Check its name against the list of topics, or create it"
        raise Refusal(
            ResponseCode.TOPIC_NOT_EXIST, "no_such_topic", f"there is no topic {quoted(name)}", remedy
        )

    def reader(self, topic: str, pace: Pace) -> TopicReader:
        return TopicReader(self.store, topic, pace)


@dataclass(frozen=True)
class Plan(Generic[A]):
    """An order's effect. It is staged in the turn of the loop in which it is returned, or not at all."""

    answer: A
    changes: Sequence[Change]
    once_staged: Callable[[], None] = lambda: None
    stage_first: Callable[[], None] = lambda: None  # Messages, which go before the changes.


def conflict(error: str, cause: str, remedy: str) -> Refusal:
    return Refusal(ResponseCode.NO_PERMISSION, error, cause, remedy)
