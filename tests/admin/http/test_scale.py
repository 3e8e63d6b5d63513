"""Large queries, judged by the work that they do and the turns that they give up, never by the clock."""

import asyncio
import threading
from dataclasses import replace

from kerolox.node.broker import pace
from kerolox.node.operations.requests import ListMessages
from kerolox.protocol.record import decode_records
from kerolox.store import Put
from kerolox.store.log.segments import Segments
from kerolox.store.views.index_file import IndexFile
from tests.admin.api import serving, texts
from tests.node.in_process import SMALL_STORE


async def test_paging_reaches_all_100_000_of_a_key_and_walks_its_chain_in_linear_time(tmp_path, monkeypatch):
    count = 100_000
    walked, chain = [0], IndexFile.chain

    def counted(*arguments):
        for entry in chain(*arguments):
            walked[0] += 1
            yield entry

    monkeypatch.setattr(IndexFile, "chain", counted)
    async with serving(tmp_path, store=replace(SMALL_STORE, index_entries=70_000)) as apis:
        api, wire = apis["a"], await apis["a"].cluster.wire("a")
        for _ in range(count // 2000):
            assert (await wire.send_batch("t", [(b"x", {"KEYS": "k"})] * 2000)).code == 0
        rows = await api.rows("/v1/topics/t/messages", key="k", limit=1000)
    assert [row["queue_offset"] for row in rows] == list(reversed(range(count)))
    assert walked[0] < 25 * count  # Starting each page at the chain's head would take over 50 times.


async def test_sends_and_other_queries_go_on_while_a_query_waits_for_the_disk(tmp_path, monkeypatch):
    async with serving(tmp_path) as apis:
        api, wire = apis["a"], await apis["a"].cluster.wire("a")
        await api.create()
        await api.send("a")
        reading, go_on, read = threading.Event(), threading.Event(), Segments.read

        def held(*arguments):
            reading.set()
            go_on.wait(60)
            return read(*arguments)

        monkeypatch.setattr("kerolox.store.disk.Mapping.resident", lambda *arguments: b"")
        monkeypatch.setattr(Segments, "read", held)
        query = asyncio.create_task(api.error("GET", "/v1/topics/t/messages"))
        try:
            assert await asyncio.to_thread(reading.wait, 10)
            await wire.stored("t", b"b")
            await api.send("c")
            assert (await api.get("/v1/topics/t"))["messages"] == 3
            assert await query == (503, "too_slow")
        finally:
            go_on.set()
        assert texts(await api.rows("/v1/topics/t/messages")) == "abc"


async def test_no_query_over_50_000_queues_and_many_groups_keeps_the_loop(api, wire, monkeypatch):
    await api.create(queues=50_000)
    await api.create("u")
    for body, queue in zip("abc", (49_999, 7, 25_000), strict=True):
        await api.send(body, queue=queue)
    (receipt,) = await api.send("x", "u")
    mastership = api.node.member.mastership
    mastership.appender.change([Put("offsets/u", f"g{number}/0", 0) for number in range(3000)])
    mastership.known_groups._unloaded = None  # As if it had inherited them.
    await wire.commit("t", 0, "wide")
    reads = api.node.member._reads
    looks, most, bounds = [0], [0], reads.bounds

    def counted(*arguments):
        looks[0] += 1
        return bounds(*arguments)

    async def watch_turns():
        while True:
            most[0], looks[0] = max(most[0], looks[0]), 0
            await asyncio.sleep(0)

    monkeypatch.setattr(reads, "bounds", counted)
    watcher = asyncio.create_task(watch_turns())
    assert [row["messages"] for row in await api.rows("/v1/topics")] == [3, 1]
    assert texts(await api.rows("/v1/topics/t/messages")) == "abc"
    assert sum(row["lag_messages"] for row in await api.rows("/v1/groups", limit=1000)) == 3003
    assert len(await api.rows(f"/v1/messages/{receipt['id']}/fate", limit=1000)) == 3000
    assert await api.warnings() == []
    watcher.cancel()
    assert 0 < most[0] <= 2000


async def test_pages_that_run_out_of_time_at_once_still_reach_everything(api, wire, monkeypatch):
    await api.create(queues=5)
    for number in range(10):
        await api.send([number], queue=number * 3 % 5, keys=["k"])
        await wire.commit("t", 0, f"g{number}")
    monkeypatch.setattr(pace, "PAGE_S", -1)
    assert texts(await api.rows("/v1/topics/t/messages")) == "0123456789"
    assert texts(await api.rows("/v1/search", q="k")) == "9876543210"
    assert len(await api.rows("/v1/groups")) == 10
    assert len(await api.rows("/v1/groups/g0/offsets")) == len(await api.rows("/v1/topics/t/queues")) == 5


async def test_a_page_of_large_messages_is_bounded_in_bytes(api, wire):
    for _ in range(12):
        await wire.stored("t", bytes(900_000), properties={"KEYS": "k"})
    for options in ({}, {"key": "k"}):
        pages = [await api.node.ask(ListMessages(topic="t", **options))]
        while pages[-1].next:
            pages.append(await api.node.ask(ListMessages(topic="t", cursor=pages[-1].next, **options)))
        assert max(len(page.records) for page in pages) <= 5
        records = decode_records(b"".join(record for page in pages for record in page.records))
        assert sorted(record.queue_offset for record in records) == list(range(12))
