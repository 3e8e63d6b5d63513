"""List, create, change and delete topics, for operators."""

from functools import partial

from msgspec import UNSET
from msgspec.structs import asdict

from kerolox.node.broker.errors import quoted
from kerolox.node.broker.topic_marks import TOPICS
from kerolox.node.broker.topics import Topic, plain_topic
from kerolox.node.operations import requests as questions
from kerolox.node.operations import results as answers
from kerolox.node.operations.context import Context, Plan, conflict
from kerolox.node.operations.known_groups import Roster
from kerolox.node.operations.paging import Pace, cursor_after, from_cursor, names_after, to_cursor
from kerolox.node.operations.queues import queue_count
from kerolox.protocol.codes import PERM_READ, PERM_WRITE
from kerolox.protocol.limits import RETRY_PREFIX


class Topics:
    def __init__(self, context: Context, roster: Roster) -> None:
        self._context = context
        self._catalog = context.catalog
        self._roster = roster

    async def page(self, question: questions.ListTopics, pace: Pace) -> answers.TopicPage:
        topics = self._catalog.all(self._context.state)
        names = names_after(question.cursor, topics)
        rows: list[answers.TopicSummary] = []
        for name in names:
            if question.system or not self._is_system(name):
                if rows and pace.ends_page(rows, question.limit):
                    return answers.TopicPage(rows, cursor_after(rows[-1].name, names))
                rows.append(await self._summary(name, topics[name], pace))
            await pace.step(2)
        return answers.TopicPage(rows, None)

    async def show(self, question: questions.ShowTopic, pace: Pace) -> answers.TopicDetail:
        summary = await self._summary(question.topic, self._context.topic(question.topic), pace)
        return answers.TopicDetail(**asdict(summary), groups=await self._readers(question.topic, pace))

    async def queues(self, question: questions.ListQueues, pace: Pace) -> answers.QueuePage:
        context, reader = self._context, self._context.reader(question.topic, pace)
        start = max(0, from_cursor(question.cursor, int)) if question.cursor else 0
        rows: list[answers.QueueRow] = []
        for queue_id in range(start, queue_count(context.topic(question.topic))):
            if rows and pace.ends_page(rows, question.limit):
                return answers.QueuePage(rows, to_cursor(queue_id))
            first, end = reader.bounds(queue_id)
            last = await reader.one(queue_id, end - 1)
            rows.append(
                answers.QueueRow(context.replica_group, queue_id, first, end, last.store_ms if last else None)
            )
        return answers.QueuePage(rows, None)

    async def create(self, order: questions.CreateTopic, pace: Pace) -> Plan[answers.TopicSummary]:
        context, topic = self._context, _changed(plain_topic(order.queues), order)
        changes = self._catalog.put(context.state, order.name, topic, context.host.wall_ms(), ordered=True)
        if self._catalog.stored(context.state, order.name):
            cause = f"the topic {quoted(order.name)} exists already"
            raise conflict("topic_exists", cause, "Change it instead, or choose another name")
        return Plan(self._describe(order.name, topic, order.name.startswith(RETRY_PREFIX), 0), changes)

    async def change(self, order: questions.ChangeTopic, pace: Pace) -> Plan[answers.TopicChange]:
        context, name = self._context, order.topic
        reader = context.reader(name, pace)
        while True:
            old = context.topic(name)
            new = _changed(old, order)
            before, after = await self._summary(name, old, pace), await self._summary(name, new, pace)
            hidden = await reader.count_messages(range(new["readQueueNums"], queue_count(old)))
            if context.topic(name) == old:  # Or a change made while we counted would be undone.
                changes = self._catalog.put(context.state, name, new, context.host.wall_ms(), ordered=True)
                return Plan(answers.TopicChange(before, after, hidden), changes)

    async def delete(self, order: questions.DeleteTopic, pace: Pace) -> Plan[answers.TopicDeletion]:
        context, name = self._context, order.topic
        summary = await self._summary(name, context.topic(name), pace)
        answer = answers.TopicDeletion(name, summary.messages, await self._readers(name, pace))
        changes = self._catalog.delete(context.state, name, context.host.wall_ms())
        return Plan(answer, changes, partial(context.offsets.forget_topic, name))

    async def _readers(self, name: str, pace: Pace) -> list[str]:
        await self._roster.load(pace)
        return await self._roster.readers(name, pace)

    async def _summary(self, name: str, topic: Topic, pace: Pace) -> answers.TopicSummary:
        messages = await self._context.reader(name, pace).count_messages(range(queue_count(topic)))
        return self._describe(name, topic, self._is_system(name), messages)

    def _is_system(self, name: str) -> bool:
        return name.startswith(RETRY_PREFIX) or name not in self._context.state.table(TOPICS)

    def _describe(self, name: str, topic: Topic, system: bool, messages: int) -> answers.TopicSummary:
        queues = topic["readQueueNums"], topic["writeQueueNums"]
        permits = bool(topic["perm"] & PERM_READ), bool(topic["perm"] & PERM_WRITE)
        return answers.TopicSummary(name, *queues, *permits, system, messages, [self._context.replica_group])


def _changed(topic: Topic, order: questions.CreateTopic | questions.ChangeTopic) -> Topic:
    new = topic.copy()
    new["readQueueNums"] = order.read_queues or order.queues or topic["readQueueNums"]
    new["writeQueueNums"] = order.write_queues or order.queues or topic["writeQueueNums"]
    for bit, wanted in ((PERM_READ, order.readable), (PERM_WRITE, order.writable)):
        if wanted is not UNSET:
            new["perm"] = new["perm"] | bit if wanted else new["perm"] & ~bit
    return new
