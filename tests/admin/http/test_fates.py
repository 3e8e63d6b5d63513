"""What operators see of retries, of messages that wait, and of traces."""

import time
import zlib
from dataclasses import replace

import pytest

from kerolox.admin.traces import MAX_EVENTS, Story
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.limits import TRACE_TOPIC
from tests.admin.api import join, serving
from tests.admin.failures import consumption, entry, fail, trace
from tests.node.in_process import SMALL_STORE
from tests.node.wire import eventually, send_command

DAY_MS = 86_400_000


async def fates(api, message_id):
    return {row.pop("group"): row for row in (await api.get(f"/v1/messages/{message_id}/fate"))["groups"]}


async def parked(api, message_id):
    return (await api.get(f"/v1/messages/{message_id}/fate"))["parked"]


async def commit(wire, topic, offset):
    fields = {"consumerGroup": "g", "topic": topic, "queueId": 0, "commitOffset": offset}
    assert (await wire.ask(RequestCode.UPDATE_CONSUMER_OFFSET, **fields)).code == 0


async def test_a_fate_follows_retries_to_death_and_back(api, wire):
    await api.create()
    await join(wire, "c1")
    await join(wire, "c2", "bystander")
    message, neighbour = (receipt["id"] for receipt in await api.send("ab"))
    await commit(wire, "t", 2)

    async def fate():
        found = await fates(api, message)
        assert found["bystander"] == {"fate": "pending"}
        return found["g"]

    async def comes_again():
        row = await fate()
        return "due_ms" not in row and row

    await fail(wire, neighbour, level=18)
    waiting = (await fates(api, neighbour))["g"]
    assert (waiting["fate"], waiting["failures"], waiting["resent"]) == ("retrying", 1, False)
    assert waiting["due_ms"] > time.time() * 1000 + 7_000_000
    assert await fate() == {"fate": "consumed"}

    await fail(wire, message, level=1)
    retry = await eventually(comes_again)
    assert (retry["fate"], retry["failures"]) == ("retrying", 1)
    await fail(wire, retry["copy_id"])
    dead = await fate()
    (letter,) = await api.rows("/v1/groups/g/dead-letters")
    assert dead == {"fate": "dead", "failures": 2, "copy_id": letter["id"]}
    assert await fates(api, letter["id"]) == {"g": dead}

    await api.do("POST", "/v1/groups/g/dead-letters/resend", {"all": True})
    again = await fate()
    assert (again["fate"], again["failures"], again["resent"]) == ("retrying", 0, True)
    await commit(wire, "%RETRY%g", 2)
    assert await fate() == again | {"fate": "consumed"}
    assert (await fates(api, letter["id"]))["g"] == (await fates(api, retry["copy_id"]))["g"] == await fate()


async def test_duplicates_with_one_unique_key_keep_their_own_fates(api, wire):
    await api.create()
    await join(wire, "c1")
    twins = [(await wire.send("t", properties={"UNIQ_KEY": "twin"})).fields["msgId"] for _ in range(2)]
    await fail(wire, twins[0])
    assert [(await fates(api, twin))["g"]["fate"] for twin in twins] == ["dead", "pending"]


async def test_without_the_index_letters_are_still_re_sent_and_fates_follow_offsets(tmp_path):
    async with serving(tmp_path, store=replace(SMALL_STORE, index=False)) as apis:
        api = apis["a"]
        wire = await api.cluster.wire("a")
        await api.create()
        await join(wire, "c1")
        (receipt,) = await api.send("a")
        await fail(wire, receipt["id"])
        assert await fates(api, receipt["id"]) == {"g": {"fate": "pending"}}
        assert (await api.do("POST", "/v1/groups/g/dead-letters/resend", {"all": True}))["resent"] == 1
        assert await api.error("GET", f"/v1/messages/{receipt['id']}/trace") == (409, "index_off")
        (timer,) = await api.send("b", delay_ms=DAY_MS)
        assert (await parked(api, timer["id"]))["state"] == "pending"


async def test_a_timer_says_when_it_is_due_and_then_has_the_fates_of_its_copy(api, wire):
    await api.create(queues=2)
    await join(wire, "c1")
    due_ms = int(time.time() * 1000) + DAY_MS
    (far,) = await api.send("a", queue=1, deliver_at_ms=due_ms)
    assert far["queue_offset"] is None
    assert await fates(api, far["id"]) == {}
    assert await parked(api, far["id"]) == {
        "kind": "timer",
        "topic": "t",
        "replica_group": "broker-a",
        "queue": 1,
        "state": "pending",
        "due_ms": due_ms,
        "delivered_id": None,
    }

    (near,) = await api.send("b", delay_ms=50)
    await eventually(lambda: fates(api, near["id"]))
    (copy,) = await api.rows("/v1/topics/t/messages")
    assert copy["store_ms"] >= copy["born_ms"] + 50
    assert (await parked(api, near["id"]))["delivered_id"] == copy["id"]
    assert await fates(api, near["id"]) == {"g": {"fate": "pending"}}

    (late,) = await api.send("c", deliver_at_ms=5)
    assert late["queue_offset"] == 1
    await api.do("DELETE", "/v1/topics/t")
    assert (await parked(api, far["id"]))["state"] in ("no_topic", "ended")


async def test_a_half_message_says_how_its_transaction_stands(api, wire):
    await api.create()
    half = (await wire.send("t", properties={"TRAN_MSG": "true", "PGROUP": "p", "UNIQ_KEY": "u"}, f=4)).fields
    waiting = await parked(api, half["msgId"])
    assert (waiting["kind"], waiting["state"]) == ("half", "pending")
    verdict = {"producerGroup": "p", "tranStateTableOffset": half["queueOffset"], "msgId": "u"}
    assert (await wire.ask(RequestCode.END_TRANSACTION, commitOrRollback=12, **verdict)).code == 0
    assert await parked(api, half["msgId"]) == waiting | {"state": "rolled_back", "due_ms": None}


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([{"delay_ms": -1}], "invalid_parameter"),
        ([{"delay_ms": 400 * DAY_MS}], "bad_timer"),
        ([{"delay_ms": 5, "deliver_at_ms": 5}], "invalid_message"),
        ([{"delay_ms": 5, "properties": {"DELAY": "1"}}], "invalid_message"),
        ([{"delay_ms": 5}, {}], "bad_batch"),
    ],
)
async def test_a_delay_that_cannot_be_kept_is_refused(api, messages, error):
    await api.create()
    body = {"messages": [{"body": "x", **message} for message in messages]}
    assert await api.error("POST", "/v1/topics/t/messages", body) == (400, error)
    assert len(api.cluster.store("a").parked) == 0


async def test_a_trace_joins_the_reports_about_one_message(api, wire):
    await api.create()
    message, other = await api.send("ab")
    key, path = message["unique_id"], f"/v1/messages/{message['id']}/trace"
    assert await api.get(path) == {"events": [], "cut_short": False}

    sent = entry("Pub", 1000, "r", "shop", "t", key, "", "", "host", 1, 7, 0, message["id"], "true")
    await wire.call(trace(key, consumption(key, "billing", 3000, request_id="r2", retries=1), sent))
    packed = consumption(key, "billing", 2000, succeeded=False) + consumption(other["unique_id"], "x", 1)
    await wire.call(send_command(TRACE_TOPIC, zlib.compress(packed.encode()), 0, {"KEYS": key}, f=0x301))
    await wire.call(send_command(TRACE_TOPIC, b"not zlib", 0, {"KEYS": key}, f=0x301))

    assert [tuple(event.values()) for event in (await api.get(path))["events"]] == [
        (1000, "send", "shop", "127.0.0.1", "succeeded", 7, None),
        (2000, "consume", "billing", "127.0.0.1", "failed", 25, 0),
        (3000, "consume", "billing", "127.0.0.1", "succeeded", 25, 1),
    ]
    assert [found["id"] for found in await api.rows("/v1/search", q=key)] == [message["id"]]


def told(*entries):
    story = Story("u")
    story.read("".join(entries).encode(errors="surrogateescape"), "host", 9000)
    return [(event.time_ms, event.action, event.group, event.result) for event in story.events()]


def test_half_a_consumption_is_still_told():
    assert told(
        entry("SubBefore", 10, "r", "began", "r1", "u", 0, "null"),
        entry("SubAfter", "r2", "u", 5, "false", "null", 2, 25, "ended"),
        entry("SubAfter", "r3", "u", 5, "true", "null", 1),
    ) == [
        (10, "consume", "began", "unfinished"),
        (20, "consume", "ended", "threw"),
        (8995, "consume", "", "timed_out"),
    ]


@pytest.mark.parametrize(
    "bad",
    [
        "u\udcff\x02",
        entry("Other", "u"),
        entry("SubBefore", "u"),
        entry("SubBefore", "soon", "r", "g", "r9", "u", 0),
        entry("SubBefore", 10**30, "r", "g", "r9", "u", 0),
        entry("SubBefore", -1, "r", "g", "r9", "u", 0),
        entry("SubBefore", 1, "r", "g", "r9", "not-u", 0),
        entry("EndTransaction", 1, "r", "g", "t", "u", "", "", "", 0, "u", "MAYBE"),
    ],
)
def test_a_report_that_cannot_be_read_spoils_no_other(bad):
    assert told(bad, consumption("u", "g", 7)) == [(7, "consume", "g", "succeeded")]


def test_a_flood_of_reports_is_cut_short():
    story = Story("u")
    flood = "".join(consumption("u", "g" * 1000, n, request_id=n) for n in range(MAX_EVENTS))
    story.read(flood.encode(), "host", 0)
    assert story.is_cut_short
    assert 0 < len(story.events()) <= MAX_EVENTS
    assert len(story.events()[0].group) < 1000
