"""One node's part in the controller: gossip its report, and while it leads, decide and write.

Invariant: a decision is made only from the newest committed value, and the node learns of a
value only once it is committed. Without a quorum nothing changes, so a healthy group keeps serving.
A node that starts decides nothing until it has tried every peer, since one may know of a forced recovery.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from kerolox.protocol.errors import KeroloxError
from kerolox.replication import lineage
from kerolox.replication.controller import membership, timing
from kerolox.replication.controller.decide import View, decide
from kerolox.replication.controller.etcd.gateway import EtcdAccess
from kerolox.replication.controller.etcd.register import EtcdRegister
from kerolox.replication.controller.gossip import EtcdStatus, Gossip, listing
from kerolox.replication.controller.local_copy import LocalCopy
from kerolox.replication.controller.mesh import Mesh
from kerolox.replication.controller.operator import Operator
from kerolox.replication.controller.raft.register import RaftRegister
from kerolox.replication.controller.register import Register
from kerolox.replication.controller.state import ClusterState, Report
from kerolox.replication.controller.vote_file import VoteFile
from kerolox.replication.controller.voters import MAX_VOTERS, first_voters
from kerolox.replication.peer.peers import Peers
from kerolox.store import directory
from kerolox.store.host import Host

log = logging.getLogger("kerolox.controller")


class Controller:
    def __init__(
        self,
        *,
        peers: Peers,
        name: str,
        directory_id: str,
        nodes: Mapping[str, str | None],
        segment_size_bytes: int,
        path: Path,
        host: Host,
        report: Callable[[], Report],
        on_state: Callable[[], None],
        etcd: EtcdAccess | None = None,
    ) -> None:
        """`nodes` gives each configured node's group, and `path` is the data directory."""
        self.state: ClusterState | None = None  # The newest value known to be committed.
        self.leader: str | None = None
        self._peers = peers
        self._name = name
        self._nodes = nodes
        self._path = path
        self._host = host
        self._on_state = on_state
        own_level = directory.FORMAT_VERSION  # A node can handle what its store can read.
        self._report: Callable[[], Report] = lambda: replace(report(), feature_level=own_level)
        self._mesh = Mesh(peers, nodes, first_serial=host.random.getrandbits(62), on_news=self._review_soon)
        file = VoteFile(host.disk, path, name, directory_id, host.random_id(), nodes[name])
        local = LocalCopy(file, segment_size_bytes, own_level, host)
        self._register: Register = (
            EtcdRegister(
                name, directory_id, etcd, local, self._mesh, host, self._view, self._on_register_change
            )
            if etcd
            else RaftRegister(name, local, self._mesh, host, self._view, self._on_register_change)
        )
        self.operator = Operator(peers, self._register, host, self._view, lambda: self._mesh.has_met_peers)
        self._on_etcd = etcd is not None
        self._near_for: object = None  # The value and the nodes from which the near ones were chosen.
        self._leading_ticks = 0
        self._report_due = False
        self._told_etcd: EtcdStatus | None = None
        self._review: asyncio.Handle | None = None
        self._running = False

    @property
    def stored(self) -> ClusterState | None:
        """The newest value on this node, perhaps uncommitted and not yet saved. It confers no role.

        It serves for display, as the address book, and to notice an election that our disk holds up.
        """
        return self._register.stored

    def allows(self, feature_level: int) -> bool:
        """Whether a master may write a kind of record that came with this level."""
        return self.state is not None and self.state.feature_level >= feature_level

    async def load(self) -> None:
        await self._register.load()
        self._peers.cluster_id = self._register.standing.cluster_id

    async def run(self) -> None:
        """Until cancelled. Raises a KeroloxError if the node must stop."""
        self._running = True
        try:
            self._tell()
            self._review_soon()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._register.run())
                tasks.create_task(self._mesh.run(self._register.on_message, self._register.on_closed))
                tasks.create_task(self._keep_ticking())
                tasks.create_task(self.operator.server.run())
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__
        finally:
            self._running = False

    def set_nodes(self, nodes: Mapping[str, str | None], moved: Collection[str] = ()) -> None:
        """The configuration has changed. `moved` have another address."""
        self._nodes = nodes
        self._mesh.set_nodes(nodes, moved)
        self._register.on_nodes()
        self.report_now()

    def waiting_for(self) -> str | None:
        """For people: why there is no cluster, leader or master."""
        if not self._running:
            return "the controller is not running"
        view = self._view()
        reason = self._register.waiting_for(view)
        if reason is None and self.state is not None:
            reason = decide(self.state, view).waiting_for
        if reason and (strangers := self._strangers()):
            return f"{reason} (another cluster's data directory is on {listing(sorted(strangers))})"
        return reason

    def reports(self) -> Mapping[str, Report]:
        """Of the nodes that answer now, this one included."""
        view = self._view()
        answers = {name: report for name in self._nodes if (report := view.answer(name))}
        return answers | {self._name: self._report()}

    def report_now(self) -> None:
        self._report_due = True
        self._review_soon()

    async def step_down(self) -> None:
        """Hand leadership over, and never campaign again. Returns within about half a second."""
        if self._running:
            self._report_due = True
            self._review_now()
        await self._register.step_down()

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(timing.TICK_S)
            self._leading_ticks = self._leading_ticks + 1 if self._register.leader == self._name else 0
            self._mesh.tick()
            self._require_belonging()
            self._register.tick()
            self._report_due = True
            self._review_now()

    def _on_register_change(self) -> None:
        cluster_id = self._register.standing.cluster_id
        if cluster_id != self._peers.cluster_id:
            self._peers.cluster_id = cluster_id
            self._tell()  # Peers must know our cluster before its first entry reaches them.
        self._review_soon()

    def _review_soon(self) -> None:
        if self._running and self._review is None:
            self._review = asyncio.get_running_loop().call_soon(self._review_now)

    def _review_now(self) -> None:
        if self._review is not None:
            self._review.cancel()
            self._review = None
        if not self._running:
            return
        self._give_way_to_a_recovery()
        self._register.observe(self._view())
        self._choose_near()
        self._publish()
        if self._report_due or self._register.standing.etcd != self._told_etcd:
            self._tell()
        if not self._mesh.has_met_peers:
            return
        register = self._register
        if register.writable and register.committed:
            decision = decide(register.committed, self._view())
            if decision.reasons:
                register.write(decision)
        if register.writable or register.stored is None:
            register.maintain(self._view())

    def _choose_near(self) -> None:
        """Only the leader judges silence, and only a voter can lead. On etcd, any node can."""
        stored, nodes = self.stored, self._nodes
        basis = (stored and stored.voters, nodes)
        if self._on_etcd or basis == self._near_for:
            return
        self._near_for = basis
        voters = stored.voters if stored else first_voters(nodes)
        if self._name in voters or len(nodes) <= MAX_VOTERS:
            self._mesh.set_near(nodes)
        else:
            self._mesh.set_near({*voters, *(name for name in nodes if nodes[name] == nodes[self._name])})

    def _give_way_to_a_recovery(self) -> None:
        told = {
            name: each.gossip.standing.cluster_id
            for name, each in self._mesh.sightings.items()
            if each.gossip
        }
        for name, cluster_id in (*self._peers.cluster_ids.items(), *told.items()):
            if cluster_id and lineage.supersedes(cluster_id, self._peers.cluster_id):
                log.warning(
                    "An operator has recovered the cluster by force, says %s. This node gives way.", name
                )
                self._register.give_way(cluster_id)

    def _publish(self) -> None:
        leader, committed = self._register.leader, self._register.committed
        if leader != self.leader:
            self.leader = leader
            if leader is not None and len(self._nodes) > 1:
                log.info("%s leads the controller.", leader)
        if committed is not self.state:
            changed, self.state = committed != self.state, committed
            if changed:
                self._on_state()

    def _tell(self) -> None:
        self._report_due = False
        standing = self._register.standing
        self._told_etcd = standing.etcd
        self._mesh.tell(Gossip(self._report(), standing))

    def _view(self) -> View:
        return View(self._nodes, self._mesh.sightings, self._leading_ticks, max(0, self._host.wall_ms()))

    def _strangers(self) -> dict[str, str]:
        ours = self._peers.cluster_id
        ids = self._peers.cluster_ids
        return {name: id for name, id in ids.items() if id and lineage.are_strangers(ours, id)}

    def _require_belonging(self) -> None:
        ours = self._peers.cluster_id
        strangers = self._strangers()
        if strangers and (others := membership.outvoted(ours, strangers, len(self._nodes))):
            raise KeroloxError(
                f"{self._path} belongs to the cluster {ours}, but {listing(others)} form the cluster "
                f"{strangers[others[0]]}; give this node its own data directory, or an empty one"
            )
        if self.stored is not None:
            return
        size = self._register.standing.segment_size_bytes
        sizes = {
            name: sighting.gossip.standing.segment_size_bytes
            for name, sighting in self._mesh.sightings.items()
            if sighting.gossip
        }
        if others := membership.outvoted(size, sizes, len(self._nodes)):
            raise KeroloxError(
                f"{listing(others)} have segments of {sizes[others[0]]:,} bytes, but this node's have "
                f"{size:,}; set [store] segment_size to match, and start it on a new data directory"
            )
