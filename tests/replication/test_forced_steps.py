"""The corners of the forced steps, on whole nodes. tests/operations has their ordinary course."""

import asyncio
from dataclasses import replace

import pytest

from kerolox.replication.controller.orders import ELECT, RECOVER, REMOVE, Order
from kerolox.replication.controller.steps import StepRefused
from kerolox.store.log.origin import Origin
from kerolox.store.log.repair import Unconfirmed
from tests.node.in_process import GROUP, SMALL_STORE, running
from tests.node.wire import bodies, eventually


def view(cluster, name):
    return cluster.nodes[name].cluster_view()


async def force(cluster, name, verb):
    await eventually(lambda: view(cluster, name)["controller"]["forced_steps"], timeout_s=30)
    await cluster.nodes[name].take_step(Order(verb, False, group=GROUP))
    await eventually(lambda: cluster.nodes[name].unready_reason() is None, timeout_s=30)


async def part_ways(cluster):
    """One replica is down with a message that the other, forced to be master, never had."""
    old, new = await cluster.roles()
    await (await cluster.wire(old)).stored("t", b"shared")
    await cluster.kill(new)
    await (await cluster.wire(old)).stored("t", b"given up")
    await cluster.stop(old)
    await cluster.start(new)
    await force(cluster, new, ELECT)
    return old, new


def set_aside(folder):
    return b"".join(path.read_bytes() for path in (folder / "discarded").iterdir())


async def test_what_was_given_up_is_set_aside_even_after_retention_has_passed_it(tmp_path):
    store = replace(SMALL_STORE, retention_bytes=2 * 2**20)
    async with running(tmp_path, "ab", witnesses="w", store=store) as cluster:
        old, new = await part_ways(cluster)
        wire = await cluster.wire(new)
        for _ in range(40):
            await wire.stored("busy", bytes(100_000))
        await eventually(lambda: cluster.store(new).log_start >= 2**21, timeout_s=30)
        await cluster.start(old)
        await cluster.roles()
        assert b"given up" in set_aside(tmp_path / old) and b"shared" not in set_aside(tmp_path / old)
        await eventually(lambda: cluster.log_bytes(old) == cluster.log_bytes(new))


async def test_a_log_from_before_a_forced_election_does_not_vouch_for_a_repair(tmp_path, monkeypatch):
    async with running(tmp_path, "ab", witnesses="w") as cluster:
        old, new = await part_ways(cluster)
        await (await cluster.wire(new)).stored("t", b"in its place, and longer than it")
        monkeypatch.setattr("kerolox.replication.ha.slave.Slave.run", lambda self: asyncio.Event().wait())
        await cluster.start(old)
        fetch, end = cluster.nodes[new].member.replica.repair.fetch, cluster.store(old).confirmed
        assert [type(copy) async for copy in fetch(0, 100)] == [bytes]
        assert [type(copy) async for copy in fetch(end - 100, 100)] == [Unconfirmed]
        await cluster.nodes[old].member.replica.epochs.forget()
        assert [type(copy) async for copy in fetch(end - 100, 100)] == [Unconfirmed]


async def test_a_forced_master_that_has_part_of_an_import_writes_above_the_boundary(tmp_path):
    async with running(tmp_path, "ab", witnesses="w") as cluster:
        for name in "ab":
            await cluster.store(name).adopt(Origin("import", 2**19, ()))
        old, new = await part_ways(cluster)
        start = cluster.nodes[new].member.replica.epochs.epochs[-1].start
        await cluster.start(old)
        await cluster.roles()
        assert [cluster.store(name).origin.imported_end for name in "ab"] == [start, start]


async def test_an_empty_slave_drops_an_origin_that_its_master_lacks(tmp_path):
    async with running(tmp_path, "ab", witnesses="w") as cluster:
        _, slave = await cluster.roles()
        await cluster.store(slave).adopt(Origin("import", 2**19, ()))
        assert cluster.store(slave).log_end == 0
        await cluster.kill(slave)
        await cluster.start(slave)
        await cluster.roles()
        assert cluster.store(slave).origin is None


async def test_a_log_that_has_followed_the_forced_master_is_not_given_up_for_losing_its_epochs(tmp_path):
    async with running(tmp_path, "ab", witnesses="w") as cluster:
        old, new = await part_ways(cluster)
        await cluster.start(old)
        await cluster.roles()
        await eventually(lambda: cluster.store(old).confirmed == cluster.store(new).log_end)
        replica = cluster.nodes[old].member.replica
        await replica.epochs.forget()  # As it does when it finds damage.
        replica.slave.close()
        await eventually(lambda: not replica.epochs.lost)
        assert b"shared" not in set_aside(tmp_path / old)


async def test_a_removal_keeps_the_minimum_even_if_the_node_asked_does_not_list_the_one_to_go(tmp_path):
    async with running(tmp_path, "abcd", witnesses="vw") as cluster:
        master, last, *others = await cluster.roles()
        await cluster.kill(*others)
        await eventually(lambda: len(cluster.group(master)["in_sync"]) == 2)
        layout = cluster.nodes[master].layout
        rest = {name: node for name, node in layout.cluster.nodes.items() if name != last}
        layout.cluster = replace(layout.cluster, nodes=rest)
        with pytest.raises(StepRefused, match="would have 1 in sync, and it needs 2"):
            await cluster.nodes[master].take_step(Order(REMOVE, True, node=last))


async def test_a_log_without_epochs_is_not_elected_because_a_file_leaves_its_partner_out(tmp_path):
    async with running(tmp_path, "ab", witnesses="w", min_in_sync=2) as cluster:
        await (await cluster.wire("a")).stored("t", b"kept")
        await cluster.nodes["a"].member.replica.epochs.forget()
        await cluster.kill(*"abw")
        cluster.config = replace(cluster.config, nodes={name: cluster.config.nodes[name] for name in "aw"})
        await cluster.start(*"aw")
        controller = cluster.nodes["w"].member.controller
        await eventually(lambda: "a has lost its list of epochs" in (controller.waiting_for() or ""))


async def test_rival_recoveries_refuse_each_other_and_cut_nothing(tmp_path):
    async with running(tmp_path, "abc") as cluster:
        await cluster.kill(*"abc")
        for name in "ab":
            await cluster.start(name)
            await force(cluster, name, RECOVER)
            await (await cluster.wire(name)).stored("t", name.encode())
            await cluster.kill(name)
        await cluster.start("a", "b")
        assert "belongs to the cluster" in await eventually(lambda: view(cluster, "a")["nodes"][1]["refused"])
        for name in "ab":
            await eventually(lambda name=name: cluster.nodes[name].unready_reason() is None)
            assert bodies(await (await cluster.wire(name)).pull("t")) == [name.encode()]


@pytest.mark.parametrize("lost", ["controller.vote*", "controller.*"])
async def test_a_cluster_that_lost_every_vote_is_recovered_from_its_logs(tmp_path, lost):
    async with running(tmp_path, "abc") as cluster:
        await (await cluster.wire("a")).stored("t", b"kept")
        await cluster.kill(*"abc")
        for path in tmp_path.glob(f"*/{lost}"):
            path.unlink()
        await cluster.start(*"abc")
        await eventually(lambda: all(row["role"] != "down" for row in view(cluster, "b")["nodes"]))
        await force(cluster, "b", RECOVER)
        await cluster.roles()
        assert bodies(await (await cluster.wire("c")).pull("t")) == [b"kept"]


async def test_a_status_before_the_controller_runs_offers_no_forced_step(tmp_path, monkeypatch):
    async with running(tmp_path) as cluster:
        await cluster.kill("a")
        monkeypatch.setattr("kerolox.node.member.Member.run", lambda self: asyncio.Event().wait())
        await cluster.start("a")
        assert view(cluster, "a")["controller"]["forced_steps"] == []
