"""Who is in each consumer group now. Members divide the queues themselves; we tell them when to."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import ANSWER_WITHIN_S, Call, Caller, Handlers, Push
from kerolox.node.broker.errors import Conflict, NotFound, check_name, quoted
from kerolox.node.broker.group_settings import settings_of
from kerolox.node.broker.known_groups import KnownGroups
from kerolox.node.broker.memberships import Membership, Memberships
from kerolox.node.broker.producers import Producer, Producers
from kerolox.node.broker.scopes import GroupRead
from kerolox.node.broker.starts import AskMemberSubscribed, Moment, Starts
from kerolox.node.broker.subscriptions import Heartbeat, Subscription, Unregister
from kerolox.protocol.limits import RETRY_PREFIX, group_name_fault

MEMBER_LIFETIME_S = 120
HEARTBEAT_WITHIN_S = 45  # From a client that is alive.
CHANGES_KEPT_S = 600
MAX_MEMBERSHIPS = 100_000
MAX_PRODUCERS = 200_000  # One for each client, producer group and connection.
MAX_WATCHED_QUEUES = 2**18  # Of one group, whose members may pull light queues of any name.
MAX_SUBSCRIBED_BYTES = 32 * 1024 * 1024  # Of one connection.
SUBSCRIPTION_BYTES = 300  # What one costs, besides its text.


class ListMembers(GroupRead[list[str]]):
    during_takeover = True


class Rebalance(Push[None]):
    group: str


@dataclass(slots=True, eq=False)
class Member(Membership):
    subscriptions: dict[str, Subscription]
    broadcasting: bool
    traits: dict[str, str]
    # Its heartbeats' places in the order of all. One that a node replays proves nothing, and has none.
    first_beat: float = inf
    last_beat: float = -inf
    # Of one that broadcasts: when it subscribed to each topic, and the queues in which it has a place.
    starts: dict[str, Moment] = field(default_factory=dict)
    placed: set[tuple[str, int]] = field(default_factory=set)

    def lacks_place(self, topic: str, queue_id: int) -> bool:
        has_room = len(self.placed) < MAX_WATCHED_QUEUES
        return has_room and topic in self.starts and (topic, queue_id) not in self.placed

    def place(self, topic: str, queue_id: int) -> None:
        if self.lacks_place(topic, queue_id):
            self.placed.add((topic, queue_id))

    def lives_beside(self, newer: "Member", now: float) -> bool:
        """Each has spoken since the other began. A client that has reconnected is silent on its old link."""
        take_turns = min(self.last_beat, newer.last_beat) > max(self.first_beat, newer.first_beat)
        return take_turns and self.expires_at - MEMBER_LIFETIME_S + HEARTBEAT_WITHIN_S > now


class Groups:
    def __init__(
        self, appender: Appender, known_groups: KnownGroups, producers: Producers, starts: Starts
    ) -> None:
        self._starts = starts
        self._appender = appender
        self._known = known_groups
        self._producers = producers
        self._members: Memberships[Member] = Memberships()
        self.members_of = self._members.members_of  # One for each client and connection.
        self._subscribed_bytes: Counter[Caller] = Counter()
        self._broadcasting: set[str] = set()  # Groups with members, of which one does or did so.
        self._beats = 0
        self._loop = asyncio.get_running_loop()
        self._began_at = self._loop.time()
        self._changed_at: dict[str, float] = {}
        # For each group that has members, who last pulled each queue, and until when that pull counts.
        self._pulled: dict[str, dict[tuple[str, int], tuple[Caller, float]]] = {}
        self.handlers: Handlers = {
            Heartbeat: self._heartbeat,
            Unregister: self._leave,
            ListMembers: self._list,
            AskMemberSubscribed: self._tell_start,
        }

    def _heartbeat(self, beat: Heartbeat, call: Call) -> None:
        """A group for which there is no room is refused only after the others have been renewed."""
        expires_at = call.deadline + MEMBER_LIFETIME_S
        client = (call.caller, beat.client_id, expires_at, beat.language, beat.version, beat.user)
        no_room: tuple[str, str, str] | None = None  # The exception itself would keep this frame alive.
        if beat.ends_the_rest:
            self._producers.remove(self._producers.others(call.caller, beat.client_id, beat.producer_groups))
            self._remove(self._members.others(call.caller, beat.client_id, beat.consumers))
        for group in beat.producer_groups:
            try:
                self._producers.check_room(call.caller, beat.client_id, group, MAX_PRODUCERS, "producers")
                self._producers.put(Producer(group, *client, beat.writer))
            except Conflict as refusal:
                no_room = refusal.error, refusal.cause, refusal.remedy
        for group, consumer in beat.consumers.items():
            try:
                self._join(Member(group, *client, *consumer), beat.keeps_subscriptions, call.one_way)
            except Conflict as refusal:
                no_room = refusal.error, refusal.cause, refusal.remedy
        if no_room:
            raise Conflict(*no_room)

    def _join(self, member: Member, keeps_subscriptions: bool, is_replay: bool) -> None:
        group, old = member.group, self._members.through(member.caller, member.group).get(member.client_id)
        if old and keeps_subscriptions:
            member.subscriptions = old.subscriptions
        self._make_room(member, old)
        self._members.put(member)
        self._pulled.setdefault(group, {})
        if member.broadcasting:
            self._broadcasting.add(group)
            known = old.starts if old else {}
            member.starts = {
                topic: known.get(topic) or self._starts.now(topic) for topic in member.subscriptions
            }
            if old and known.keys() <= member.starts.keys():
                member.placed = old.placed
            elif old:
                member.placed = {queue for queue in old.placed if queue[0] in member.starts}
        if not is_replay:
            member.last_beat = self._beats = self._beats + 1
            member.first_beat = min(old.first_beat if old else inf, member.last_beat)
        if old is None or old.subscriptions.keys() != member.subscriptions.keys():
            self._notify(group)
        elif (old.subscriptions, old.broadcasting) != (member.subscriptions, member.broadcasting):
            self._known.note_members(group, self.members_of(group))

    def _leave(self, request: Unregister, call: Call) -> None:
        self._producers.remove(
            self._producers.of_client(request.client_id, request.user, request.producer_group)
        )
        self._remove(self._members.of_client(request.client_id, request.user, request.consumer_group))

    def _list(self, request: ListMembers, call: Call) -> list[str]:
        check_name(group_name_fault(request.group))
        if not (members := self.members_of(request.group)):
            cause = f"the group {quoted(request.group)} has no members"
            raise NotFound("no_members", cause, "Send a heartbeat first")
        return sorted({member.client_id for member in members})

    def _tell_start(self, request: AskMemberSubscribed, call: Call) -> int | None:
        members = self._members.by_client.get(request.client_id, ())
        moments = (each.starts.get(request.topic) for each in members if each.group == request.group)
        return min((moment.time_ms for moment in moments if moment and moment.time_ms), default=None)

    def broadcaster_to_place(self, caller: Caller, topic: str, queue_id: int) -> Member | None:
        """The member that asks for a queue's end in order to start there, if the caller has one."""
        members = self._members.by_caller.get(caller, ())
        return next((each for each in members if each.lacks_place(topic, queue_id)), None)

    def subscription(self, caller: Caller, group: str, topic: str) -> Subscription | None:
        """The caller's own, if it has one: another member's filter could skip what this one wants."""
        members = [
            each for each in self._members.through(caller, group).values() if topic in each.subscriptions
        ]
        members = members or [each for each in self.members_of(group) if topic in each.subscriptions]
        return max((each.subscriptions[topic] for each in members), key=attrgetter("version"), default=None)

    def broadcasts(self, caller: Caller, group: str) -> bool:
        return any(member.broadcasting for member in self._members.through(caller, group).values())

    def carried_over(self, caller: Caller) -> list[Member]:
        """Its members that this master knows only from a node's replay, in the moments after a takeover."""
        is_fresh = self._loop.time() < self._began_at + 2 * ANSWER_WITHIN_S
        members = self._members.by_caller.get(caller, ()) if is_fresh else ()
        return [each for each in members if each.first_beat == inf]

    def has_members(self, group: str) -> bool:
        return group in self._members.by_group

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
        if group in self._broadcasting:
            for member in self._members.through(caller, group).values():
                member.place(*queue)
        pulled = self._pulled.get(group)
        if pulled is None or (len(pulled) >= MAX_WATCHED_QUEUES and queue not in pulled):
            return
        if not queue[0].startswith(RETRY_PREFIX) or queue[0] == RETRY_PREFIX + group:
            pulled[queue] = (caller, until)

    def is_pulled(self, group: str, queue: tuple[str, int], since: float) -> bool:
        caller, until = self._pulled.get(group, {}).get(queue, (None, -inf))
        return until > since and (until < inf or caller in self._members.by_group[group])

    def reader_of(self, group: str, queue: tuple[str, int]) -> str | None:
        if not self.is_pulled(group, queue, self._loop.time() - HEARTBEAT_WITHIN_S):
            return None
        return next(iter(self._members.through(self._pulled[group][queue][0], group)), None)

    def forget(self, caller: Caller) -> None:
        self._producers.remove(list(self._producers.by_caller.get(caller, ())))
        self._remove(list(self._members.by_caller.get(caller, ())))

    def expire(self, now: float) -> None:
        self._changed_at = {group: at for group, at in self._changed_at.items() if at > now - CHANGES_KEPT_S}
        self._producers.remove(self._producers.expired(now))
        self._remove(self._members.expired(now))

    def _make_room(self, member: Member, old: Member | None) -> None:
        self._members.check_room(member.caller, member.client_id, member.group, MAX_MEMBERSHIPS, "consumers")
        size = self._subscribed_bytes[member.caller] + _size_bytes(member.subscriptions)
        size -= _size_bytes(old.subscriptions) if old else 0
        if size > MAX_SUBSCRIBED_BYTES:
            cause = f"this connection's subscriptions would take over {MAX_SUBSCRIBED_BYTES:,} bytes"
            raise Conflict("too_many_consumers", cause, "Stop some")
        self._subscribed_bytes[member.caller] = size

    def _remove(self, leavers: list[Member]) -> None:
        self._members.remove(leavers)
        for member in leavers:
            self._subscribed_bytes[member.caller] -= _size_bytes(member.subscriptions)
            if member.caller not in self._members.by_caller:
                del self._subscribed_bytes[member.caller]
        for group in dict.fromkeys(member.group for member in leavers):
            if not self.has_members(group):
                del self._pulled[group]
                self._broadcasting.discard(group)
            self._notify(group)

    def _notify(self, group: str) -> None:
        if group in self._changed_at or len(self._changed_at) < 2 * MAX_MEMBERSHIPS:
            self._changed_at[group] = self._loop.time()
        self._known.note_members(group, self.members_of(group))
        if settings_of(self._appender.known_state(), group)["notifyConsumerIdsChangedEnable"]:
            for caller in list(self._members.by_group.get(group, ())):
                if not caller.congested:  # It rebalances by its own timer too, so a notice may be dropped.
                    caller.tell(Rebalance(group))


def _size_bytes(subscriptions: dict[str, Subscription]) -> int:
    return sum(
        len(topic) + len(each.expression) + len(each.kind) + SUBSCRIPTION_BYTES
        for topic, each in subscriptions.items()
    )
