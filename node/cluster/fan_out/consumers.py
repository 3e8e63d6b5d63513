"""Consumer groups over all replica groups. A member is in touch with each of them, and counts once."""

from collections.abc import Sequence
from typing import Any

from kerolox.node.cluster.fan_out.joining import by_name, everywhere, grouped, noting, union
from kerolox.node.cluster.replica_groups import ReplicaGroups
from kerolox.node.operations import requests as questions
from kerolox.node.operations import results as answers

_OPEN_FIRST = ("retrying", "dead", "consumed")


async def page(groups: ReplicaGroups, question: questions.ListGroups) -> answers.GroupPage:
    replies = await groups.ask_all(question)
    pages = replies.require_any()
    rows = (row for each in pages for row in each.groups)
    found, cursor = by_name(rows, lambda row: row.name, (each.next for each in pages), question.limit)
    joined = [
        answers.GroupSummary(**_overview(parts), members=max(part.members for part in parts))
        for parts in found
    ]
    return noting(replies, answers.GroupPage(joined, cursor))


async def show(groups: ReplicaGroups, question: questions.ShowGroup) -> answers.GroupDetail:
    replies = await groups.ask_all(question)
    parts = sorted(replies.require_any(), key=lambda part: -len(part.members))  # The best informed is first.
    members: list[answers.MemberRow] = []
    for part in parts:  # Two members with one id stay two.
        listed = {member.client_id for member in members}
        members += [member for member in part.members if member.client_id not in listed]
    by_topic = grouped((row for part in parts for row in part.subscriptions), lambda row: row.topic)
    subscriptions = [rows[0] for rows in by_topic.values()]
    return noting(
        replies, answers.GroupDetail(**_overview(parts), members=members, subscriptions=subscriptions)
    )


async def seek(groups: ReplicaGroups, order: questions.Seek) -> answers.MovedOffsets:
    return answers.MovedOffsets([row for part in await everywhere(groups, order) for row in part.offsets])


async def delete(groups: ReplicaGroups, order: questions.DeleteGroup) -> answers.GroupDeletion:
    return answers.GroupDeletion(order.group, union(part.topics for part in await everywhere(groups, order)))


async def retries(groups: ReplicaGroups, question: questions.FindRetries) -> answers.FatePage:
    """A client that sends a message back by itself may choose any replica group."""
    replies = await groups.ask_all(question)
    by_group = grouped((row for part in replies.require_any() for row in part.groups), lambda row: row.group)
    fates = [min(rows, key=lambda row: _OPEN_FIRST.index(row.fate)) for rows in by_group.values()]
    return noting(replies, answers.FatePage(fates, None))


async def dead_letters(groups: ReplicaGroups, question: questions.SpanDeadLetters) -> answers.DeadLetterSpans:
    parts = (await groups.ask_all(question)).require_all()
    return answers.DeadLetterSpans([span for part in parts for span in part.spans])


def _overview(parts: Sequence[answers.GroupSummary | answers.GroupDetail]) -> dict[str, Any]:
    broadcasting = any(part.broadcasting for part in parts)
    by_topic = grouped(
        (lag for part in parts for lag in part.lags if not broadcasting), lambda lag: lag.topic
    )
    lags = [
        answers.TopicLag(topic, sum(lag.lag_messages for lag in each), max(lag.lag_ms for lag in each))
        for topic, each in by_topic.items()
    ]
    return {
        "name": parts[0].name,
        "broadcasting": broadcasting,
        "topics": union(part.topics for part in parts),
        "lag_messages": sum(lag.lag_messages for lag in lags),
        "lag_ms": max((lag.lag_ms for lag in lags), default=0),
        "lags": lags,
        "dead_letters": sum(part.dead_letters for part in parts),
    }
