"""Many replica groups' controllers in simulated time: `python -m tests.simulation.scale 10 100`.

Controllers, peer links and vote files are the real code. Each node's replica is a stand-in that takes the
role that it is given, and whose log grows at every tick, as under load. CPU is this process's own time
inside each node's turns, so it counts the simulated sockets in place of system calls.
"""

import gc
import sys
import time
from random import Random
from statistics import median
from typing import NamedTuple

import orjson

from kerolox.protocol.address import Address
from kerolox.replication.controller import Controller, Report
from kerolox.replication.controller.state import dump_state
from kerolox.replication.peer.peers import Peers
from kerolox.store.host import Host
from tests.simulation import world as simulated
from tests.simulation.drive import Drive
from tests.simulation.machine import Worker
from tests.simulation.network import Network, NetworkLoop
from tests.simulation.plan import DATA

LATENCY_S = 0.00025
DISK_S = 0.002
TURN_S = 0.00005
LOOK_EVERY_S = 0.01
PATIENCE_S = 20


class TimedLoop(NetworkLoop):
    cpu_s = 0.0

    def _take_turns(self):
        began = time.thread_time()
        super()._take_turns()
        self.cpu_s += time.thread_time() - began


class Node:
    """It is its own `machine` and `process`, as far as a Worker needs them."""

    stalls = ()

    def __init__(self, cluster, name):
        self.name, self.group, self.machine, self._cluster = name, cluster.groups[name], self, cluster
        self.loop = TimedLoop(cluster.world, name, TURN_S, cluster.network, name)
        self.controller = None
        self.loop.create_task(self._run()).add_done_callback(lambda task: task.result())

    def disk_delay_s(self):
        return DISK_S / 2

    async def _run(self):
        cluster, name = self._cluster, self.name
        random = Random(name)
        disk = Drive(random)
        disk.make_directory(DATA)
        host = Host(disk, lambda: int(cluster.world.now * 1000), random, lambda job: Worker(self, job))
        self.peers = peers = Peers(name, name, "scale", cluster.addresses, "secret", host)
        self.controller = Controller(
            peers=peers,
            name=name,
            directory_id=name,
            nodes=cluster.groups,
            segment_size_bytes=2**30,
            path=DATA,
            host=host,
            report=self._report,
            on_state=lambda: self.controller.report_now(),
        )
        await self.controller.load()
        await self.loop.create_server(peers.protocol, *cluster.addresses[name])
        await self.controller.run()

    def read_configuration(self):
        self.peers.set_addresses(self._cluster.addresses)
        self.controller.set_nodes(self._cluster.groups)

    def _report(self):
        state = self.controller.state
        group = state and state.groups.get(self.group)
        log_end = int(self._cluster.world.now * 10) * 2**20 if group else 0
        status = {"role": "master" if group and group.master == self.name else "slave", "confirmed": log_end}
        status |= dict.fromkeys(("epoch", "log_start", "newest_ms", "topics", "disk_free_bytes"), 2**30)
        return Report(
            name=self.name,
            directory_id=self.name,
            group=self.group,
            incarnation=self.name,
            store_address=f"{self.name}:9876",
            last_epoch=group.epoch if group else 0,
            log_end=log_end,
            min_in_sync=2,
            status=status,
        )


class Cluster:
    def __init__(self, groups):
        self.world = simulated.World()
        self.network = Network(self.world, Random(0), latency_s=LATENCY_S, window_bytes=2**22, slice_chance=0)
        self.groups, self.addresses, self.nodes = {}, {}, {}
        self.add_groups(groups)

    def add_groups(self, count):
        first = len(self.groups) // 3
        new = {f"n{g:03}{r}": f"broker-{g:03}" for g in range(first, first + count) for r in "abc"}
        self.groups = self.groups | new
        self.addresses = {name: Address(name, 9886) for name in self.groups}
        for node in self.nodes.values():
            node.loop.call_soon(node.read_configuration)
        for position, name in enumerate(new):  # Within one tick, so that they do not tick together.
            self.world.after(0.1 * position / len(new), self._start, name)
        self.run_for(0.1)

    def _start(self, name):
        self.nodes[name] = Node(self, name)

    @property
    def leader(self):
        leaders = [node for node in self.nodes.values() if node.controller.leader == node.name]
        return leaders[-1] if leaders else None

    @property
    def state(self):
        return self.leader.controller.state

    def run_for(self, seconds):
        self.world.turns = 0  # The bound on turns is for a loop that spins, not for a large cluster.
        self.world.after(seconds, self.world.stop)
        self.world.run()
        assert self.world.violation is None, self.world.violation

    def until_all_know_live_masters(self):
        """Returns how long that took."""
        began, groups = self.world.now, len(set(self.groups.values()))

        def knows(state):
            return state and [each.master in self.nodes for each in state.groups.values()] == [True] * groups

        while not all(node.controller and knows(node.controller.state) for node in self.nodes.values()):
            assert self.world.now < began + PATIENCE_S, "some group has no master"
            self.run_for(LOOK_EVERY_S)
        return self.world.now - began

    def kill(self, *names, silently=False):
        for name in names:
            self.nodes.pop(name).loop.die(silently=silently)
            if silently:
                self.network.dark[name] = True

    def cpu_s(self):
        return {name: node.loop.cpu_s for name, node in self.nodes.items()}


class Figures(NamedTuple):
    nodes: int
    value_bytes: int
    leader_share: float  # Of a core, with no election under way.
    voter_share: float
    other_share: float
    failover_s: float  # Simulated. From the death of one master until every node knows of the next.
    failover_leader_cpu_s: float
    zone_failover_s: float  # The same when a third of the masters lose power together, and the leader.


def run_quietly(scenario, *arguments):
    """No collection lands in a node's time, and the tasks that never end are dropped without a word."""
    gc.disable()
    hook = sys.unraisablehook
    try:
        return scenario(*arguments)
    finally:
        sys.unraisablehook = lambda _: None
        gc.collect()
        gc.collect()
        sys.unraisablehook = hook
        gc.enable()


def measure(groups):
    cluster = Cluster(groups)
    cluster.until_all_know_live_masters()
    cluster.run_for(1.5)
    before = cluster.cpu_s()
    cluster.run_for(1)
    shares = {name: cpu_s - before[name] for name, cpu_s in cluster.cpu_s().items()}
    leader, state = cluster.leader, cluster.state
    assert {group.epoch for group in state.groups.values()} == {1}, "a master was replaced for no reason"

    masters = [group.master for group in state.groups.values()]
    cpu_s = leader.loop.cpu_s
    cluster.kill(masters[-1])
    failover_s = cluster.until_all_know_live_masters()
    cpu_s = leader.loop.cpu_s - cpu_s

    zone = {leader.name, *[name for name in masters[:-1] if name not in state.voters][: groups // 3]}
    cluster.kill(*sorted(zone), silently=True)
    zone_failover_s = cluster.until_all_know_live_masters()
    elections = sum(group.epoch - 1 for group in cluster.state.groups.values())
    assert elections == len({masters[-1], *zone} & {*masters}), "a live master was replaced"
    return Figures(
        len(cluster.groups),
        len(orjson.dumps(dump_state(state))),
        shares[leader.name],
        median(shares[name] for name in state.voters if name != leader.name),
        median(share for name, share in shares.items() if name not in state.voters),
        failover_s,
        cpu_s,
        zone_failover_s,
    )


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or ["10"]):
        shown = (
            f"{name} {value:,.3f}".removesuffix(".000")
            for name, value in run_quietly(measure, count)._asdict().items()
        )
        print(f"groups {count}:", ", ".join(shown), flush=True)
