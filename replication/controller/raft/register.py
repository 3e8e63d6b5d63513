"""The register on embedded Raft: performs the core's effects on the vote file and the control links.

Invariants: one save is in flight at a time, and the core hears of it only once it is durable.
A forced recovery starts a new Raft under a new cluster id, and no message passes between the two.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing

from kerolox.protocol.errors import KeroloxError, ProtocolError
from kerolox.replication import lineage
from kerolox.replication.controller import membership
from kerolox.replication.controller.decide import Decision, View
from kerolox.replication.controller.gossip import Standing
from kerolox.replication.controller.local_copy import LocalCopy
from kerolox.replication.controller.mesh import Mesh
from kerolox.replication.controller.raft import messages
from kerolox.replication.controller.raft.core import Effects, Raft
from kerolox.replication.controller.raft.messages import Append, Relay
from kerolox.replication.controller.state import ClusterState, Entry, HardState, Tip
from kerolox.replication.controller.timing import HAND_OVER_S
from kerolox.replication.controller.voters import Voter
from kerolox.replication.tasks import wait_until
from kerolox.store.host import Host, Worker


class RaftRegister:
    _raft: Raft

    def __init__(
        self,
        name: str,
        local: LocalCopy,
        mesh: Mesh,
        host: Host,
        view: Callable[[], View],
        on_change: Callable[[], None],
    ) -> None:
        self._on_change = on_change
        self._name = name
        self._local = local
        self._mesh = mesh
        self._host = host
        self._view = view
        self._raft = Raft(Voter(name, local.voter_id), self._peers, HardState())
        self._wake = asyncio.Event()
        self._failure: KeroloxError | None = None
        self._recovery: Decision | None = None  # Until it is saved.
        self._shown: tuple[object, ...] = ()

    @property
    def _peers(self) -> list[str]:
        return [peer for peer in self._mesh.sightings if peer != self._name]

    @property
    def standing(self) -> Standing:
        return self._local.standing(self._raft.hard, self.leader)

    @property
    def stored(self) -> ClusterState | None:
        return self._raft.hard.entry.state if self._raft.hard.entry else None

    @property
    def committed(self) -> ClusterState | None:
        return self._raft.committed.state if self._raft.committed else None

    @property
    def leader(self) -> str | None:
        return self._raft.leader

    @property
    def writable(self) -> bool:
        return self._raft.writable

    async def load(self) -> None:
        hard = await self._local.load(votes_with_others=bool(self._peers))
        self._raft = Raft(Voter(self._name, self._local.voter_id), self._peers, hard)

    async def run(self) -> None:
        with closing(self._host.new_worker("controller")) as worker:
            if not self._raft.leading and not self._peers:
                self._perform(self._raft.start())
            while self._failure is None:
                if self._recovery:
                    await self._start_recovered(worker, self._recovery)
                elif self._raft.saved is self._raft.hard:
                    self._wake.clear()
                    await self._wake.wait()
                else:
                    raft, hard = self._raft, self._raft.hard
                    if await self._local.save(worker, hard) and raft is self._raft:
                        self._perform(raft.on_saved(hard))
            raise self._failure

    def tick(self) -> None:
        raft, stored = self._raft, self.stored
        if len(raft.voters) == 1 and not raft.leading and not self._mesh.has_met_peers:
            return  # It could elect itself, but may be about to hear that its directory is out of place.
        if stored and raft.leader is None and len(raft.voters) == 2 and not raft.retired:
            decision = membership.outlive_partner(stored, self._view(), self._name)
            if decision.reasons:
                self._local.decision = decision
                self._perform(raft.go_on_alone(decision.state))
        self._perform(raft.tick())

    def observe(self, view: View) -> None:
        """Raft goes by its own messages."""

    def write(self, decision: Decision) -> None:
        self._local.decision = decision
        self._perform(self._raft.write(decision.state))

    def on_nodes(self) -> None:
        self._raft.set_peers(self._peers)

    def obstacle_to_recovery(self) -> str | None:
        return None

    def recover(self, decision: Decision) -> None:
        self._recovery = decision
        self._wake.set()

    async def _start_recovered(self, worker: Worker, recovery: Decision) -> None:
        """The others drop their values when they hear the new id, so first ours must be safe."""
        hard = HardState(entry=Entry(Tip(0, 1), recovery.state))
        if await self._local.save(worker, hard):
            self._local.decision, self._recovery = recovery, None
            self._start_afresh(hard)
            self._perform(self._raft.start())

    def give_way(self, cluster_id: str) -> None:
        self._local.given_way_to = cluster_id
        self._start_afresh(HardState())
        self._raft.hard = HardState()  # The same, but not yet saved.
        self._wake.set()

    def _start_afresh(self, saved: HardState) -> None:
        old, self._raft = self._raft, Raft(self._raft.me, self._peers, saved)
        self._raft.retired = old.retired
        self._shown = ()
        self._on_change()

    def maintain(self, view: View) -> None:
        stored = self.stored
        if (
            stored is None
            and membership.founder(view) == self._name
            and not self._local.obstacle_to_founding(view)
        ):
            self._local.decision = decision = membership.found(view, self._host.random_id())
            self._perform(self._raft.found(decision.state))
        elif stored is not None and self.writable:
            decision = membership.change_voters(stored, view, self._raft.is_current)
            if decision.reasons:
                self.write(decision)

    def waiting_for(self, view: View) -> str | None:
        stored = self.stored
        if stored is None and lineage.recoveries(self.standing.cluster_id or ""):
            return "the cluster was recovered by force, and its voters have yet to admit this node"
        if stored is None:
            return (
                self._local.obstacle_to_founding(view)
                or f"waiting for {membership.founder(view)} to form the cluster"
            )
        if self.leader is None:
            return membership.obstacle_to_leading(stored, view)
        return None if self.committed else f"waiting for the controller's leader, {self.leader}, to commit"

    async def step_down(self) -> None:
        self._raft.retired = True
        if self._raft.leading and self._raft.voters.keys() != {self._name}:
            await wait_until(lambda: self.writable or not self._raft.leading, HAND_OVER_S)
            self._perform(self._raft.resign())
            await wait_until(lambda: self.leader is not None and self.committed is self.stored, HAND_OVER_S)

    def on_message(self, name: str, standing: Standing, payload: bytes) -> None:
        message = messages.decode(payload)
        ours, theirs = self.standing.cluster_id, standing.cluster_id
        if ours and theirs and ours != theirs:
            return  # One of us has yet to give way.
        if not ours and theirs and not membership.may_join(theirs, self._view(), self._mesh.running_ticks):
            return
        if isinstance(message, Append | Relay) and message.entry:
            if message.entry.state.cluster_id != theirs:
                raise ProtocolError("it sent the value of a cluster that it does not belong to")
            if failure := self._local.mismatch(message.entry.state):
                self._failure = failure
                self._wake.set()
                return
        self._perform(self._raft.step(Voter(name, standing.voter_id), message))

    def on_closed(self, name: str, closed: bool) -> None:
        if closed:
            self._perform(self._raft.on_peer_lost(name))
        else:
            self._raft.on_peer_found(name)

    def _perform(self, effects: Effects) -> None:
        if effects.persist:
            self._wake.set()
        previous, payload = None, b""
        for name, message in effects.send:
            if message != previous:  # A new entry goes to every node, and is encoded once.
                previous, payload = message, messages.encode(message)
            self._mesh.send(name, payload)
        raft = self._raft
        shown = (raft.leader, raft.hard.tip, raft.committed and raft.committed.tip)
        if shown != self._shown:
            self._shown = shown
            self._local.log_commit(self.committed)
            self._on_change()
