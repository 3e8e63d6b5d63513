"""Say why a group is, or soon will be, missing messages, where its members would show no error.

Each rule waits out what healthy clients do by themselves: reconnecting, rebalancing, finding new queues.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

from kerolox.node.broker.errors import quoted
from kerolox.node.broker.groups import Member
from kerolox.node.config.units import format_size
from kerolox.node.operations.context import Context
from kerolox.node.operations.known_groups import Roster
from kerolox.node.operations.lag import Backlog, age_ms, backlogs, oldest_unread
from kerolox.node.operations.paging import Pace, cursor_after, names_after
from kerolox.node.operations.queues import Stored
from kerolox.node.operations.requests import ListHazards
from kerolox.node.operations.results import Hazard, HazardPage
from kerolox.protocol.address import Address
from kerolox.protocol.limits import RETRY_PREFIX

UNATTENDED_S = 60  # Stock clients take up to 30 s to learn of a queue, and 20 s more to divide it.
DESERTED_S = 300  # Longer than a restart.
RETENTION_SHARE = 0.8
MAX_LISTED = 8


class Hazards:
    def __init__(self, context: Context, roster: Roster) -> None:
        self._context = context
        self._roster = roster
        self._loop = asyncio.get_running_loop()

    async def page(self, question: ListHazards, pace: Pace) -> HazardPage:
        await self._roster.load(pace)
        names = names_after(question.cursor, self._roster.names())
        found: list[Hazard] = []
        for group in names:
            habit = self._roster.habit(group)
            if not (habit and habit["broadcasting"]):
                clients = self._context.groups.clients_of(group)
                found += (*_disagreements(group, clients), *_twins(group, clients))
                for topic in self._roster.topics(group):
                    found += await self._check_backlog(group, topic, habit is not None, pace)
            await pace.step(10)
            if pace.ends_page(found, question.limit):
                return HazardPage(found, cursor_after(group, names))
        return HazardPage(found, None)

    async def _check_backlog(self, group: str, topic: str, has_had_members: bool, pace: Pace) -> list[Hazard]:
        context = self._context
        queues = await backlogs(context, group, topic, pace)
        oldest = await oldest_unread(context, topic, queues, pace)
        if oldest is None:
            return []
        if context.groups.members_of(group):
            unattended = await self._unattended(group, topic, queues, pace)
        else:
            unattended = self._deserted(group, topic, queues, oldest) if has_had_members else None
        return [hazard for hazard in (unattended, self._near_retention(group, topic, oldest)) if hazard]

    async def _unattended(self, group: str, topic: str, queues: list[Backlog], pace: Pace) -> Hazard | None:
        context, since = self._context, self._loop.time() - UNATTENDED_S
        # A topic that the members have given up is not theirs to read, nor is a retry topic every client's.
        is_wanted = any(topic in member.subscriptions for member in context.groups.members_of(group))
        if not is_wanted or topic.startswith(RETRY_PREFIX) or context.groups.changed_at(group) > since:
            return None
        idle: list[Backlog] = []
        async for part in pace.slices(queues):
            idle += [
                each for each in part if not context.groups.is_pulled(group, (topic, each.queue_id), since)
            ]
        if age_ms(context, await oldest_unread(context, topic, idle, pace)) <= UNATTENDED_S * 1000:
            return None
        cause = (
            f"no member of {group!r} pulls {'queue' if len(idle) == 1 else 'queues'} "
            f"{_listed([str(each.queue_id) for each in idle])} of {topic!r}, with {_unread(idle)}"
        )
        remedy = "Give its members the same subscriptions and different client ids"
        return Hazard("queue_without_consumer", group, topic, cause, remedy)

    def _deserted(self, group: str, topic: str, queues: list[Backlog], oldest: Stored) -> Hazard | None:
        empty_s = self._loop.time() - self._context.groups.changed_at(group)
        if min(empty_s, age_ms(self._context, oldest) / 1000) <= DESERTED_S:
            return None
        cause = f"{group!r} has no members, and {_unread(queues)} in {topic!r}"
        remedy = "Start a member, or delete the group if it is no longer needed"
        return Hazard("queue_without_consumer", group, topic, cause, remedy)

    def _near_retention(self, group: str, topic: str, oldest: Stored) -> Hazard | None:
        store, settings = self._context.store, self._context.store.settings
        # Retention takes whole segments, and never the one that is being written.
        kept_bytes = store.log_end - oldest.log_offset + oldest.log_offset % settings.segment_size_bytes
        age = age_ms(self._context, oldest)
        if kept_bytes < settings.segment_size_bytes:
            return None
        if age > RETENTION_SHARE * settings.retention_ms:
            how = f"is {_duration(age)} old, and messages are kept for {_duration(settings.retention_ms)}"
            setting = "retention"
        elif settings.retention_bytes and kept_bytes > RETENTION_SHARE * settings.retention_bytes:
            kept = format_size(settings.retention_bytes)
            how = f"is in a segment {format_size(kept_bytes)} back in a log that keeps {kept}"
            setting = "retention_size"
        else:
            return None
        cause = f"the oldest message of {topic!r} that {group!r} has not read {how}"
        remedy = f"Let the group catch up, raise `{setting}` under [store], or delete the group"
        return Hazard("unread_near_retention", group, topic, cause, remedy)


def single_disks(view: dict[str, Any]) -> Iterator[Hazard]:
    """From a node's view of the cluster."""
    for group in view["groups"]:
        replicas = [node for node in view["nodes"] if node["group"] == group["name"]]
        current = [node["name"] for node in replicas if node["in_sync"] and node["role"] != "down"]
        if len(current) == 1:
            others = [node["name"] for node in replicas if node["name"] not in current]
            cause = f"the replica group {group['name']} is on one disk, that of {current[0]}"
            remedy = f"Bring {_listed(others)} back in sync" if others else "Add replicas to cluster.toml"
            yield Hazard("single_disk", None, None, cause, remedy)


def _disagreements(group: str, clients: list[Member]) -> Iterator[Hazard]:
    wishes = [
        (client.client_id, {topic: each.normal_form() for topic, each in client.subscriptions.items()})
        for client in clients
        if any(not topic.startswith(RETRY_PREFIX) for topic in client.subscriptions)
    ]
    for topic in sorted({topic for _, topics in wishes for topic in topics}):
        holders = {topics.get(topic): client_id for client_id, topics in wishes}
        if len(holders) > 1 and not topic.startswith(RETRY_PREFIX):
            sides = [
                f"{quoted(client_id)} takes {'nothing' if expression is None else quoted(expression)}"
                for expression, client_id in holders.items()
            ]
            cause = f"members of {group!r} disagree on {quoted(topic)}, so some messages reach none: "
            remedy = "Give every member the same subscriptions, or use one group for each"
            yield Hazard("different_subscriptions", group, topic, cause + _listed(sides), remedy)


def _twins(group: str, clients: list[Member]) -> Iterator[Hazard]:
    addresses: dict[str, list[str]] = {}
    for client in clients:
        addresses.setdefault(client.client_id, []).append(str(Address.unpack(client.caller.born_host)))
    for client_id, places in addresses.items():
        if len(places) > 1:
            cause = (
                f"the members of {group!r} at {_listed(places)} share the client id {quoted(client_id)}, "
                "so they read the same queues and leave others unread"
            )
            yield Hazard("duplicate_client_id", group, None, cause, "Give each its own instance name")


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - MAX_LISTED:,} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more


def _unread(queues: list[Backlog]) -> str:
    count = sum(each.messages for each in queues)
    return f"{count:,} unread {'message' if count == 1 else 'messages'}"


def _duration(milliseconds: int) -> str:
    unit, size_ms = next(
        (u, ms) for u, ms in (("h", 3_600_000), ("min", 60_000), ("s", 0)) if milliseconds >= ms
    )
    return f"{milliseconds / (size_ms or 1000):.1f}".removesuffix(".0") + f" {unit}"
