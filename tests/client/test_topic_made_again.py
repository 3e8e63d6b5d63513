"""A topic is deleted and made again between two of a consumer's requests, so none finds it missing."""

import asyncio

import pytest

from kerolox.client import connect
from kerolox.node.broker import topics
from kerolox.protocol.codes import RequestCode
from tests.client.helpers import take
from tests.node.in_process import running
from tests.node.wire import eventually


@pytest.fixture
async def cluster(tmp_path):
    async with running(tmp_path) as cluster:
        yield cluster


async def make_anew(wire, body, count):
    """The requests travel together."""
    deletion = wire.ask(RequestCode.DELETE_TOPIC_IN_BROKER, topic="t")
    await asyncio.gather(deletion, wire.put_topic("t", 1, 1), wire.send_batch("t", [(body, {})] * count))


@pytest.mark.parametrize(
    ("old", "taken", "new", "broadcast"),
    [(200, 10, 300, False), (200, 10, 300, True), (200, 10, 2, False), (5, 5, 9, False)],
    ids=["busy", "busy and broadcasting", "busy, and the new topic is shorter", "waiting"],
)
async def test_a_consumer_reads_the_new_topic_from_its_start(cluster, old, taken, new, broadcast):
    wire = await cluster.wire("a")
    await wire.put_topic("t", 1, 1)
    await make_anew(wire, b"old", old)
    async with (
        connect(str(cluster.config.nodes["a"].client)) as client,
        client.consumer("t", group="g", start="earliest", broadcast=broadcast) as consumer,
        asyncio.timeout(10),
    ):
        await take(consumer, taken)
        await make_anew(wire, b"new", new)
        while (message := await anext(consumer)).body == b"old":
            pass
        assert [each.queue_offset for each in (message, *await take(consumer, new - 1))] == list(range(new))


@pytest.mark.parametrize("new", [2, 300])
async def test_a_consumer_that_leaves_commits_no_old_offset_in_the_new_topic(cluster, new):
    wire = await cluster.wire("a")
    await make_anew(wire, b"old", 200)
    async with connect(str(cluster.config.nodes["a"].client)) as client:
        async with client.consumer("t", group="g") as consumer:
            await take(consumer, 10)
            await make_anew(wire, b"new", new)
        assert await wire.committed("t") in (None, 0)


async def test_only_the_latest_deletions_are_remembered(cluster, monkeypatch):
    monkeypatch.setattr(topics, "MAX_DELETIONS", 2)
    wire = await cluster.wire("a")
    for name in "abac":
        await wire.stored(name)
        await wire.ask(RequestCode.DELETE_TOPIC_IN_BROKER, topic=name)
    await eventually(lambda: cluster.store("a").state.table(topics.DELETIONS).keys() == {"a", "c"})
