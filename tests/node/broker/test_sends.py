import asyncio
import dataclasses

import pytest
from msgspec.structs import replace

from kerolox.protocol.address import Address
from kerolox.protocol.batch import encode_batch
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import ONE_WAY
from kerolox.protocol.message_id import MessageId
from kerolox.protocol.record import Record, decode_record, decode_records
from tests.node.in_process import SMALL_STORE, running
from tests.node.wire import bodies, command, eventually, log_offset, send_command


async def test_a_send_stores_what_it_was_given_and_says_where(lone, wire):
    properties = {"TAGS": "订单", "KEYS": "k1 k2", "UNIQ_KEY": "U1", "mine": "😀"}
    await wire.stored("t", b"first", queue=2)
    response = await wire.stored("t", b"second", queue=2, properties=properties, h=-7, g=1234, j=3)

    record = decode_record((await wire.pull("t", 1, queue=2)).body)
    assert (record.body, record.flag, record.born_ms, record.reconsume_times) == (b"second", -7, 1234, 3)
    assert record.properties == properties | {
        "CLUSTER": "demo",
        "MSG_REGION": "DefaultRegion",
        "TRACE_ON": "true",
    }
    assert MessageId.parse(response.fields["msgId"]) == record.id
    assert Address.unpack(record.store_host) == lone.config.nodes["a"].client
    assert [response.fields[name] for name in ("queueId", "queueOffset", "transactionId")] == ["2", "1", "U1"]


async def test_long_field_names_and_binary_headers_are_served(wire):
    fields = {
        "topic": "t",
        "defaultTopic": "TBW102",
        "queueId": 0,
        "sysFlag": 0,
        "bornTimestamp": 1,
        "flag": 0,
    }
    response = await wire.call(replace(command(RequestCode.SEND_MESSAGE, b"go", **fields), binary=True))
    assert (response.code, response.binary) == (0, True)
    assert bodies(await wire.pull("t")) == [b"go"]


async def test_a_message_without_a_unique_key_gets_one(wire):
    keys = [(await wire.stored("t")).fields["transactionId"] for _ in range(2)]
    assert keys[0] != keys[1]
    assert [record.unique_key for record in decode_records((await wire.pull("t")).body)] == keys


async def test_a_batch_becomes_consecutive_records(wire):
    response = await wire.send_batch("t", [(b"a", {"TAGS": "x"}), (b"b", {}), (b"c", {"KEYS": "k"})])
    records = decode_records((await wire.pull("t")).body)
    assert [(r.body, r.queue_offset, r.properties) for r in records] == [
        (b"a", 0, {"TAGS": "x"}),
        (b"b", 1, {}),
        (b"c", 2, {"KEYS": "k"}),
    ]
    assert response.fields["msgId"].split(",") == [str(record.id) for record in records]


async def test_a_one_way_send_is_stored_and_not_answered(lone):
    reader, writer = await asyncio.open_connection(*lone.config.nodes["a"].client)
    writer.write(replace(send_command("t", b"quiet"), flag=ONE_WAY, opaque=1).encode())
    writer.write(replace(send_command("t", b"loud"), opaque=2).encode())
    assert b'"opaque":2' in await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
    writer.close()
    assert bodies(await (await lone.wire("a")).pull("t")) == [b"quiet", b"loud"]


@pytest.mark.parametrize(
    "text", ["__CRC32#\x011234567890\x02a\x01b\x02", "a\x01b", "a\x01b\x02__CRC32#\x011"]
)
async def test_a_clients_own_checksum_is_stripped_and_a_missing_separator_is_added(wire, text):
    await wire.stored("t", i=text)
    raw = (await wire.pull("t")).body
    assert raw.count(b"__CRC32#") == 1
    assert decode_record(raw).properties["a"] == "b"


async def test_a_negative_queue_id_lets_the_broker_choose(wire):
    assert {(await wire.stored("t", queue=-1)).fields["queueId"] for _ in range(4)} == set("0123")


REFUSED = {
    "illegal name": (send_command("../up"), 29, "letters"),
    "long name": (send_command("t" * 128), 29, "127"),
    "empty body": (send_command("new", b""), 1, "no body"),
    "oversized body": (send_command("new", bytes(4 * 2**20 + 1)), 13, "4,194,304"),
    "larger than a segment": (send_command("new", bytes(2**20)), 13, "segment"),
    "larger than a segment, in a known topic": (send_command("t", bytes(2**20)), 13, "segment"),
    "oversized properties": (send_command("new", properties={"p": "é" * 16_380}), 13, "properties"),
    "bad queue": (send_command("new", queue=4), 29, "4 queues"),
    "internal topic": (send_command("SCHEDULE_TOPIC_XXXX"), 16, "internal"),
    "state topic": (send_command("KEROLOX_STATE"), 16, "internal"),
    "no template": (send_command("new", c="t"), 17, "no topic"),
    "not a number": (send_command("new", h="x"), 1, "'h'"),
    "too large a number": (send_command("new", h=2**31), 1, "'h'"),
    "too large a time": (send_command("new", g=2**63), 1, "'g'"),
    "missing field": (command(RequestCode.SEND_MESSAGE, b"x", topic="new"), 1, "'queueId'"),
    "broken batch": (send_command("new", b"\0\0\0\x30short", m="true"), 13, "item 1"),
    "a batch's own properties": (
        send_command("new", encode_batch([(0, b"x", b"")]), properties={"UNIQ_KEY": "U" * 2**15}, m="true"),
        13,
        "properties",
    ),
}


async def test_bad_input_gets_rocketmqs_code_and_a_plain_remark_and_stores_nothing(lone, wire):
    await wire.stored("t")
    log_end = lone.store("a").log_end
    for case, (request, code, words) in REFUSED.items():
        response = await wire.call(request)
        assert (response.code, response.fields["outcome"]) == (code, "not_stored"), case
        assert words in response.remark, case
    assert log_offset(await wire.stored("t")) == log_end


async def test_the_largest_body_and_properties_are_stored(tmp_path):
    async with running(tmp_path, store=dataclasses.replace(SMALL_STORE, segment_size_bytes=2**24)) as cluster:
        wire = await cluster.wire("a")
        await wire.stored("t", bytes(4 * 2**20), properties={"UNIQ_KEY": "U", "p": "x" * 32_250})
        assert isinstance(decode_record((await wire.pull("t")).body), Record)


async def test_an_unknown_request_gets_code_3(wire):
    response = await wire.ask(4242)
    assert (response.code, "4242" in response.remark) == (3, True)


async def test_ipv6_hosts_are_stored_and_routed(tmp_path):
    async with running(tmp_path, host="::1") as cluster:
        wire = await cluster.wire("a")
        message_id = (await wire.stored("t")).fields["msgId"]
        record = await cluster.nodes["a"].find_by_id(MessageId.parse(message_id))
        assert (len(message_id), Address.unpack(record.born_host).host) == (56, "::1")
        assert b'"[::1]:' in (await wire.ask(RequestCode.GET_ROUTEINFO_BY_TOPIC, topic="t")).body


async def test_a_nearly_full_disk_refuses_sends_serves_reads_and_resumes(lone, wire):
    await wire.stored("t", b"before")
    lone.disks["a"].full = True
    await eventually(lambda: "nearly full" in (lone.nodes["a"].unready_reason() or ""))
    response = await wire.send("t")
    assert (response.code, response.fields) == (14, {"error": "disk_full", "outcome": "not_stored"})
    assert bodies(await wire.pull("t")) == [b"before"]
    assert (await wire.commit("t", 1)).code == 0

    lone.disks["a"].full = False
    await eventually(lambda: lone.nodes["a"].unready_reason() is None)
    assert (await wire.stored("t")).fields["queueOffset"] == "1"
