"""What a master may say and do just before, and just after, its time."""

import asyncio
import threading

import pytest

from kerolox.node.broker.errors import Unavailable
from kerolox.protocol.codes import PULL_COMMITS, RequestCode
from kerolox.protocol.message_id import MessageId
from kerolox.store.small_file import SmallFile
from tests.node.in_process import running
from tests.node.wire import bodies, eventually


@pytest.mark.parametrize(("names", "witnesses"), [("abc", ""), ("ab", "w")])
async def test_a_master_that_may_have_been_replaced_never_says_that_something_does_not_exist(
    tmp_path, names, witnesses
):
    async with running(tmp_path, names, witnesses) as cluster:
        old, *_ = await cluster.roles()
        stale = await cluster.wire(old)
        await stale.stored("t", b"before")
        cluster.nodes[old].member.peers.close()
        wire = await cluster.wire(await cluster.master(other_than=old))
        await wire.stored("newer")
        message_id = MessageId.parse((await wire.stored("t", properties={"KEYS": "k"})).fields["msgId"])

        ahead, route, by_key, by_id = await asyncio.gather(
            stale.pull("t", 2),
            stale.ask(RequestCode.GET_ROUTEINFO_BY_TOPIC, topic="newer"),
            stale.by_key("t", "k"),
            cluster.nodes[old].find_by_id(message_id),
            return_exceptions=True,
        )
        assert (ahead.code, route.code, by_key.code, isinstance(by_id, Unavailable)) == (19, 14, 14, True)
        assert bodies(await stale.pull("t")) == [b"before"]


async def test_a_master_that_is_replaced_while_it_hands_over_writes_no_more_offsets(tmp_path):
    async with running(tmp_path, "abc") as cluster:
        old, slave, _ = await cluster.roles()
        wire, member = await cluster.wire(slave), cluster.nodes[old].member
        await wire.stored("t")
        mastership = member.mastership
        await wire.pull("t", sysFlag=PULL_COMMITS, commitOffset=1)
        member.replica.leave()
        await cluster.master(other_than=old)
        end = mastership.master.writer.end
        mastership.broker.settle()  # As a hand-over does, until its time is up.
        assert mastership.master.writer.end == end


async def test_a_pull_during_a_takeover_does_not_revive_the_offsets_of_a_deleted_topic(tmp_path):
    async with running(tmp_path, "ab", witnesses="w", min_in_sync=2) as cluster:
        old, new = await cluster.roles()
        wire = await cluster.wire(old)
        await wire.stored("t")
        end = cluster.store(old).log_end
        await eventually(lambda: cluster.store(new).dispatched == end)
        cluster.disks[old].gate.clear()
        deletion = asyncio.create_task(wire.ask(RequestCode.DELETE_TOPIC_IN_BROKER, topic="t"))
        await eventually(lambda: cluster.store(new).durable_end > end)
        await cluster.kill(old)
        await asyncio.gather(deletion, return_exceptions=True)

        wire = await cluster.wire(new)
        assert (await wire.pull("t", sysFlag=PULL_COMMITS, commitOffset=1)).code == 0
        await cluster.start(old)
        await cluster.roles()
        assert (await wire.stored("t")).fields["queueOffset"] == "0"
        assert await wire.committed("t") is None


@pytest.mark.parametrize("stalled_file", ["epochs", "controller.vote"])
async def test_a_replica_that_is_elected_with_a_stalled_disk_gives_way(tmp_path, monkeypatch, stalled_file):
    async with running(tmp_path, "abc", witnesses="xy", min_in_sync=1) as cluster:
        old, stalled, other = await cluster.roles()  # Of equal logs, the first by name wins.
        gate, write = threading.Event(), SmallFile.write

        def gated_write(file, value):
            if file.path == tmp_path / stalled / stalled_file:
                gate.wait()
            write(file, value)

        monkeypatch.setattr(SmallFile, "write", gated_write)
        try:
            await cluster.kill(old)
            assert await cluster.master(other_than=old) == other
            await (await cluster.wire(other)).stored("t")
        finally:
            gate.set()
