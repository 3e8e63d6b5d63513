"""Who leads on etcd, and when a value that etcd has lost may be put back. No I/O, no clock.

Safety never rests on who leads: a write passes only if the value is the one that it was decided from.
So a node may take the leader's key long before its holder's lease ends, on the word of the peer links.
These rules only keep two nodes from taking it in turns, and a cut-off node from deposing a healthy master.
"""

from collections.abc import Mapping
from typing import NamedTuple

from kerolox.replication import lineage
from kerolox.replication.controller import membership, timing
from kerolox.replication.controller.decide import View
from kerolox.replication.controller.gossip import EtcdStatus, listing
from kerolox.replication.controller.state import ClusterState

Statuses = Mapping[str, EtcdStatus]  # Of the nodes that answer, this one included.

MINORITY_TICKS = 15  # A node that hears under half of the others leaves them this long to act first.
MAX_TURNS = 5  # Those further back go together. Only one compare passes.


class LeaderKey(NamedTuple):
    """While somebody holds it."""

    holder: str
    heard: bool  # We have heard it lead since it took the key.


def statuses_in(view: View) -> dict[str, EtcdStatus]:
    statuses = {name: gossip.standing.etcd for name, gossip in membership.answers(view).items()}
    return {name: status for name, status in statuses.items() if status}


def without_removed(view: View, state: ClusterState | None) -> View:
    """Nobody waits for a node that was removed, though the file may still list it."""
    if state is None or not state.removed:
        return view
    nodes = view.nodes.items()
    return view._replace(nodes={n: group for n, group in nodes if n not in state.removed or view.answer(n)})


def leader_among(statuses: Statuses) -> str | None:
    leaders = [name for name, status in statuses.items() if status.term]
    return max(leaders, key=lambda name: statuses[name].term, default=None)


def is_half(count: int, view: View) -> bool:
    return 2 * count >= len(view.nodes)


def ticks_before_claim(me: str, key: LeaderKey | None, statuses: Statuses, view: View) -> int | None:
    """How long things must stay as they are before this node claims the leader's key. None: never."""
    doubters = sorted(name for name, status in statuses.items() if not status.content)
    if me not in doubters or not statuses[me].able or statuses[me].term:
        return None
    # In name order. Before the key is first taken, a node may be able and not have said so yet.
    ahead = sum(name < me and (status.able or key is None) for name, status in statuses.items())
    turn = timing.STAGGER_TICKS * min(ahead, MAX_TURNS)
    if key is None or key.holder == me:  # The latter, in an earlier life.
        return turn if is_half(len(statuses), view) else turn + MINORITY_TICKS
    # Of two equal halves only the one that lost its leader acts. The other never hears the new one.
    if not (2 * len(doubters) > len(view.nodes) or (key.heard and is_half(len(doubters), view))):
        return None
    holder = view.sightings.get(key.holder)
    is_gone = key.heard or holder is None or holder.closed
    return turn if is_gone else turn + timing.LEADER_SILENCE_TICKS  # Its first word may be on the way.


def obstacle_to_restoring(me: str, statuses: Statuses, view: View) -> str | None:
    """Any one node may have acted on a value that no other has, so all must say what they hold."""
    ours = statuses[me]
    if missing := sorted(name for name in view.nodes if name not in statuses):
        return f"waiting for {listing(missing)} to answer, before the newest is put back"
    if blind := sorted(name for name, status in statuses.items() if status.found != ours.found):
        return f"waiting for {listing(blind)} to read etcd, before the newest is put back"
    newest = max(sorted(statuses), key=lambda name: statuses[name].held)
    return None if newest == me else f"waiting for {newest} to put the newest back"


def is_ours(state: ClusterState, cluster_id: str | None, directory_id: str) -> bool:
    """A node without a cluster takes one from its peers, or from etcd if it is named there.

    So the empty nodes of a second cluster never mistake the first one's keys for their own.
    """
    if cluster_id is not None:
        return not lineage.are_strangers(state.cluster_id, cluster_id)
    return any(directory_id in group.in_sync.values() for group in state.groups.values())
