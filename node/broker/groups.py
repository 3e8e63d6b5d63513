"""Who is in each consumer group now. Members divide the queues themselves; we tell them when to do it again.

This lives in the master's memory alone. Clients repeat it every 30 s, and nodes replay it at a failover.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import orjson

from kerolox.node.broker.call import Call, Caller
from kerolox.node.broker.errors import Refusal, quoted
from kerolox.node.broker.producers import Producers
from kerolox.node.remoting.heartbeats import Subscription, parse_heartbeat
from kerolox.protocol.codes import RequestCode, ResponseCode
from kerolox.protocol.frames import ONE_WAY, Command
from kerolox.protocol.limits import RETRY_PREFIX

MEMBER_LIFETIME_S = 120
HEARTBEAT_WITHIN_S = 45  # From a client that is alive.
CHANGES_KEPT_S = 600
MAX_MEMBERSHIPS = 100_000
MAX_WATCHED_QUEUES = 2**18  # Of one group, whose members may pull light queues of any name.
MAX_SUBSCRIBED_BYTES = 32 * 1024 * 1024  # Of one connection.
SUBSCRIPTION_BYTES = 300  # What one costs, besides its text.


@dataclass(slots=True)
class Member:
    client_id: str
    caller: Caller
    subscriptions: dict[str, Subscription]
    broadcasting: bool
    expires_at: float
    language: str
    version: int
    manner: dict[str, str]
    # Its heartbeats' places in the order of all. One that a node replays proves nothing, and has none.
    first_beat: float = inf
    last_beat: float = -inf

    def lives_beside(self, newer: "Member", now: float) -> bool:
        """Each has spoken since the other began. A client that has reconnected is silent on its old link."""
        take_turns = min(self.last_beat, newer.last_beat) > max(self.first_beat, newer.first_beat)
        return take_turns and self.expires_at - MEMBER_LIFETIME_S + HEARTBEAT_WITHIN_S > now


class Groups:
    def __init__(self, producers: Producers, wants_notices: Callable[[str], bool]) -> None:
        self._producers = producers
        self._wants_notices = wants_notices
        # One client may reach us over several connections, and is a member until the last one ends.
        self._groups: dict[str, dict[Caller, dict[str, Member]]] = {}
        self._joined: dict[Caller, dict[str, None]] = {}  # Each connection's groups, in a fixed order.
        self._subscribed_bytes: Counter[Caller] = Counter()
        self._count = 0
        self._beats = 0
        self._loop = asyncio.get_running_loop()
        self._began_at = self._loop.time()
        self._changed_at: dict[str, float] = {}
        # For each group that has members, who last pulled each queue, and until when that pull counts.
        self._pulled: dict[str, dict[tuple[str, int], tuple[Caller, float]]] = {}
        self.on_change: Callable[[str], None] = lambda group: None  # Its members or their subscriptions.

    def heartbeat(self, call: Call) -> None:
        beat, request, caller = parse_heartbeat(call.request.body), call.request, call.caller
        client_id, groups = beat.client_id, beat.groups
        new = [group for group in groups if client_id not in self._groups.get(group, {}).get(caller, {})]
        if self._count + len(new) > MAX_MEMBERSHIPS:
            cause = f"there are already {self._count:,} consumers"
            raise Refusal(ResponseCode.NO_PERMISSION, "too_many_consumers", cause, "Stop some")
        self._producers.note(call, beat)
        self._make_room(caller, client_id, groups)
        self._count += len(new)
        call.answer()
        for group, subscriptions in groups.items():
            members = self._groups.setdefault(group, {}).setdefault(caller, {})
            self._joined.setdefault(caller, {})[group] = None
            old = members.get(client_id)
            self._pulled.setdefault(group, {})
            member = members[client_id] = Member(
                client_id,
                caller,
                subscriptions,
                group in beat.broadcasting,
                call.deadline + MEMBER_LIFETIME_S,
                request.language,
                request.version,
                beat.manners[group],
            )
            if not call.request.flag & ONE_WAY:
                member.last_beat = self._beats = self._beats + 1
                member.first_beat = min(old.first_beat if old else inf, member.last_beat)
            if old is None or old.subscriptions.keys() != subscriptions.keys():
                self._notify(group)
            elif (old.subscriptions, old.broadcasting) != (subscriptions, member.broadcasting):
                self.on_change(group)

    def leave(self, call: Call) -> None:
        client_id, group = call.text("clientID"), call.request.fields.get("consumerGroup", "")
        call.answer()
        self._producers.leave(client_id, call.request.fields.get("producerGroup", ""))
        self._remove(group, [(caller, client_id) for caller in self._groups.get(group, ())])

    def members(self, call: Call) -> None:
        group = call.text("consumerGroup")
        client_ids = {client_id for members in self._groups.get(group, {}).values() for client_id in members}
        if not client_ids:
            cause = f"the group {quoted(group)} has no members"
            raise Refusal(ResponseCode.SYSTEM_ERROR, "no_members", cause, "Send a heartbeat first")
        call.answer(body=orjson.dumps({"consumerIdList": sorted(client_ids)}))

    def subscription(self, caller: Caller, group: str, topic: str) -> Subscription | None:
        """The caller's own, if it has one: another member's filter could skip what this one wants."""
        connections = self._groups.get(group, {})
        for candidates in ([connections.get(caller, {})], connections.values()):
            known = [
                member.subscriptions[topic]
                for members in candidates
                for member in members.values()
                if topic in member.subscriptions
            ]
            if known:
                return max(known, key=lambda subscription: subscription.version)
        return None

    def broadcasts(self, caller: Caller, group: str) -> bool:
        return any(member.broadcasting for member in self._groups.get(group, {}).get(caller, {}).values())

    def names(self) -> list[str]:
        return list(self._groups)

    def has_members(self, group: str) -> bool:
        return group in self._groups

    def members_of(self, group: str) -> list[Member]:
        """One for each client and connection."""
        return [member for members in self._groups.get(group, {}).values() for member in members.values()]

    def clients_of(self, group: str) -> list[Member]:
        """Without the connections that clients have left behind. So an id that repeats is two clients'."""
        members = sorted(self.members_of(group), key=lambda member: (member.client_id, member.last_beat))
        newest, now = {member.client_id: member for member in members}, self._loop.time()
        return [m for m in members if m is newest[m.client_id] or m.lives_beside(newest[m.client_id], now)]

    def changed_at(self, group: str) -> float:
        """When its queues were last divided anew, or some time long ago."""
        return self._changed_at.get(group, self._began_at)

    def note_pull(self, caller: Caller, group: str, queue: tuple[str, int], until: float) -> None:
        """`until` is infinite once it has been given messages: it may take any time to ask for more."""
        pulled = self._pulled.get(group)
        if pulled is None or (len(pulled) >= MAX_WATCHED_QUEUES and queue not in pulled):
            return
        if not queue[0].startswith(RETRY_PREFIX) or queue[0] == RETRY_PREFIX + group:
            pulled[queue] = (caller, until)

    def is_pulled(self, group: str, queue: tuple[str, int], since: float) -> bool:
        caller, until = self._pulled.get(group, {}).get(queue, (None, -inf))
        return until > since and (until < inf or caller in self._groups[group])

    def reader_of(self, group: str, queue: tuple[str, int]) -> str | None:
        if not self.is_pulled(group, queue, self._loop.time() - HEARTBEAT_WITHIN_S):
            return None
        return next(iter(self._groups[group].get(self._pulled[group][queue][0], ())), None)

    def forget(self, caller: Caller) -> None:
        self._producers.forget(caller)
        for group in list(self._joined.get(caller, ())):
            self._remove(group, [(caller, client_id) for client_id in self._groups[group][caller]])

    def expire(self, now: float) -> None:
        self._producers.expire(now)
        self._changed_at = {group: at for group, at in self._changed_at.items() if at > now - CHANGES_KEPT_S}
        for group, connections in list(self._groups.items()):
            silent = [
                (caller, client_id)
                for caller, members in connections.items()
                for client_id, member in members.items()
                if member.expires_at <= now
            ]
            self._remove(group, silent)

    def _make_room(self, caller: Caller, client_id: str, groups: dict[str, dict[str, Subscription]]) -> None:
        size = self._subscribed_bytes[caller]
        for group, subscriptions in groups.items():
            old = self._groups.get(group, {}).get(caller, {}).get(client_id)
            size += _size_bytes(subscriptions) - (_size_bytes(old.subscriptions) if old else 0)
        if size > MAX_SUBSCRIBED_BYTES:
            cause = f"this connection's subscriptions would take over {MAX_SUBSCRIBED_BYTES:,} bytes"
            raise Refusal(ResponseCode.NO_PERMISSION, "too_many_consumers", cause, "Stop some")
        if groups:
            self._subscribed_bytes[caller] = size

    def _remove(self, group: str, leavers: list[tuple[Caller, str]]) -> None:
        count_before = self._count
        for caller, client_id in leavers:
            connections = self._groups[group]
            if member := connections[caller].pop(client_id, None):
                self._count -= 1
                self._subscribed_bytes[caller] -= _size_bytes(member.subscriptions)
            if not connections[caller]:
                del connections[caller], self._joined[caller][group]
                if not self._joined[caller]:
                    del self._joined[caller], self._subscribed_bytes[caller]
                if not connections:
                    del self._groups[group], self._pulled[group]
        if self._count != count_before:
            self._notify(group)

    def _notify(self, group: str) -> None:
        if group in self._changed_at or len(self._changed_at) < 2 * MAX_MEMBERSHIPS:
            self._changed_at[group] = self._loop.time()
        self.on_change(group)
        notice = Command(RequestCode.NOTIFY_CONSUMER_IDS_CHANGED, {"consumerGroup": group}, flag=ONE_WAY)
        for caller in self._groups.get(group, ()) if self._wants_notices(group) else ():
            if not caller.congested:  # It rebalances by its own timer too, so a notice may be dropped.
                caller.send(notice)


def _size_bytes(subscriptions: dict[str, Subscription]) -> int:
    return sum(
        len(topic) + len(each.expression) + len(each.kind) + SUBSCRIPTION_BYTES
        for topic, each in subscriptions.items()
    )
