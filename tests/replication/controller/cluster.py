"""Controllers on real loopback sockets and real files, each with a stand-in for the rest of a node.

Every node reaches each other one through its own relay, which a test can stall or refuse.
"""

import asyncio
import errno
import shutil
import threading
from contextlib import suppress

from msgspec.structs import replace

from kerolox.protocol.address import Address
from kerolox.replication.controller import Controller, Report
from kerolox.replication.peer.peers import Peers
from kerolox.store.disk import Disk
from kerolox.store.host import Host

GROUP = "broker-a"
SEGMENT_BYTES = 2**20


async def until(condition, timeout_s=15):
    async with asyncio.timeout(timeout_s):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


class FaultyDisk(Disk):
    def __init__(self):
        self.working = threading.Event()
        self.working.set()
        self.error = None
        self.renames = 0

    def rename(self, source, target):
        self.working.wait()
        if self.error:
            raise OSError(self.error, errno.errorcode[self.error])
        self.renames += 1
        super().rename(source, target)


class Relay:
    """One direction's proxy. Connections that were open during a stall stay dead, as after silent drops."""

    def __init__(self, target):
        self.target = target
        self.stalled = self.refusing = False
        self.accepted = 0
        self._dead = set()
        self._writers = set()
        self._tasks = set()

    async def open(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address = Address(*self._server.sockets[0].getsockname())

    def stall(self):
        self.stalled = True
        self._dead |= self._writers

    def refuse(self):
        self.refusing = True
        for writer in self._writers:
            writer.transport.abort()

    def heal(self):
        self.stalled = self.refusing = False

    async def close(self):
        self._server.close()
        self.refuse()
        await asyncio.gather(*self._tasks)

    async def _serve(self, reader, writer):
        self.accepted += 1
        self._tasks.add(task := asyncio.current_task())
        writers = {writer}
        with suppress(OSError):
            if self.target.address and not self.refusing:
                far_reader, far_writer = await asyncio.open_connection(*self.target.address)
                writers.add(far_writer)
                self._writers |= writers
                if self.stalled:
                    self._dead |= writers
                if not self.refusing:
                    await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
        for each in writers:
            each.close()
        self._writers -= writers
        self._tasks.discard(task)

    async def _pump(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if writer not in self._dead and not writer.is_closing():
                    writer.write(data)
        if writer not in self._dead:
            writer.close()


class Node:
    def __init__(self, cluster, name, group):
        self.cluster, self.name, self.group = cluster, name, group
        self.path = cluster.root / name
        self.disk = FaultyDisk()
        self.etcd = cluster.etcd
        self.address = self.task = None
        self.segment_size_bytes = SEGMENT_BYTES
        self.starts = self.wipes = 0
        self.says = {}
        self.states = []

    @property
    def directory_id(self):
        return f"{self.cluster.root.name}-{self.name}-directory-{self.wipes}"

    @property
    def group_state(self):
        return self.controller.state and self.controller.state.groups.get(self.group or GROUP)

    def report(self):
        plain = Report(
            name=self.name,
            directory_id=self.directory_id,
            group=self.group,
            incarnation=f"{self.name}-{self.starts}",
            store_address=f"{self.name}:9876",
            last_epoch=0,
            log_end=0,
            min_in_sync=self.cluster.min_in_sync,
        )
        return replace(plain, **self.says)

    def say(self, **fields):
        self.says |= fields
        self.controller.report_now()

    async def start(self, configured=None):
        cluster = self.cluster
        configured = configured or list(cluster.nodes)
        self.path.mkdir(parents=True, exist_ok=True)
        self.starts += 1
        host = Host(disk=self.disk)
        addresses = {
            name: cluster.relays[self.name, name].address for name in configured if name != self.name
        }
        self.peers = Peers(self.name, self.directory_id, "test", addresses, "secret", host)
        self.controller = Controller(
            peers=self.peers,
            name=self.name,
            directory_id=self.directory_id,
            nodes={name: cluster[name].group for name in configured},
            segment_size_bytes=self.segment_size_bytes,
            path=self.path,
            host=host,
            report=self.report,
            on_state=lambda: self.states.append(self.controller.state),
            etcd=self.etcd,
        )
        await self.controller.load()
        self._server = await asyncio.get_running_loop().create_server(self.peers.protocol, "127.0.0.1", 0)
        self.address = Address(*self._server.sockets[0].getsockname())
        self.task = asyncio.create_task(self.controller.run())

    async def kill(self):
        task, self.task, self.address = self.task, None, None
        self._server.close()
        self.peers.close()
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def failure(self):
        """Wait for the controller to stop the node, and return its words."""
        await until(self.task.done)
        error = self.task.exception()
        with suppress(type(error)):
            await self.kill()
        return error

    def wipe(self):
        shutil.rmtree(self.path)
        self.wipes += 1
        self.says = {}


class Cluster:
    def __init__(self, root, names="abc", witnesses="", min_in_sync=2, etcd=None):
        self.root, self.min_in_sync, self.etcd = root, min_in_sync, etcd
        self.nodes = {name: Node(self, name, None if name in witnesses else GROUP) for name in names}
        self.relays = {(a, b): Relay(self[b]) for a in names for b in names if a != b}

    def __getitem__(self, name):
        return self.nodes[name]

    async def __aenter__(self):
        for relay in self.relays.values():
            await relay.open()
        return self

    async def __aexit__(self, *_):
        for node in self.nodes.values():
            node.disk.working.set()
        for node in self.running:
            await node.kill()
        for relay in self.relays.values():
            await relay.close()

    @property
    def running(self):
        return [node for node in self.nodes.values() if node.task]

    async def start(self, names=None):
        for name in names or self.nodes:
            await self[name].start()

    async def agreed(self, condition=lambda group: True, among=None):
        """Wait until the nodes show one leader and one value, whose group passes `condition`."""
        nodes = [self[name] for name in among] if among else self.running

        def settled():
            first = nodes[0].controller
            same = all(
                (n.controller.leader, n.controller.state) == (first.leader, first.state) for n in nodes
            )
            group = nodes[0].group_state
            return same and first.leader in [n.name for n in nodes] and group and condition(group) and group

        return await until(settled)

    def links_of(self, name):
        return [relay for ends, relay in self.relays.items() if name in ends]

    def heal(self):
        for relay in self.relays.values():
            relay.heal()
