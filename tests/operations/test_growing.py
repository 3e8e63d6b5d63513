"""The guide's routine steps, under load."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.chaos.support import SMALL_SEGMENTS, in_sync, soak, until
from tests.operations.guide import follow, sections, shell, under_load


def await_voters(cluster, names):
    """On etcd nobody votes."""
    due = [] if cluster.etcd else list(names)
    until(lambda: cluster.status()["controller"]["voters"] == due, f"the voters to be {due}")


def minimum(cluster):
    return cluster.status()["groups"][0]["min_in_sync"]


def test_every_section_with_commands_is_run_by_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    assert [title for title, blocks in sections().items() if blocks and f'"{title}"' not in tests] == []


def test_one_node_grows_to_three_and_shrinks_to_one_without_a_restart(make_kerolox_cluster, backend):
    cluster = make_kerolox_cluster(1, controller=backend, settings=SMALL_SEGMENTS)
    with under_load(cluster) as run:
        cluster.add(start=False)
        cluster.add(start=False)
        follow(cluster, "Grow")
        await_voters(cluster, "abc")
        until(lambda: minimum(cluster) == 2, "min_in_sync to rise")
        assert run.count_elections() == 0
        run.work_through()
        run.wait_for_writes()

        assert "is the master" in shell(cluster, "kerolox cluster remove a --yes").stdout
        cluster["a"]._exit_expected = True
        assert "b and c in sync in broker-a" in follow(cluster, "Shrink")
        assert cluster.wait_for_exit("a") == 0
        assert [node["name"] for node in cluster.status("b")["nodes"]] == ["b", "c"]
        cluster.delist("a")
        run.work_through()
        run.wait_for_writes()

        cluster.remove("c")
        await_voters(cluster, "b")
        assert (in_sync(cluster), minimum(cluster)) == (["b"], 1)


def test_a_wiped_disk_and_a_dead_host_are_replaced_and_old_ids_resolve(make_kerolox_cluster, backend):
    cluster = make_kerolox_cluster(controller=backend, settings=SMALL_SEGMENTS)
    assert shell(cluster, "kerolox cluster switchover --to a --yes").returncode == 0
    with under_load(cluster) as run:
        old_id = shell(cluster, "kerolox send old hello").stdout.split()[0]
        cluster.wipe("c")
        follow(cluster, "Replace a disk")
        await_voters(cluster, "abc")
        old = cluster.replace("a", start=False)
        follow(cluster, "Replace a host")
        run.work_through()
        assert [node.get(f"/v1/messages/{old_id}")[0] for node in cluster.nodes.values()] == [200] * 3

        await_voters(cluster, "abc")
        elections = run.count_elections()
        old._start(cluster._processes)
        until(lambda: "stop the one that was replaced" in old.log(), "the old host to be refused")
        run.wait_for_writes()
        assert (run.count_elections(), in_sync(cluster, "b")) == (elections, list("abc"))
        old._signal(signal.SIGKILL)


@pytest.mark.parametrize("losses", ["master", soak("abc")])
def test_two_replicas_and_a_witness_survive_the_loss_of_any_one_node(make_kerolox_cluster, losses):
    cluster = make_kerolox_cluster(2)
    with under_load(cluster) as run:
        cluster.add(None, start=False)
        follow(cluster, "Two replicas and a witness")
        for name in [cluster.master()] if losses == "master" else losses:
            await_voters(cluster, "abc")
            cluster.wipe(name)
            run.wait_for_writes()
            cluster.start(name)
            cluster.wait_until_in_sync()


def test_a_file_with_a_mistake_or_without_a_voter_takes_nothing_away(make_kerolox_cluster):
    cluster = make_kerolox_cluster(2)
    node, text = cluster["a"], cluster["a"].config_path.read_text()
    for content, words in (
        (text + "[nodes", "Keeping the configuration as it was"),
        (text.replace('"local"', '"other"'), "it describes the cluster other"),
        (text + '[store]\nretention = "1h"\n', "the change in [store] takes a restart"),
        (re.sub(r"\[nodes\.b\][^[]*", "", text), "b is no longer listed"),
    ):
        node.config_path.write_text(content)
        os.kill(node.pid, signal.SIGHUP)
        until(lambda words=words: words in node.log(), words)
    view = cluster.status("a")
    assert view["health"]["reasons"] == [
        "b has a vote or a place, but a's file does not list it; list it, or run `kerolox cluster remove b`"
    ]
    assert (view["groups"][0]["in_sync"], view["groups"][0]["epoch"]) == (["a", "b"], 1)


def test_a_restart_on_files_without_a_replica_lowers_no_minimum(make_kerolox_cluster, backend):
    cluster = make_kerolox_cluster(controller=backend)
    await_voters(cluster, "abc")
    cluster.kill("a", "b", "c")
    cluster.delist("c")
    cluster.start("a", "b")
    until(lambda: in_sync(cluster) == ["a", "b"], "c to leave the set")
    assert "kerolox cluster remove c" in " ".join(cluster.status()["health"]["reasons"])
    assert minimum(cluster) == 2
    assert "lower the min_in_sync of broker-a to 1" in shell(cluster, "kerolox cluster remove c --yes").stdout
    until(lambda: minimum(cluster) == 1, "min_in_sync to fall")
