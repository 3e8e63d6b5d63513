import pytest

from tests.node.cluster.fan_out.support import shards


@pytest.fixture
async def two(tmp_path, monkeypatch):
    monkeypatch.setattr("kerolox.node.cluster.replica_groups.OUT_AFTER_S", 0.5)
    monkeypatch.setattr(
        "kerolox.node.cluster.topic_tables.SETTLE_S", 5
    )  # A busy machine must not cut it short.
    async with shards(tmp_path) as cluster:
        yield cluster
