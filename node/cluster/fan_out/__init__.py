"""Answer an operator's question for the whole cluster, by asking each replica group and joining the answers.

Invariant: an answer that lacks a group names it in `unreachable`, and nothing is called missing
unless every group has said so.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from msgspec import UNSET

from kerolox.node.cluster.fan_out import consumers, messages, topics
from kerolox.node.cluster.fan_out import stats as figures
from kerolox.node.cluster.fan_out.joining import in_turn, require_unambiguous
from kerolox.node.cluster.replica_groups import ReplicaGroups
from kerolox.node.cluster.topic_tables import TopicTables
from kerolox.node.operations import requests as questions
from kerolox.node.operations.requests import Question
from kerolox.node.operations.results import RecordPage

A = TypeVar("A")

GATHERERS: dict[type[Question[Any]], Callable[[ReplicaGroups, Any], Awaitable[Any]]] = {
    questions.ListTopics: topics.page,
    questions.ShowTopic: topics.show,
    questions.CreateTopic: topics.create,
    questions.ChangeTopic: topics.change,
    questions.DeleteTopic: topics.delete,
    questions.ListQueues: partial(in_turn, "queues"),
    questions.ListGroups: consumers.page,
    questions.ShowGroup: consumers.show,
    questions.ListOffsets: partial(in_turn, "offsets"),
    questions.Seek: consumers.seek,
    questions.DeleteGroup: consumers.delete,
    questions.FindRetries: consumers.retries,
    questions.SpanDeadLetters: consumers.dead_letters,
    questions.ListHazards: figures.hazards,
    questions.ListSamples: figures.samples,
    questions.ListMessages: messages.find,
    questions.Search: messages.search,
    questions.Tail: messages.tail,
}


async def gather(groups: ReplicaGroups, tables: TopicTables, question: Question[A], group: str | None) -> A:
    """`group`, or the question's own `replica_group`, narrows it to one."""
    answer: A
    if group is None:
        group = getattr(question, "replica_group", None) or None
    if group is None and groups.are_several and type(question) in GATHERERS:
        require_unambiguous(groups.names(), getattr(question, "queue", UNSET))
        if isinstance(question, questions.ShowTopic | questions.ChangeTopic | questions.DeleteTopic):
            await tables.refresh(question.topic)  # A topic that is still spreading would be missed in part.
        answer = await GATHERERS[type(question)](groups, question)
        return answer
    group = groups.own if group is None else groups.require(group)
    answer = await groups.operator.put_question(group, question)
    if isinstance(answer, RecordPage):
        answer.replica_groups = [group] * len(answer.records)
    return answer
