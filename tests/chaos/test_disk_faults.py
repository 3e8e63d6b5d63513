"""The disks and the clock are real, and the faults come from outside the nodes."""

import errno
import os
import subprocess
import time
from contextlib import ExitStack, closing
from email.utils import parsedate_to_datetime
from http.client import HTTPConnection
from pathlib import Path

import pytest

from kerolox.testing.disk_faults import failing_fsync
from kerolox.testing.history import Outcome
from tests.chaos.support import SMALL_SEGMENTS, in_sync, judged, mounted, need, need_mounts, soak, until

DAY_MS = 86_400_000


def pick(cluster, role):
    return cluster.master() if role == "master" else cluster.slaves()[0]


@pytest.mark.parametrize("role", ["master", soak("slave")])
def test_a_node_whose_fsync_fails_exits_with_an_error_and_the_others_go_on(make_kerolox_cluster, role):
    need("disk")
    cluster = make_kerolox_cluster()
    with judged(cluster) as run:
        victim = pick(cluster, role)
        with failing_fsync(cluster, victim):
            assert cluster.wait_for_exit(victim) > 0
        assert os.strerror(errno.EIO) in cluster[victim].log()
        run.wait_for_writes()


def test_a_master_whose_fsync_stalls_hands_over(make_kerolox_cluster):
    need("disk")
    cluster = make_kerolox_cluster()
    with judged(cluster) as run:
        old = cluster.master()
        with run.fault("stall-fsync-master"):
            cluster.master(other_than=old)
            run.wait_for_writes()
            assert cluster[old].running


@pytest.mark.soak
def test_a_slave_whose_fsync_stalls_leaves_the_set(make_kerolox_cluster):
    need("disk")
    cluster = make_kerolox_cluster()
    with judged(cluster) as run, run.fault("stall-fsync-slave"):
        until(lambda: len(in_sync(cluster, cluster.master())) == 2, "the slave to leave the set")
        run.wait_for_writes()


def fill(folder):
    with (folder / "ballast").open("wb", buffering=0) as file, pytest.raises(OSError, match="No space"):
        while True:
            file.write(bytes(1 << 20))
    return folder / "ballast"


@pytest.fixture
def small_disks(make_kerolox_cluster):
    need_mounts()
    cluster = make_kerolox_cluster(settings=SMALL_SEGMENTS, start=False)
    with ExitStack() as mounts:
        for node in cluster.nodes.values():
            mounts.enter_context(mounted(node.data, "-t", "tmpfs", "-o", "size=64m", "tmpfs"))
        cluster.start()
        cluster.wait_until_in_sync()
        yield cluster
        cluster.kill(*cluster.nodes)


def test_full_disks_refuse_sends_serve_reads_and_resume_by_themselves(small_disks):
    cluster = small_disks
    with judged(cluster, rate=2000) as run:
        history, master = run.history, cluster[cluster.master()]
        ballasts = [fill(node.data) for node in cluster.nodes.values()]
        until(lambda: history.sends.outcome.count(Outcome.NOT_STORED) > 100, "sends to be refused")
        assert master.get("/readyz")[0] == 503
        lookups = len(history.lookups)
        assert master.get(f"/v1/messages/{history.id_at(history.sends.place[0])}")[0] == 200
        until(lambda: any(lookup.found for lookup in history.lookups[lookups:]), "reads to be served")
        for ballast in ballasts:
            ballast.unlink()
        run.wait_for_writes()


@pytest.mark.parametrize("role", [soak("master"), soak("slave")])
def test_one_full_disk_costs_no_message_and_no_process(small_disks, role):
    cluster = small_disks
    with judged(cluster, rate=2000) as run:
        victim = cluster[pick(cluster, role)]
        ballast = fill(victim.data)
        if role == "slave":
            until(lambda: victim.name not in in_sync(cluster), "the slave to leave the set")
            run.wait_for_writes()
        else:
            until(lambda: victim.get("/readyz")[0] == 503 or cluster.master() != victim.name, "a reaction")
        ballast.unlink()


@pytest.mark.parametrize("replicas", [3, soak(1)])
def test_a_power_cut_to_every_node_loses_nothing_acknowledged(make_kerolox_cluster, tmp_path, replicas):
    need_mounts("mkfs.ext4")
    image, remains, disk = tmp_path / "disk.img", tmp_path / "remains.img", tmp_path / "disk"
    subprocess.run(["mkfs.ext4", "-q", "-m0", "-b", "4096", image, "2G"], check=True, capture_output=True)
    cluster = make_kerolox_cluster(replicas, settings=SMALL_SEGMENTS, start=False)
    with ExitStack() as mounts:
        mounts.enter_context(mounted(disk, "-o", "loop,commit=300", image))
        for name, node in cluster.nodes.items():
            (disk / name).mkdir()
            node.data.symlink_to(disk / name)
        cluster.start()
        cluster.wait_until_in_sync()
        with judged(cluster, rate=2000) as run:
            run.wait_for_writes(5000)
            cluster.kill(*cluster.nodes)
            (disk / "never-synced").write_text("in the page cache only")
            # The image holds what reached the device. Unmounting would write the rest.
            subprocess.run(["cp", "--sparse=always", image, remains], check=True)
            mounts.close()
            mounts.enter_context(mounted(disk, "-o", "loop", remains))
            assert not (disk / "never-synced").exists()
        cluster.kill(*cluster.nodes)
    image.unlink()
    remains.unlink()


def test_clocks_that_jump_cause_no_election_and_no_loss(make_kerolox_cluster):
    library = next(Path("/usr/lib").glob("**/faketime/libfaketimeMT.so.1"), None)
    if library is None:
        pytest.skip("apt-get install libfaketime")
    cluster = make_kerolox_cluster(start=False)

    def set_clock(name, days):
        draft = cluster.directory / "clock.new"
        draft.write_text(f"{days:+}d\n")
        draft.replace(cluster.directory / f"{name}.clock")

    def master_clock_ahead_days():
        with closing(HTTPConnection(cluster[master].admin, timeout=10)) as connection:
            connection.request("GET", "/healthz")
            clock = parsedate_to_datetime(connection.getresponse().getheader("Date"))
        return (clock.timestamp() - time.time()) * 1000 / DAY_MS

    def newest_store_ms():
        newest = run.history.sends.outcome.tobytes().rindex(Outcome.ACKNOWLEDGED)
        return cluster[master].get(f"/v1/messages/{run.history.id_at(run.history.sends.place[newest])}")[1][
            "store_ms"
        ]

    for name, node in cluster.nodes.items():
        set_clock(name, 0)
        node.env = {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(cluster.directory / f"{name}.clock"),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # It turns each wait for the GIL into a busy loop.
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }
    cluster.start()
    cluster.wait_until_in_sync()
    with judged(cluster) as run:
        master, (one, other) = cluster.master(), cluster.slaves()
        run.history.waits.clocks_jumped = True
        for days in (2, -2):
            set_clock(master, days)
            set_clock(one, -days)
            set_clock(other, 400 * days)
            until(lambda days=days: abs(master_clock_ahead_days() - days) < 0.1, "the clock to jump")
            run.wait_for_writes(300)
            assert abs((newest_store_ms() - time.time() * 1000) / DAY_MS - days) < 0.1
        assert run.count_elections() == 0
        with run.fault("kill-master"):
            run.wait_for_writes()
