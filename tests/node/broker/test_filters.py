import asyncio

import orjson
import pytest

from kerolox.node.broker import pulls
from kerolox.node.operations.requests import ListFates
from kerolox.protocol.codes import RequestCode
from kerolox.store.log.maps import MapCache
from tests.node.in_process import running
from tests.node.wire import bodies, eventually


async def fill(wire, numbers):
    response = await wire.send_batch("t", [(b"%d" % number, {"n": number}) for number in numbers])
    assert response.code == 0, response.remark


async def subscribe(wire, expression, model="CLUSTERING"):
    subscription = {"topic": "t", "subString": expression, "subVersion": 1, "expressionType": "SQL92"}
    consumer = {"groupName": "g", "messageModel": model, "subscriptionDataSet": [subscription]}
    await wire.ask(RequestCode.HEART_BEAT, orjson.dumps({"clientID": "x", "consumerDataSet": [consumer]}))


@pytest.mark.parametrize("cold", [True, False], ids=["cold", "hot"])
async def test_pulls_return_every_match_once_and_nothing_else(tmp_path, monkeypatch, cold):
    if cold:
        monkeypatch.setattr(MapCache, "read", lambda *arguments: b"")
    async with running(tmp_path) as cluster:
        wire = await cluster.wire("a")
        await fill(wire, range(2000))
        found, offset, sql = [], 0, "n < 70 OR n = 1234 OR n > 1997"
        while (response := await wire.pull("t", offset, tags=sql, expressionType="SQL92")).code != 19:
            assert len(bodies(response)) <= 32
            found += map(int, bodies(response))
            offset = int(response.fields["nextBeginOffset"])
        assert found == [*range(70), 1234, 1998, 1999]


async def test_a_waiting_pull_sleeps_through_what_its_heartbeats_filter_rejects(wire):
    await fill(wire, [0])
    await subscribe(wire, "n > 5")
    waiting = asyncio.create_task(wire.pull("t", 1, wait_ms=15_000, tags=None))  # As Go's, it says TAG.
    for number in (1, 2, 9):
        await fill(wire, [number])
    assert (bodies(await waiting), (await waiting).fields["nextBeginOffset"]) == ([b"9"], "4")


async def test_a_bad_filter_is_refused_with_its_place(wire):
    async def check(expression):
        data = {"topic": "t", "subString": expression, "expressionType": "SQL92"}
        return await wire.ask(
            RequestCode.CHECK_CLIENT_CONFIG, orjson.dumps({"group": "g", "subscriptionData": data})
        )

    await fill(wire, [0])
    assert (await check("n > 1")).code == 0
    await subscribe(wire, "n >> 1")
    for refused in (await check("n >> 1"), await wire.pull("t", tags=None)):
        assert (refused.code, "at character 4 ('> 1')" in refused.remark) == (23, True)
    assert (await wire.ask(RequestCode.CHECK_CLIENT_CONFIG, b"{")).fields["error"] == "bad_body"


@pytest.mark.parametrize("model", ["CLUSTERING", "BROADCASTING"])
async def test_a_new_master_never_serves_a_filtering_group_unfiltered(tmp_path, model):
    async with running(tmp_path, "abc") as cluster:
        master, slave, _ = await cluster.roles()
        wire = await cluster.wire(slave)
        await fill(wire, [1, 9])
        await subscribe(wire, "n > 5", model)
        await eventually(lambda: "g" in cluster.store(slave).state.table("groups"))
        await cluster.kill(master)
        await cluster.roles()
        assert bodies(await wire.pull("t", tags=None)) == [b"9"]  # Its node has replayed its heartbeat.
        wire.connection.close()
        newcomer = await cluster.wire(slave)

        async def has_left():
            return not await newcomer.members()

        await eventually(has_left)
        early = asyncio.create_task(newcomer.pull("t", tags=None))
        await newcomer.members()
        await subscribe(newcomer, "n > 5", model)
        assert bodies(await early) in ([b"9"], [])


async def test_a_fate_respects_the_filter_also_once_the_members_have_gone(lone, wire):
    await fill(wire, [1, 9])
    await subscribe(wire, "n > 5")
    await eventually(lambda: "g" in lone.store("a").state.table("groups"))
    await wire.ask(RequestCode.UNREGISTER_CLIENT, clientID="x", consumerGroup="g")
    questions = [ListFates(topic="t", queue=0, queue_offset=offset, tag=None) for offset in (0, 1)]
    pages = [await lone.nodes["a"].ask(question) for question in questions]
    assert [page.groups[0].fate for page in pages] == ["filtered_out", "pending"]


async def test_a_held_filter_counts_by_its_parsed_size_and_once_for_a_connection(wire, monkeypatch):
    monkeypatch.setattr(pulls, "MAX_HELD_BYTES", 100_000)
    await wire.put_topic("t")

    def hold(number):
        sql = " OR ".join([f"n = {number}"] * 60)  # About 500 characters, and 50 KB once parsed.
        return asyncio.create_task(wire.pull("t", tags=sql, expressionType="SQL92", wait_ms=15_000))

    held = [hold(number) for number in (1, 1, 1, 1, 2)]
    assert (await hold(3)).fields.get("error") == "too_many_pulls"
    await fill(wire, [1, 2])
    assert [bodies(await each) for each in held] == [[b"1"]] * 4 + [[b"2"]]
