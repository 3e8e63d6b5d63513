"""Topics over all replica groups. A count of queues is that of one group, as in RocketMQ."""

from collections.abc import Sequence

from msgspec import UNSET
from msgspec.structs import asdict, replace

from kerolox.node.cluster.fan_out.joining import by_name, everywhere, noting, union
from kerolox.node.cluster.replica_groups import ReplicaGroups
from kerolox.node.operations import requests as questions
from kerolox.node.operations.results import TopicChange, TopicDeletion, TopicDetail, TopicPage, TopicSummary


async def page(groups: ReplicaGroups, question: questions.ListTopics) -> TopicPage:
    replies = await groups.ask_all(question)
    pages = replies.require_any()
    rows = (row for each in pages for row in each.topics)
    topics, cursor = by_name(rows, lambda row: row.name, (each.next for each in pages), question.limit)
    return noting(replies, TopicPage([_joined(parts) for parts in topics], cursor))


async def show(groups: ReplicaGroups, question: questions.ShowTopic) -> TopicDetail:
    replies = await groups.ask_all(question)
    parts = replies.require_any()
    return noting(replies, TopicDetail(**asdict(_joined(parts)), groups=union(part.groups for part in parts)))


async def create(groups: ReplicaGroups, order: questions.CreateTopic) -> TopicSummary:
    """A group that is out takes the topic over from the others when it is back."""
    replies = await groups.ask_all(replace(order, dry_run=True))
    parts = replies.require_any()
    if not order.dry_run:
        skipped, replies = replies.unreachable, await groups.ask_all(order, replies.answers)
        quicker = [group for group, refusal in replies.refused.items() if refusal.error == "topic_exists"]
        for group in quicker if replies.answers else ():  # It has adopted the topic already.
            del replies.refused[group]
            replies.answers[group] = replace(parts[0], replica_groups=[group])
        parts = replies.require_any()
        replies.unreachable |= skipped
    return noting(replies, _joined(parts))


async def change(groups: ReplicaGroups, order: questions.ChangeTopic) -> TopicChange:
    """Every group gets all the settings, so that they agree whichever of them a late group copies."""
    shown = await groups.ask_all(questions.ShowTopic(topic=order.topic))
    before = _joined(shown.require_any())
    whole = replace(
        order,
        queues=UNSET,
        read_queues=order.read_queues or order.queues or before.read_queues,
        write_queues=order.write_queues or order.queues or before.write_queues,
        readable=before.readable if order.readable is UNSET else order.readable,
        writable=before.writable if order.writable is UNSET else order.writable,
    )
    replies = await groups.ask_all(whole, shown.answers)
    parts = replies.require_any()
    replies.unreachable |= shown.unreachable
    after, hidden = _joined([part.after for part in parts]), sum(part.hidden_messages for part in parts)
    return noting(replies, TopicChange(before, after, hidden))


async def delete(groups: ReplicaGroups, order: questions.DeleteTopic) -> TopicDeletion:
    parts = await everywhere(groups, order)
    messages = sum(part.messages for part in parts)
    return TopicDeletion(order.topic, messages, union(part.groups for part in parts))


def _joined(parts: Sequence[TopicSummary]) -> TopicSummary:
    return TopicSummary(
        name=parts[0].name,
        read_queues=max(part.read_queues for part in parts),
        write_queues=max(part.write_queues for part in parts),
        readable=any(part.readable for part in parts),
        writable=any(part.writable for part in parts),
        system=all(part.system for part in parts),
        messages=sum(part.messages for part in parts),
        replica_groups=union(part.replica_groups for part in parts),
    )
