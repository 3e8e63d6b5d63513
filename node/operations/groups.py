"""Show groups and their lag, seek and delete them, and tell what each has made of a message.

A broadcasting group's members keep their offsets themselves, so it has no lag, offsets or fates here.
"""

from typing import Any, Literal

from msgspec import UNSET

from kerolox.node.broker.errors import quoted
from kerolox.node.broker.group_settings import GROUP_SETTINGS
from kerolox.node.broker.offsets import offset_key
from kerolox.node.broker.topics import no_such_queue, offsets_table, seeks_table
from kerolox.node.operations import requests as questions
from kerolox.node.operations import results as answers
from kerolox.node.operations.context import Context, Plan, conflict
from kerolox.node.operations.dead_letters import count_dead_letters
from kerolox.node.operations.known_groups import GROUPS, Roster, takes
from kerolox.node.operations.lag import age_ms, backlog, backlogs, oldest_unread
from kerolox.node.operations.paging import Pace, cursor_after, from_cursor, names_after, to_cursor
from kerolox.node.operations.positions import Position, parse_position
from kerolox.protocol.address import Address
from kerolox.protocol.limits import RETRY_PREFIX
from kerolox.protocol.properties import decode_properties
from kerolox.store import Change, Delete


class GroupOperations:
    def __init__(self, context: Context, roster: Roster) -> None:
        self._context = context
        self._roster = roster

    async def page(self, question: questions.ListGroups, pace: Pace) -> answers.GroupPage:
        await self._roster.load(pace)
        names = names_after(question.cursor, self._roster.names())
        rows: list[answers.GroupSummary] = []
        for name in names:
            members = len({member.client_id for member in self._context.groups.members_of(name)})
            rows.append(answers.GroupSummary(**await self._overview(name, pace), members=members))
            await pace.step(10)
            if pace.ends_page(rows, question.limit):
                return answers.GroupPage(rows, cursor_after(name, names))
        return answers.GroupPage(rows, None)

    async def show(self, question: questions.ShowGroup, pace: Pace) -> answers.GroupDetail:
        await self._roster.load(pace)
        habit = self._roster.require(question.group)
        members = [
            answers.MemberRow(
                member.client_id,
                str(Address.unpack(member.caller.born_host)),
                _rows({topic: each.expression for topic, each in member.subscriptions.items()}),
            )
            for member in self._context.groups.clients_of(question.group)
        ]
        overview = await self._overview(question.group, pace)
        return answers.GroupDetail(**overview, members=members, subscriptions=_rows(habit["subscriptions"]))

    async def offsets(self, question: questions.ListOffsets, pace: Pace) -> answers.OffsetPage:
        context, group = self._context, question.group
        await self._roster.load(pace)
        topics = [] if self._roster.require(group)["broadcasting"] else self._roster.topics(group)
        if question.topic is not UNSET:
            context.topic(question.topic)
        start = from_cursor(question.cursor, tuple[str, int]) if question.cursor else ("", 0)
        rows: list[answers.OffsetRow] = []
        for topic in (each for each in topics if each >= start[0] and question.topic in (each, UNSET)):
            first = max(0, start[1]) if topic == start[0] else 0
            for queue_id in range(first, context.topic(topic)["readQueueNums"]):
                if rows and pace.ends_page(rows, question.limit):
                    return answers.OffsetPage(rows, to_cursor((topic, queue_id)))
                rows.append(await self._offset_row(group, topic, queue_id, pace))
        return answers.OffsetPage(rows, None)

    async def seek(self, order: questions.Seek, pace: Pace) -> Plan[answers.MovedOffsets]:
        position = parse_position(str(order.to), self._context.host.wall_ms())
        queue = None if order.queue is UNSET else order.queue
        return await self.seek_to(order.group, order.topic, position, queue, pace)

    async def seek_to(
        self, group: str, topic: str, position: Position, queue: int | None, pace: Pace
    ) -> Plan[answers.MovedOffsets]:
        context = self._context
        await self._roster.load(pace)
        if self._roster.require(group)["broadcasting"]:
            cause = f"the members of {quoted(group)} broadcast, so each keeps its offsets itself"
            raise conflict("group_broadcasts", cause, "Move them on the members' own machines")
        queue_ids = range(context.topic(topic)["readQueueNums"])
        if queue is not None:
            if queue not in queue_ids:
                raise no_such_queue(topic, queue, len(queue_ids))
            queue_ids = range(queue, queue + 1)
        reader, rows = context.reader(topic, pace), []
        for queue_id in queue_ids:
            after = await reader.locate(queue_id, position, questions.LAST)
            before = context.offsets.get(group, topic, queue_id)
            rows.append(answers.MovedOffset(context.replica_group, queue_id, before, after))
            await pace.step(4)
        context.topic(topic)  # It may have been deleted meanwhile.
        targets = {row.queue: row.after for row in rows}

        def move_members() -> None:
            context.offsets.on_seek(group, topic, queue_ids)
            context.pulls.redirect(group, topic, queue_ids)

        changes = context.offsets.seek(group, topic, targets)
        return Plan(answers.MovedOffsets(rows), changes, move_members)

    async def delete(self, order: questions.DeleteGroup, pace: Pace) -> Plan[answers.GroupDeletion]:
        context, group = self._context, order.group
        await self._roster.load(pace)
        self._roster.require(group)
        changes: list[Change] = [Delete(GROUPS, group), Delete(GROUP_SETTINGS, group)]
        topics = dict.fromkeys([*self._roster.topics_with_offsets(group), RETRY_PREFIX + group])
        for table in (name(topic) for topic in topics for name in (offsets_table, seeks_table)):
            prefix = offset_key(group, "")
            async for keys in pace.slices(list(context.state.table(table))):
                changes += [Delete(table, key) for key in keys if key.startswith(prefix)]
        if members := context.groups.clients_of(group):
            cause = f"the group {quoted(group)} still has members, such as {quoted(members[0].client_id)}"
            raise conflict("group_has_members", cause, "Stop them first")

        def forget() -> None:
            context.offsets.forget_group(group)
            self._roster.forget(group)

        return Plan(answers.GroupDeletion(group, self._roster.topics(group)), changes, forget)

    async def fates(self, question: questions.ListFates, pace: Pace) -> answers.FatePage:
        await self._roster.load(pace)
        names = names_after(question.cursor, self._roster.names())
        rows: list[answers.Fate] = []
        record = await self._context.reader(question.topic, pace).one(question.queue, question.queue_offset)
        properties = decode_properties(record.properties) if record else {"TAGS": question.tag or ""}
        for name in names:
            if self._roster.reads(name, question.topic) and (fate := self._fate(name, question, properties)):
                if len(rows) >= question.limit:
                    return answers.FatePage(rows, to_cursor(rows[-1].group))
                rows.append(answers.Fate(name, fate))
            await pace.step(4)
            if pace.page_is_due:
                return answers.FatePage(rows, cursor_after(name, names))
        return answers.FatePage(rows, None)

    def _fate(
        self, group: str, message: questions.ListFates, properties: dict[str, str]
    ) -> Literal["consumed", "pending", "filtered_out"] | None:
        habit = self._roster.require(group)
        if habit["broadcasting"]:
            return None
        if not takes(habit, message.topic, properties):
            return "filtered_out"
        offset = self._context.offsets.get(group, message.topic, message.queue) or 0
        return "consumed" if offset > message.queue_offset else "pending"

    async def _overview(self, group: str, pace: Pace) -> dict[str, Any]:
        context, habit, topics = self._context, self._roster.habit(group), self._roster.topics(group)
        broadcasting = habit is not None and habit["broadcasting"]
        lags = []
        for topic in () if broadcasting else topics:
            queues = await backlogs(context, group, topic, pace)
            lag_ms = age_ms(context, await oldest_unread(context, topic, queues, pace))
            lags.append(answers.TopicLag(topic, sum(each.messages for each in queues), lag_ms))
        return {
            "name": group,
            "broadcasting": broadcasting,
            "topics": topics,
            "lag_messages": sum(lag.lag_messages for lag in lags),
            "lag_ms": max((lag.lag_ms for lag in lags), default=0),
            "lags": lags,
            "dead_letters": count_dead_letters(context, group),
        }

    async def _offset_row(self, group: str, topic: str, queue_id: int, pace: Pace) -> answers.OffsetRow:
        context, reader = self._context, self._context.reader(topic, pace)
        unread = backlog(context, group, topic, queue_id)
        offset, end = context.offsets.get(group, topic, queue_id), reader.bounds(queue_id)[1]
        lag_ms = age_ms(context, await reader.one(queue_id, unread.first_unread))
        client_id = context.groups.reader_of(group, (topic, queue_id))
        return answers.OffsetRow(
            topic, context.replica_group, queue_id, offset, end, unread.messages, lag_ms, client_id
        )


def _rows(expressions: dict[str, str]) -> list[answers.SubscriptionRow]:
    topics = sorted(topic for topic in expressions if not topic.startswith(RETRY_PREFIX))
    return [answers.SubscriptionRow(topic, expressions[topic]) for topic in topics]
