import asyncio

import pytest

from kerolox.node.broker import groups
from kerolox.node.operations.requests import ListMessages
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.message_id import MessageId
from kerolox.protocol.record import decode_records
from tests.node.wire import bodies, eventually, log_offset


def outcome(response):
    return response.code, int(response.fields["nextBeginOffset"])


@pytest.mark.parametrize(
    ("queue", "offset", "tags", "expected"),
    [
        (0, 0, "*", (0, 2)),
        (0, 0, "other", (20, 2)),
        (0, 2, "*", (19, 2)),
        (0, 3, "*", (21, 2)),
        (0, -1, "*", (21, 0)),
        (1, 0, "*", (19, 0)),
        (1, 5, "*", (21, 0)),
    ],
)
async def test_a_pull_says_where_to_go_next(wire, queue, offset, tags, expected):
    await wire.send_batch("t", [(b"a", {"TAGS": "x"}), (b"b", {})])
    assert outcome(await wire.pull("t", offset, queue, tags=tags)) == expected


async def test_tag_filters_are_exact_where_hashes_collide(wire):
    await wire.send_batch("t", [(tag.encode(), {"TAGS": tag}) for tag in ("Aa", "BB", "订单")])
    assert bodies(await wire.pull("t", tags=" BB || 订单")) == [b"BB", "订单".encode()]


async def test_a_filter_that_cannot_be_applied_is_refused(wire):
    await wire.stored("t")
    assert (await wire.pull("t", tags="||")).code == 23
    assert (await wire.pull("t", tags="a >", expressionType="SQL92")).code == 23


async def test_a_long_poll_waits_for_a_matching_message(wire):
    await wire.put_topic("t")
    poll = asyncio.create_task(wire.pull("t", tags="wanted", wait_ms=15_000))
    await wire.stored("t", b"no", properties={"TAGS": "other"})
    await wire.stored("t", b"yes", properties={"TAGS": "wanted"})
    assert (bodies(await poll), outcome(await poll)) == ([b"yes"], (0, 2))


async def test_a_long_poll_ends_when_its_time_is_up(wire):
    await wire.put_topic("t")
    assert outcome(await wire.pull("t", wait_ms=50)) == (19, 0)


async def test_a_pull_uses_its_own_members_filter(lone, wire):
    other = await lone.wire("a")
    await wire.send_batch("t", [(b"x", {"TAGS": "x"}), (b"y", {"TAGS": "y"})])
    await wire.heartbeat("one", tags="x", version=1)
    await other.heartbeat("two", tags="y", version=2)
    assert [bodies(await member.pull("t", tags=None)) for member in (wire, other)] == [[b"x"], [b"y"]]


async def test_a_late_heartbeat_neither_stalls_a_pull_nor_makes_it_skip(wire):
    await wire.send_batch("t", [(b"x", {"TAGS": "x"}), (b"y", {"TAGS": "y"})])
    assert bodies(await wire.pull("t", tags=None)) == [b"x", b"y"]
    await wire.heartbeat("one", tags="x", version=1)
    assert bodies(await wire.pull("t", tags=None, subVersion=2)) == [b"x", b"y"]


async def test_every_member_and_every_newcomer_hears_of_a_change(lone, wire):
    other = await lone.wire("a")
    await wire.heartbeat("one")
    await wire.heartbeat("one")
    await other.heartbeat("two")
    assert await wire.members() == await other.members() == ["one", "two"]
    assert (len(wire.notices), len(other.notices)) == (2, 1)
    assert (wire.notices[0].code, wire.notices[0].fields) == (40, {"consumerGroup": "g"})

    other.connection.close()
    await eventually(lambda: len(wire.notices) == 3)
    assert await wire.members() == ["one"]
    await wire.ask(RequestCode.UNREGISTER_CLIENT, clientID="one", consumerGroup="g")
    assert await wire.members() == []


async def test_a_silent_member_expires(monkeypatch, lone, wire):
    monkeypatch.setattr(groups, "MEMBER_LIFETIME_S", -10)
    monkeypatch.setattr("kerolox.node.mastership.MEMBER_EXPIRY_TICKS", 1)
    await wire.heartbeat("one")

    async def gone():
        return not await wire.members()

    assert await eventually(gone)


@pytest.mark.parametrize("body", [b"", b"[]", b'{"clientID":1}', b'{"clientID":"c","consumerDataSet":[{}]}'])
async def test_a_malformed_heartbeat_is_refused(wire, body):
    assert (await wire.ask(RequestCode.HEART_BEAT, body)).fields["error"] == "bad_heartbeat"


@pytest.mark.parametrize(("offset", "code"), [(1_000_000, 21), (11, 21), (10, 19)])
async def test_a_refused_pull_commits_nothing(wire, offset, code):
    await wire.send_batch("t", [(b"x", {})] * 10)
    await wire.commit("t", 3)
    assert (await wire.pull("t", offset, sysFlag=1, commitOffset=offset)).code == code
    assert await wire.committed("t") == (3 if code == 21 else offset)


async def test_offsets_that_ride_on_pulls_are_coalesced_into_one_record(lone, wire):
    await wire.send_batch("t", [(b"x", {})] * 99)
    records_before = lone.store("a").queue_range("KEROLOX_STATE", 0)[1]
    await asyncio.gather(*(wire.pull("t", sysFlag=1, commitOffset=offset) for offset in range(100)))
    assert await wire.committed("t") == 99
    await eventually(lambda: lone.store("a").state.table("offsets/t") == {"g/0": 99})
    assert lone.store("a").queue_range("KEROLOX_STATE", 0)[1] - records_before <= 2


async def test_an_explicit_commit_is_not_undone_by_an_earlier_riding_one(lone, wire):
    await wire.send_batch("t", [(b"x", {})] * 7)
    await wire.pull("t", sysFlag=1, commitOffset=1)
    await wire.commit("t", 7)
    await wire.pull("t", group="other", sysFlag=1, commitOffset=1)
    await lone.stop("a")
    await lone.start("a")
    wire = await lone.wire("a")
    assert (await wire.committed("t"), await wire.committed("t", "other")) == (7, 1)


async def test_queue_bounds_and_seek_by_time(wire):
    await wire.stored("t")
    stored_ms = decode_records((await wire.pull("t")).body)[0].store_ms

    async def ask(code, **fields):
        (value,) = (await wire.ask(code, **{"topic": "t", "queueId": 0} | fields)).fields.values()
        return int(value)

    assert [await ask(code) for code in (31, 30, 32)] == [0, 1, stored_ms]
    assert [await ask(code, topic="none") for code in (31, 30, 32)] == [0, 0, -1]
    assert [await ask(29, timestamp=stored_ms + later) for later in (0, 1)] == [0, 1]
    assert await ask(29, timestamp=stored_ms + 1, boundaryType="UPPER") == 0


async def test_a_key_gives_its_newest_messages_oldest_first_and_pages_reach_the_rest(lone, wire):
    numbers = [b"%d" % number for number in range(100)]
    await wire.send_batch("t", [(number, {"KEYS": "k"}) for number in numbers])
    assert bodies(await wire.by_key("t", "k", maxNum=1000)) == numbers[-64:]

    first = await lone.nodes["a"].ask(ListMessages(topic="t", key="k", limit=50))
    second = await lone.nodes["a"].ask(ListMessages(topic="t", key="k", limit=50, cursor=first.next))
    records = decode_records(b"".join(first.records + second.records))
    assert ([record.body for record in records], second.next) == (numbers[::-1], None)


async def test_lookup_checks_the_records_store_host_and_its_queue_entry(lone, wire):
    response = await wire.stored("t", b"found")
    message_id = MessageId.parse(response.fields["msgId"])
    find = lone.nodes["a"].find_by_id
    assert (await find(message_id)).body == b"found"
    assert await find(message_id._replace(store_host=bytes(8))) is None
    for offset in (log_offset(response) + 1, 2**40, 2**64 - 1):
        assert await find(message_id._replace(log_offset=offset)) is None
