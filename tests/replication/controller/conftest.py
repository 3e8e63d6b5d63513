import logging
from contextlib import AsyncExitStack

import pytest

from tests.replication.controller.cluster import Cluster, until
from tests.replication.controller.guarded_etcd import run_guarded_etcd


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with run_guarded_etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture(params=["raft", pytest.param("etcd", marks=pytest.mark.soak)])
def backend(request):
    return request.param


@pytest.fixture
def access(request, backend):
    """To a prefix of its own. None for Raft."""
    return request.getfixturevalue("etcd").new_access() if backend == "etcd" else None


@pytest.fixture
async def make(tmp_path, caplog, access):
    async with AsyncExitStack() as stack:

        def make(*names, root=tmp_path, etcd=access, **options):
            return stack.enter_async_context(Cluster(root, *names, etcd=etcd, **options))

        yield make
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture
async def cluster(make):
    """Three nodes, of which a is both leader and master."""
    cluster = await make()
    await cluster.start()
    await cluster.agreed(lambda group: group.master == "a")
    await until(lambda: all(len(node.controller.reports()) == 3 for node in cluster.running))
    assert cluster["a"].controller.leader == "a"
    return cluster
