"""The guide's steps with the controller on etcd."""

import shutil

import pytest

from tests.chaos.support import SMALL_SEGMENTS, in_sync, need, until
from tests.operations.guide import Guide, follow, shell, under_load
from tests.replication.controller.guarded_etcd import PASSWORD, run_guarded_etcd


@pytest.fixture
def make(make_kerolox_cluster):
    need("etcd")
    return lambda *shape, **more: make_kerolox_cluster(
        *shape, controller="etcd", settings=SMALL_SEGMENTS, **more
    )


def test_a_cluster_moves_to_an_etcd_with_tls_and_users(make_kerolox_cluster, tmp_path, monkeypatch):
    if not shutil.which("etcdctl"):
        pytest.skip("needs etcdctl: apt-get install etcd-client")
    (tmp_path / "password").write_text("another-s3cr3t\n")
    paths = {"/etc/kerolox/secrets/etcd": tmp_path / "password", "/kerolox/live": "/kerolox/local"}
    with run_guarded_etcd(tmp_path, with_our_user=False) as etcd:
        files = etcd.files
        variables = {"ENDPOINTS": ",".join(etcd.endpoints), "USER": f"root:{PASSWORD}", "CACERT": files["ca"]}
        for name, value in (variables | {"CERT": files["certificate"], "KEY": files["key"]}).items():
            monkeypatch.setenv(f"ETCDCTL_{name}", str(value))
        table = {"backend": "etcd", "endpoints": etcd.endpoints, "user": "kerolox", **files}
        cluster = make_kerolox_cluster()
        with under_load(cluster) as run, Guide(cluster, "Run on etcd", paths) as guide:
            guide.run()
            cluster._settings = {"controller": table | {"password": {"file": tmp_path / "password"}}}
            cluster.write_configs()
            guide.run()
            with run.fault("kill-master"):
                run.wait_for_writes()
        assert cluster.status()["id"].encode() in etcd.get("/kerolox/local/value")
        assert "s3cr3t" not in cluster.logs(1000)


@pytest.mark.soak
def test_one_node_grows_to_three_and_shrinks_again(make):
    cluster = make(1)
    with under_load(cluster) as run:
        for _ in range(2):
            cluster.add(start=False)
        follow(cluster, "Grow")
        run.work_through()
        follow(cluster, "Shrink")
        assert cluster.wait_for_exit("a") == 0
        cluster.delist("a")
        run.work_through()
        assert in_sync(cluster) == ["b", "c"]
        with run.fault("kill-master"):
            run.wait_for_writes()


@pytest.mark.soak
def test_an_election_can_be_forced_and_a_recovery_is_refused(make):
    cluster = make(2)
    master, (slave,) = cluster.master(), cluster.slaves()
    cluster.stop(slave)
    cluster.kill(master)
    cluster.start(slave)
    assert "etcd has the controller's value" in shell(cluster, "kerolox cluster recover --force --yes").stdout
    until(
        lambda: "elect --force" in shell(cluster, "kerolox cluster status").stdout, "status to name the step"
    )
    assert shell(cluster, "kerolox cluster elect --force --yes").returncode == 0
    assert cluster.master() == slave
    cluster.start()
    cluster.wait_until_in_sync()


@pytest.mark.soak
def test_a_backup_is_restored_under_a_key_that_is_newer(make):
    cluster = make()
    follow(cluster, "Back up")
    cluster.restart(cluster.master())
    cluster.wait_until_in_sync()
    epoch = cluster.status()["groups"][0]["epoch"]
    cluster.kill(*cluster.nodes)
    for name in cluster.nodes:
        cluster.wipe(name)
    assert shell(cluster, f"tar --extract --file c.tar.gz --directory {cluster['c'].data}").returncode == 0
    cluster.start()
    cluster.wait_until_in_sync()
    assert cluster.master() == "c"
    assert cluster.status()["groups"][0]["epoch"] > epoch


@pytest.mark.soak
def test_several_groups_fail_over_and_another_is_added(make):
    cluster = make(2, groups=2)
    with under_load(cluster) as run:
        cluster.kill(*(masters := [cluster.master(group) for group in cluster.groups]))
        run.wait_for_writes()
        cluster.start(*masters)
        cluster.add("broker-c")
        cluster.wait_until_in_sync()
    assert [group["name"] for group in cluster.status()["groups"]] == ["broker-a", "broker-b", "broker-c"]
