"""Which groups exist, and what each reads, whether or not it has members now.

A group exists if it has members, offsets, settings or a subscription in the log. That subscription changes
only when no member holds it any more, so members that disagree cannot make it flap.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import NotRequired, TypedDict

from kerolox.node.broker.errors import Refusal, quoted
from kerolox.node.broker.filters import compiled
from kerolox.node.broker.group_settings import GROUP_SETTINGS
from kerolox.node.broker.groups import Member
from kerolox.node.broker.topics import offsets_table, topics_with_offsets
from kerolox.node.operations.context import Context
from kerolox.node.operations.paging import Pace
from kerolox.node.remoting.heartbeats import Subscription
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.limits import RETRY_PREFIX
from kerolox.protocol.properties import TAGS
from kerolox.protocol.sql import SQL92
from kerolox.store import Put, RecordTooLarge

GROUPS = "groups"
MAX_REMEMBERED_GROUPS = 100_000  # Further groups, and larger subscriptions, are known only while online.
MAX_REMEMBERED_LENGTH = 64 * 1024


class Habit(TypedDict):
    broadcasting: bool
    subscriptions: dict[str, str]  # Topic to expression.
    sql_topics: NotRequired[list[str]]  # Those whose expression is SQL92, and not tags.


def habit_of(members: list[Member], remembered: Habit | None) -> Habit:
    held: dict[str, dict[str, str]] = {}  # Topic to expression to kind.
    for member in members:
        for topic, subscription in member.subscriptions.items():
            if not topic.startswith(RETRY_PREFIX):
                held.setdefault(topic, {})[subscription.normal_form()] = subscription.kind
    old = remembered["subscriptions"] if remembered else {}
    chosen = {topic: old[topic] if old.get(topic) in each else min(each) for topic, each in held.items()}
    # A member may report before it has subscribed to anything.
    habit = Habit(broadcasting=all(member.broadcasting for member in members), subscriptions=chosen or old)
    sql_topics = [topic for topic, expression in chosen.items() if held[topic][expression] == SQL92]
    if sql_topics := sql_topics if chosen or not remembered else remembered.get("sql_topics", []):
        habit["sql_topics"] = sorted(sql_topics)
    return habit


def takes(habit: Habit, topic: str, properties: Mapping[str, str]) -> bool:
    """Whether a group's filter lets a message through. With one that cannot be served, it skips nothing."""
    kind = SQL92 if topic in habit.get("sql_topics", ()) else "TAG"
    try:
        tags, sql = compiled(Subscription(habit["subscriptions"].get(topic, "*"), kind))
    except Refusal:
        return True
    return sql.matches(properties) if sql else tags is None or properties.get(TAGS) in tags


class Roster:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._unsaved: dict[str, list[Member]] = {}  # The members of each group at its last change.
        self._with_offsets: dict[str, dict[str, None]] = {}  # Group to topics.
        self._loading = asyncio.Lock()
        self._unloaded: list[str] | None = None  # Topics whose inherited offsets are yet to be looked at.
        context.groups.on_change = self._note_members
        context.offsets.on_first_offset = self._note_offset
        context.offsets.on_topic_forgotten = self._forget_topic
        context.pulls.has_used_sql = self._has_used_sql

    async def load(self, pace: Pace) -> None:
        """Needed once in a mastership. If it is cut short, the next call goes on."""
        context = self._context
        async with self._loading:
            if self._unloaded is None:
                self._unloaded = topics_with_offsets(context.state)
            while self._unloaded:
                topic = self._unloaded[-1]
                async for keys in pace.slices(list(context.state.table(offsets_table(topic)))):
                    table = context.state.table(offsets_table(topic))
                    for key in filter(table.__contains__, keys):
                        self._note_offset(key.partition("/")[0], topic)
                self._unloaded.pop()
                await pace.step()

    def names(self) -> list[str]:
        context = self._context
        known = (context.state.table(GROUPS), self._unsaved, self._with_offsets, context.groups.names())
        return list({name: None for names in (*known, context.state.table(GROUP_SETTINGS)) for name in names})

    def knows(self, group: str) -> bool:
        has_settings = group in self._context.state.table(GROUP_SETTINGS)
        return has_settings or group in self._with_offsets or self.habit(group) is not None

    def require(self, group: str) -> Habit:
        habit = self.habit(group)
        if habit is None and not self.knows(group):
            remedy = "Check its name against the list of groups; a group appears when its first member starts"
            raise Refusal(
                ResponseCode.SUBSCRIPTION_GROUP_NOT_EXIST,
                "no_such_group",
                f"there is no group {quoted(group)}",
                remedy,
            )
        return habit or Habit(broadcasting=False, subscriptions={})

    def habit(self, group: str) -> Habit | None:
        """None for a group that has only ever committed offsets."""
        remembered: Habit | None = self._context.state.table(GROUPS).get(group)
        members = self._context.groups.members_of(group) or self._unsaved.get(group)
        return habit_of(members, remembered) if members else remembered

    def topics(self, group: str) -> list[str]:
        """Those that exist. A retry topic does so from its first message."""
        context, habit = self._context, self.habit(group)
        names = {*self._with_offsets.get(group, ()), *(habit["subscriptions"] if habit else ())}
        return sorted(name for name in names if context.catalog.stored(context.state, name))

    def topics_with_offsets(self, group: str) -> list[str]:
        return list(self._with_offsets.get(group, ()))

    def reads(self, group: str, topic: str) -> bool:
        if topic in self._with_offsets.get(group, ()):
            return True
        habit = self.habit(group)
        return habit is not None and topic in habit["subscriptions"]

    async def readers(self, topic: str, pace: Pace) -> list[str]:
        readers: list[str] = []
        for group in sorted(self.names()):
            if self.reads(group, topic):
                readers.append(group)
            await pace.step(4)
        return readers

    def forget(self, group: str) -> None:
        self._unsaved.pop(group, None)
        self._with_offsets.pop(group, None)

    def save(self) -> None:
        with suppress(Refusal):  # The rest wait for the next time.
            for group, members in list(self._unsaved.items()):
                with suppress(RecordTooLarge):
                    self._save(group, members)
                del self._unsaved[group]

    def _save(self, group: str, members: list[Member]) -> None:
        table = self._context.state.table(GROUPS)
        habit = habit_of(members, table.get(group))
        length = sum(len(topic) + len(expression) for topic, expression in habit["subscriptions"].items())
        # Broadcasting groups leave nothing behind here, and many take a new name at every start.
        # But the next master must know not to serve unfiltered a group that has a SQL92 filter.
        is_passing = habit["broadcasting"] and "sql_topics" not in habit
        is_wanted = group in table or not (is_passing or len(table) >= MAX_REMEMBERED_GROUPS)
        if is_wanted and habit != table.get(group) and length <= MAX_REMEMBERED_LENGTH:
            self._context.appender.change([Put(GROUPS, group, habit)])

    def _has_used_sql(self, group: str, topic: str) -> bool:
        remembered = self._context.appender.known_state().table(GROUPS).get(group)
        return remembered is not None and topic in remembered.get("sql_topics", ())

    def _note_members(self, group: str) -> None:
        has_room = group in self._unsaved or len(self._unsaved) < MAX_REMEMBERED_GROUPS
        if has_room and (members := self._context.groups.members_of(group)):
            self._unsaved[group] = members

    def _note_offset(self, group: str, topic: str) -> None:
        self._with_offsets.setdefault(group, {})[topic] = None

    def _forget_topic(self, topic: str) -> None:
        for group in [group for group, topics in self._with_offsets.items() if topic in topics]:
            del self._with_offsets[group][topic]
            if not self._with_offsets[group]:
                del self._with_offsets[group]
