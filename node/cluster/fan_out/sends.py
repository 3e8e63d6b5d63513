"""Spread a node's own sends over the replica groups.

Invariant: a send goes to another group only after a refusal that says that nothing was stored.
"""

from kerolox.node.broker.errors import Refusal
from kerolox.node.cluster.replica_groups import ReplicaGroups, Replies, no_master
from kerolox.protocol.codes import UNKNOWN
from kerolox.protocol.frames import Command

MAX_FAILED_GROUPS = 3  # Each may hold a send for over 2 s.

_CLOSED_THERE = "no_permission"


class Spreader:
    def __init__(self, groups: ReplicaGroups) -> None:
        self._groups = groups
        self._turn = 0

    async def send(self, request: Command, group: str | None) -> tuple[str, Command]:
        """Returns the group that stored it, and its answer."""
        groups = self._groups
        if group is not None or not groups.are_several:
            group = groups.own if group is None else groups.require(group)
            return group, await groups.operator.ask(group, request)
        groups.look()
        names = groups.names()
        able = [name for name in names if groups.takes_writes(name)]
        self._turn += 1
        first = self._turn % max(1, len(able))
        replies: Replies[None] = Replies()
        for name in (*able[first:], *able[:first], *(name for name in names if name not in able)):
            try:
                if groups.is_out(name) or len(replies.unreachable) >= MAX_FAILED_GROUPS:
                    raise no_master()
                return name, await groups.operator.ask(name, request)
            except Refusal as refusal:
                replies.add_refusal(name, refusal)
                if refusal.outcome == UNKNOWN or (name in replies.refused and refusal.error != _CLOSED_THERE):
                    raise
        raise replies.refusal()
