import asyncio
from itertools import count

import pytest

from kerolox.node.broker.errors import Refusal, Unfinished
from kerolox.node.remoting.codec import OPERATE
from kerolox.protocol.codes import PULL_COMMITS, RequestCode
from tests.node.in_process import GROUP, running
from tests.node.wire import bodies, command, eventually, pull_command


@pytest.fixture
async def trio(tmp_path):
    async with running(tmp_path, "abc") as cluster:
        yield cluster


class Load:
    """A stream of overlapping sends through each of some nodes, each to a queue of its own."""

    def __init__(self, wires):
        self.wires, self.sent, self._stop = wires, [0] * len(wires), False
        self._tasks = asyncio.gather(*(self._send(queue) for queue in range(len(wires)) for _ in range(4)))

    async def _send(self, queue):
        while not self._stop:
            number, self.sent[queue] = self.sent[queue], self.sent[queue] + 1
            await self.wires[queue].stored("t", b"%d" % number, queue=queue)

    async def flows(self):
        before = list(self.sent)
        await eventually(
            lambda: self._tasks.done() or all(n > m + 20 for n, m in zip(self.sent, before, strict=True))
        )

    async def check(self):
        await self.flows()
        self._stop = True
        await self._tasks
        for queue, wire in enumerate(self.wires):
            stored = []
            while page := bodies(await wire.pull("t", len(stored), queue, maxMsgNums=1000)):
                stored += page
            assert stored == [b"%d" % number for number in range(self.sent[queue])]


async def test_a_switchover_fails_no_send_through_any_node_and_keeps_their_order(trio):
    load = Load([await trio.wire(name) for name in "abc"])
    for turn, asked in zip(count(), "abcab", strict=False):
        await load.flows()
        _, *slaves = await trio.roles()
        await trio.nodes[asked].switch_over(GROUP, slaves[turn % 2])
        assert (trio.group(asked)["master"], trio.group(asked)["in_sync"]) == (slaves[turn % 2], list("abc"))
    await load.check()
    assert "an operator asked" in trio.nodes["a"].cluster_view()["elections"][-1]["reason"]


async def test_stopping_the_master_fails_no_send_through_the_other_nodes(trio):
    master, *slaves = await trio.roles()
    load = Load([await trio.wire(name) for name in slaves])
    await load.flows()
    await trio.stop(master)
    await load.check()


async def test_a_dry_run_or_a_switchover_to_the_master_changes_nothing(trio):
    master, slave, _ = await trio.roles()
    before = trio.group(master)
    await trio.nodes[slave].switch_over(GROUP, slave, dry_run=True)
    await trio.nodes[slave].switch_over(GROUP, master)
    await (await trio.wire(master)).stored("t")
    assert trio.group(master) == before


async def test_a_switchover_to_a_replica_that_cannot_take_over_is_refused_with_the_reason(trio):
    master, slave, gone = await trio.roles()
    await trio.kill(gone)
    await eventually(lambda: gone not in trio.group(master)["in_sync"])
    for group, to, words in [
        (GROUP, gone, "does not answer"),
        (GROUP, "x", "not a replica"),
        ("x", slave, "no replica group"),
    ]:
        with pytest.raises(Refusal, match=words):
            await trio.nodes[slave].switch_over(group, to)


async def test_clients_cannot_ask_for_operations(trio):
    for name in "abc":
        assert (await (await trio.wire(name)).ask(OPERATE, operation="switchover", to="b")).code == 3


async def test_a_held_pull_does_not_undo_a_commit_that_arrives_as_the_hold_ends(lone, wire):
    await wire.stored("t")
    router = lone.nodes["a"].member.router
    router.set_quiet(True)
    pull = asyncio.create_task(wire.call(pull_command("t", sysFlag=PULL_COMMITS, commitOffset=0)))
    (session,) = await eventually(lambda: list(router.holding))
    router.set_quiet(False)
    commit = command(
        RequestCode.UPDATE_CONSUMER_OFFSET, consumerGroup="g", topic="t", queueId=0, commitOffset=1
    )
    commit.opaque = -1
    session.receive(commit.encode())
    await pull
    assert await wire.committed("t") == 1


async def test_a_switchover_is_called_off_rather_than_discard_an_early_answer(tmp_path, monkeypatch):
    monkeypatch.setattr("kerolox.node.cluster.master_client.SWITCHOVER_S", 1.5)
    async with running(tmp_path, "ab", witnesses="w", min_in_sync=2, sync_replication=False) as cluster:
        master, slave = await cluster.roles()
        for way in ("push", "_send"):
            monkeypatch.setattr(f"kerolox.replication.ha.feed.Feed.{way}", lambda *_: None)
        await (await cluster.wire(master)).stored("t", b"only on the master")
        with pytest.raises(Unfinished, match="did not take over"):
            await cluster.nodes["w"].switch_over(GROUP, slave)
        assert cluster.group("w")["master"] == master


async def test_a_held_heartbeat_is_not_tried_again_until_something_changes(lone, wire, monkeypatch):
    router = lone.nodes["a"].member.router
    router.set_quiet(True)
    heartbeat = asyncio.create_task(wire.heartbeat("c"))
    (session,) = await eventually(lambda: list(router.holding))
    wake_ups = []
    with monkeypatch.context() as patch:
        patch.setattr(router, "release_soon", lambda: wake_ups.append(1))
        session.release()
    assert (len(session.held), wake_ups) == (1, [])
    router.set_quiet(False)
    assert (await heartbeat).code == 0
