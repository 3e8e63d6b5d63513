"""Real nodes on real sockets and files, inside the test's process, so that a test can hold an fsync still."""

import asyncio
import threading
from contextlib import asynccontextmanager
from dataclasses import replace

from kerolox.node.config.model import ClusterConfig, NodeConfig
from kerolox.node.node import Node
from kerolox.protocol.address import Address
from kerolox.store import StoreSettings
from kerolox.store.disk import Disk
from kerolox.store.host import Host
from kerolox.testing.ports import Ports
from tests.node.wire import Wire, eventually

GROUP = "broker-a"
SMALL_STORE = StoreSettings(
    segment_size_bytes=2**20, index_slots=1000, index_entries=4000, retention_interval_ms=100
)


class GatedDisk(Disk):
    """The log's fsyncs wait while `gate` is clear."""

    def __init__(self):
        self.gate = threading.Event()
        self.gate.set()
        self.full = False

    def new_aio(self, on_done):
        return None

    def open(self, path, *, create=False):
        file = super().open(path, create=create)
        if path.parent.name == "commitlog":
            sync = file.sync
            file.sync = lambda: self.gate.wait() and sync()
        return file

    def free_bytes(self, path):
        return 4 * 2**20 if self.full else super().free_bytes(path)


class Cluster:
    def __init__(self, folder, ports, names, witnesses, host, settings):
        self._ports = ports
        configs = {
            name: NodeConfig(
                name,
                None if name in witnesses else GROUP,
                *(Address(host, ports.take(host)) for _ in range(3)),
                folder / name,
            )
            for name in names + witnesses
        }
        self.config = ClusterConfig("demo", configs, **{"store": SMALL_STORE} | settings)
        self.disks = {name: GatedDisk() for name in configs}
        self.nodes, self.tasks, self._wires = {}, {}, []

    async def start(self, *names):
        for name in names:
            self.nodes[name] = Node(self.config, name, Host(disk=self.disks[name]))
            self.tasks[name] = asyncio.create_task(self.nodes[name].run())
        await eventually(lambda: all(self.nodes[n].started.is_set() or self.tasks[n].done() for n in names))

    async def kill(self, *names):
        """End nodes with no goodbye to their peers."""
        tasks = [self.tasks.pop(name) for name in names]
        for name, task in zip(names, tasks, strict=True):
            if member := self.nodes.pop(name).member:
                member.peers.close()
            task.cancel()
            self.disks[name].gate.set()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            assert isinstance(outcome, asyncio.CancelledError), outcome

    async def stop(self, name):
        self.nodes.pop(name).stop()
        await self.tasks.pop(name)

    def move_client_port(self, name):
        old = self.config.nodes[name]
        new = replace(old, client=Address(old.client.host, self._ports.take(old.client.host)))
        self.config = replace(self.config, nodes={**self.config.nodes, name: new})

    def store(self, name):
        return self.nodes[name].store

    def group(self, name):
        return self.nodes[name].cluster_view()["groups"][0]

    async def master(self, other_than=None):
        def ready():
            leading = [
                name for name, node in self.nodes.items() if node.member and node.member.replica.master
            ]
            return next((n for n in leading if n != other_than and not self.nodes[n].unready_reason()), None)

        return await eventually(ready)

    async def roles(self):
        """The master, then the slaves, once every running replica is in sync."""
        master = await self.master()
        replicas = sorted(name for name in self.nodes if self.config.nodes[name].group)
        await eventually(lambda: all(node.unready_reason() is None for node in self.nodes.values()))
        await eventually(lambda: self.group(master)["in_sync"] == replicas)
        return [master, *(name for name in replicas if name != master)]

    async def wire(self, name):
        self._wires.append(await Wire.open(self.config.nodes[name].client))
        return self._wires[-1]

    def log_bytes(self, name):
        store = self.store(name)
        segments = sorted((store.path / "commitlog").iterdir())
        log = b"".join(path.read_bytes() for path in segments if int(path.name) >= store.log_start)
        return store.log_start, log[: store.log_end - store.log_start]


@asynccontextmanager
async def running(folder, names="a", witnesses="", host="127.0.0.1", **settings):
    ports = Ports()
    cluster = Cluster(folder, ports, names, witnesses, host, settings)
    try:
        await cluster.start(*names, *witnesses)
        await cluster.roles()
        yield cluster
    finally:
        for wire in cluster._wires:
            wire.connection.close()
        await cluster.kill(*cluster.nodes)
        ports.release()
