"""What only the register on etcd meets. test_controller.py has the contract that it shares with Raft."""

import asyncio
import logging
import shutil
import ssl
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import orjson
import pytest

from kerolox.protocol.address import Address
from kerolox.replication.controller import Proposal
from kerolox.replication.controller.etcd import register as etcd_register
from kerolox.replication.controller.etcd.gateway import MISSING, EtcdError, open_gateway
from kerolox.replication.controller.orders import RECOVER, Order
from kerolox.replication.controller.state import load_state
from kerolox.replication.controller.steps import StepRefused
from tests.chaos.support import soak
from tests.replication.controller.cluster import Relay, until
from tests.replication.controller.guarded_etcd import TOKEN_LIFE_S, run_guarded_etcd

BLANK = {"value": MISSING, "leader": MISSING}


@pytest.fixture
def backend():
    return "etcd"


@pytest.fixture
def endless_lease(monkeypatch):
    """So that whatever happens did not wait for one to end."""
    monkeypatch.setattr(etcd_register, "LEASE_S", 3600)


def propose(cluster, master, members):
    in_sync = {name: cluster[name].directory_id for name in members}
    cluster[master].say(proposal=Proposal(cluster[master].group_state.version, in_sync, "a test asked"))


async def change_set(cluster, master, members):
    propose(cluster, master, members)
    return await cluster.agreed(lambda group: "".join(group.in_sync) == members)


async def says(node, words):
    await until(lambda: words in (node.controller.waiting_for() or ""), 30)


@asynccontextmanager
async def relay_to(access):
    """A relay before the first member, and the access that goes through it alone."""
    relay = Relay(SimpleNamespace(address=Address.parse(access.endpoints[0].removeprefix("https://"))))
    await relay.open()
    try:
        yield relay, replace(access, endpoints=(f"https://{relay.address}",))
    finally:
        await relay.close()


# The gateway


async def test_a_write_passes_only_if_the_key_and_the_fence_are_as_known(access):
    async with open_gateway(access) as gateway:
        leading = await gateway.swap(BLANK, "leader", b"a")
        first = await gateway.swap(leading, "value", b"1", fence="leader")
        assert first["value"].value == b"1"
        assert await gateway.swap(leading, "value", b"from an old value", fence="leader") == first
        assert await gateway.swap(BLANK, "leader", b"from an old term") == first
        deposed = await gateway.swap(first, "leader", b"b")
        assert await gateway.swap(first, "value", b"from an old leader", fence="leader") == deposed
        assert await gateway.read(BLANK) == await gateway.read(first) == deposed


async def test_a_token_that_has_expired_or_predates_a_change_of_users_is_replaced(etcd, access):
    async with open_gateway(access) as gateway:
        await gateway.read(BLANK)
        token = gateway._token
        await until(
            lambda: etcd.call("/v3/kv/range", {"key": "YQ=="}, token=token)[0] == 401, 9 * TOKEN_LIFE_S
        )
        keys = await gateway.swap(BLANK, "value", b"1")
        etcd.as_root("auth/role/add", name="another")
        assert (await gateway.swap(keys, "value", b"2"))["value"].value == b"2"


async def test_a_token_that_is_newer_than_a_restored_etcd_is_replaced(tmp_path):
    """etcd's default token names a place in its log, and a request waits until the log has got there."""
    (tmp_path / "etcd").mkdir()
    with run_guarded_etcd(tmp_path / "etcd", jwt=False) as etcd:
        etcd.freeze()
        shutil.copytree(etcd.directory, tmp_path / "backup")
        etcd.start()
        for _ in range(20):
            etcd.put("/elsewhere", "moves the log on")
        access = etcd.new_access()
        async with open_gateway(replace(access, endpoints=access.endpoints[:1])) as gateway:
            keys = await gateway.swap(BLANK, "value", b"after the backup")
            etcd.kill()
            shutil.rmtree(etcd.directory)
            shutil.move(tmp_path / "backup", etcd.directory)
            await asyncio.to_thread(etcd.start)
            with suppress(EtcdError):
                await gateway.read(keys)
            assert await gateway.read(keys) == BLANK


async def test_endpoints_that_are_closed_or_silent_are_passed_over(access):
    async with relay_to(access) as (closed, one), relay_to(access) as (silent, other):
        closed.refuse()
        silent.stall()
        async with open_gateway(
            replace(access, endpoints=(*one.endpoints, *other.endpoints, *access.endpoints))
        ) as gateway:
            assert (await gateway.swap(BLANK, "value", b"1"))["value"].value == b"1"
            tries = closed.accepted + silent.accepted
            await gateway.read(BLANK)
            assert closed.accepted + silent.accepted == tries
        silent.refuse()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda etcd: {"password": "wrong-s3cr3t"}, "check user and password under [controller]"),
        (lambda etcd: {"user": None}, "add user and password under [controller]"),
        (lambda etcd: {"prefix": "/elsewhere/"}, "give the user's role readwrite on the prefix"),
        (lambda etcd: {"tls": ssl.create_default_context()}, "check ca under [controller]"),
        (lambda etcd: {"tls": ssl.create_default_context(cafile=etcd.files["ca"])}, "certificate"),
        (lambda etcd: {"endpoints": (etcd.endpoints[0].replace("https", "http"),)}, "TLS"),
    ],
    ids=["password", "no user", "no right", "authority", "no certificate", "no TLS"],
)
async def test_a_mistake_is_named_with_its_remedy(etcd, access, mistake, words):
    async with open_gateway(replace(access, **mistake(etcd))) as gateway:
        with pytest.raises(EtcdError) as caught:
            await gateway.read(BLANK)
    assert words in str(caught.value)
    assert "s3cr3t" not in f"{caught.value} {access}"


@pytest.mark.parametrize("body", [b"<html>", b"[]", b"{}", b'{"header": {}, "responses": [1, 2]}'])
async def test_a_server_that_is_not_etcd_gives_an_error_and_never_an_empty_key(access, body):
    async def answer(reader, writer):
        await reader.readuntil(b"]}")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        endpoint = f"http://{Address(*server.sockets[0].getsockname())}"
        async with open_gateway(replace(access, endpoints=(endpoint,), user=None)) as gateway:
            with pytest.raises(EtcdError):
                await gateway.read(BLANK)


# Leaders


@pytest.mark.parametrize("fault", ["killed", soak("silent")])
@pytest.mark.parametrize("names", ["abc", "ab"])
async def test_a_leader_that_is_lost_with_the_master_is_replaced_without_waiting_for_its_lease(
    endless_lease, make, names, fault
):
    cluster = await make(names, min_in_sync=1)
    await cluster.start()
    await cluster.agreed(lambda group: group.master == "a")
    if fault == "killed":
        await cluster["a"].kill()
    else:
        for relay in cluster.links_of("a"):
            relay.stall()
    await cluster.agreed(lambda group: group.master == "b", among=names[1:])
    if fault == "silent":  # It hears nobody, but learns from etcd, and leaves the leader's key alone.
        await until(lambda: cluster["a"].group_state.master == "b")
        await asyncio.sleep(1.5)
        assert (cluster["b"].controller.leader, cluster["b"].group_state.epoch) == ("b", 2)


@pytest.mark.soak
async def test_the_last_node_leads_once_the_lease_has_ended(make):
    cluster = await make(min_in_sync=1)
    await cluster.start()
    await cluster.agreed()
    await asyncio.gather(cluster["a"].kill(), cluster["b"].kill())
    assert list((await cluster.agreed(lambda group: group.master == "c")).in_sync) == ["c"]


async def test_a_master_that_alone_cannot_reach_etcd_stays_master_and_learns_from_its_peers(
    endless_lease, make, access
):
    cluster = await make()
    async with relay_to(access) as (relay, cluster["a"].etcd):
        await cluster.start()
        await cluster.agreed()
        relay.refuse()
        await until(lambda: cluster["a"].controller.leader == "b")
        group = await change_set(cluster, "a", "ab")
    assert (group.master, group.epoch) == ("a", 1)


@pytest.mark.soak
async def test_a_wiped_node_takes_the_value_from_its_peers_and_stays_out_of_the_set(cluster):
    await cluster["c"].kill()
    cluster["c"].wipe()
    await cluster.start("c")
    assert (await cluster.agreed()).in_sync["c"] != cluster["c"].directory_id
    await cluster["a"].kill()
    assert (await cluster.agreed(lambda group: group.epoch == 2)).master == "b"


# What happens to etcd


async def test_compaction_changes_nothing_and_an_idle_cluster_writes_nothing(etcd, cluster):
    await change_set(cluster, "a", "ab")
    keys = {"key": "AA==", "range_end": "AA==", "keys_only": True}
    before = etcd.as_root("kv/range", **keys)
    etcd.as_root("kv/compaction", revision=before["header"]["revision"], physical=True)
    await asyncio.sleep(2 * etcd_register.POLL_S)
    assert all(kv in before["kvs"] for kv in etcd.as_root("kv/range", **keys)["kvs"])
    await cluster["a"].kill()
    await cluster.agreed(lambda group: group.master == "b")


@pytest.mark.parametrize("loss", [soak("missing"), "older"])
async def test_a_lost_value_is_put_back_only_once_every_node_has_said_what_it_holds(etcd, cluster, loss):
    """c alone knows that b has left the set. Going on without it could elect b."""
    key = cluster.etcd.prefix + "value"
    old = etcd.get(key)
    await cluster["b"].kill()
    await change_set(cluster, "a", "ac")
    await cluster["a"].kill()
    newest = await cluster.agreed(lambda group: group.master == "c")
    etcd.delete(key) if loss == "missing" else etcd.put(key, old)
    await cluster.start("b")
    for name in "bc":
        await says(cluster[name], "waiting for a to answer, before the newest is put back")
    assert loss in cluster["b"].controller.waiting_for()
    assert cluster["b"].group_state == cluster["c"].group_state == newest
    assert etcd.get(key) == (old if loss == "older" else None)
    await cluster.start("a")
    assert await cluster.agreed() == newest
    assert load_state(orjson.loads(etcd.get(key))["state"]) == cluster["a"].controller.state


async def test_a_recovery_is_refused_unless_etcd_has_lost_the_value(etcd, cluster):
    operator = cluster["a"].controller.operator
    await cluster["c"].kill()
    with pytest.raises(StepRefused, match="etcd has the controller's value"):
        await operator.take(Order(RECOVER, dry_run=False))
    etcd.delete(cluster.etcd.prefix + "value")
    await until(lambda: operator.ways_out() and cluster["b"].controller.operator.ways_out())
    assert "go on with only a and b" in await operator.take(Order(RECOVER, dry_run=False))
    group = await cluster.agreed(lambda group: group.forced_epoch)
    await cluster.start("c")
    assert await cluster.agreed() == group


async def test_an_outage_changes_nothing_and_a_restore_from_a_backup_is_put_right(
    etcd, cluster, tmp_path, caplog
):
    caplog.set_level(logging.INFO)
    folders = [path for path in etcd.directory.glob("e?") if path.is_dir()]
    before = cluster["a"].group_state
    etcd.kill()
    try:
        for folder in folders:
            shutil.copytree(folder, tmp_path / "backup" / folder.name)
        await says(cluster["a"], "etcd is out of reach")
        await cluster["b"].kill()
        await cluster["c"].kill()
        cluster["c"].wipe()
        await cluster.start("bc")
        await until(lambda: all(node.group_state == before for node in cluster.running))
        propose(cluster, "a", "ab")
    finally:
        await asyncio.to_thread(etcd.start)
    newest = await cluster.agreed(lambda group: list(group.in_sync) == ["a", "b"])
    assert newest.epoch == 1

    etcd.kill()
    for folder in folders:
        shutil.rmtree(folder)
        shutil.move(tmp_path / "backup" / folder.name, folder)
    await asyncio.to_thread(etcd.start)
    await until(lambda: "so this node has put the newest there" in caplog.text, 30)
    assert await cluster.agreed() == newest
    await cluster["a"].kill()
    await cluster.agreed(lambda group: group.master == "b")


@pytest.mark.soak
async def test_a_key_that_a_stranger_overwrote_is_left_alone_until_it_is_deleted(etcd, cluster):
    key, before = cluster.etcd.prefix + "value", cluster["a"].group_state
    etcd.put(key, b"not ours")
    for node in cluster.running:
        await says(node, "is not a controller's value")
    assert etcd.get(key) == b"not ours"
    etcd.delete(key)
    assert await cluster.agreed() == before


# Other clusters, and the other back end


async def test_a_second_cluster_forms_under_its_own_prefix_and_never_under_the_first_ones(
    etcd, make, cluster, tmp_path
):
    keys = [cluster.etcd.prefix + name for name in ("value", "leader")]
    before = [etcd.get(key) for key in keys]
    second = await make(root=tmp_path / "second")
    await second.start()
    for node in second.running:
        await says(node, "give each cluster its own prefix")
        assert node.controller.stored is None
    access = etcd.new_access()
    for node in second.running:
        await node.kill()
        node.etcd = access
    await second.start()
    await second.agreed()
    assert second["a"].controller.state.cluster_id != cluster["a"].controller.state.cluster_id
    assert [etcd.get(key) for key in keys] == before


@pytest.mark.soak
async def test_a_cluster_moves_from_raft_to_etcd_by_a_restart_and_back_only_by_force(make, access):
    async def restart_on(backend):
        await asyncio.gather(*(node.kill() for node in cluster.running))
        for node in cluster.nodes.values():
            node.etcd = backend
        await cluster.start()

    cluster = await make(etcd=None)
    await cluster.start()
    await cluster.agreed()
    await change_set(cluster, "a", "ab")
    cluster_id = cluster["a"].controller.state.cluster_id
    await restart_on(access)
    group = await cluster.agreed(lambda group: group.epoch > 1)
    assert (list(group.in_sync), cluster["c"].controller.state.cluster_id) == (["a", "b"], cluster_id)

    await restart_on(None)
    await says(cluster["a"], "the controller was last on etcd")
    await until(lambda: len(cluster["a"].controller.reports()) == 3)
    await cluster["a"].controller.operator.take(Order(RECOVER, dry_run=False))
    await until(lambda: (state := cluster["c"].controller.state) and len(state.voters) == 3)
