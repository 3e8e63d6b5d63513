"""The express lane stores and answers exactly as the ordinary way does."""

import asyncio
from dataclasses import replace

import pytest

from kerolox.node.broker.express import Express
from kerolox.node.broker.sends import _COMPACT_NAMES, _LONG_NAMES
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import FrameReader
from kerolox.protocol.record import decode_records
from tests.node.in_process import running
from tests.node.wire import eventually, pull_command, send_command

KEY = {"UNIQ_KEY": "AB12"}


def plain(topic="t", properties=None, **fields):
    return send_command(topic, b"body", properties=KEY | (properties or {}), **fields)


def with_long_names(send):
    long_names = dict(zip(_COMPACT_NAMES, _LONG_NAMES, strict=True))
    return replace(
        send, code=RequestCode.SEND_MESSAGE, fields={long_names[k]: v for k, v in send.fields.items()}
    )


TAKEN = [
    plain(),
    plain(properties={"TAGS": "é", "KEYS": "k1 k2", "quote": '"\\'}, f=0x301, h=7, j=2, n="broker-a"),
    plain(i="TAGS\x01a\x02UNIQ_KEY\x01AB12"),
    with_long_names(plain(g=2**62, m="false")),
]
LEFT = [
    plain("missing", c="nowhere"),
    plain("SELF_TEST_TOPIC"),
    plain(queue=9),
    plain(h=-1),
    plain(g="soon"),
    plain(m="true"),
    plain(properties={"UNIQ_KEY": 'a"b'}),
    plain(properties={"__CRC32#": "1"}),
    plain(properties={"INNER_MULTI_DISPATCH": "%LMQ%a"}),
    plain(properties={"long": "x" * 40_000}),
    replace(plain(), body=b""),
    replace(plain(), binary=True),
]


@pytest.fixture
def taken(monkeypatch):
    sizes, take = [], Express.take
    monkeypatch.setattr(Express, "take", lambda *arguments: sizes.append(take(*arguments)) or sizes[-1])
    return sizes


async def exchange(cluster, sends, meanwhile=None):
    """All in one write. Gives the responses in the order of the sends."""
    reader, writer = await asyncio.open_connection(*cluster.config.nodes["a"].client)
    writer.write(b"".join(replace(send, opaque=number).encode() for number, send in enumerate(sends)))
    if meanwhile:
        await meanwhile()
    frames, responses = FrameReader(), []
    while len(responses) < len(sends):
        responses += frames.feed(await reader.read(2**16))
    writer.close()
    return sorted(responses, key=lambda response: response.opaque)


async def outcome(folder, sends):
    """All that a client can see, but for times, ports and what follows from them."""
    async with running(folder) as cluster:
        wire = await cluster.wire("a")
        await wire.stored("t", properties=KEY)
        responses = [response for run in sends for response in await exchange(cluster, run)]
        records = decode_records((await wire.call(pull_command("t"))).body)
    for response in responses:
        if response.code == 0:
            assert response.fields.pop("msgId") == str(records[int(response.fields["queueOffset"])].id)
    return responses, [replace(r, log_offset=0, store_ms=0, born_host=0, store_host=0) for r in records]


async def test_both_ways_give_the_same_records_and_answers(tmp_path, monkeypatch, taken):
    runs = [[send] for send in TAKEN] + [
        [TAKEN[0], send, TAKEN[0]][: 2 + (n < 3)] for n, send in enumerate(LEFT)
    ]
    express = await outcome(tmp_path / "express", runs)
    first_bytes = [len(replace(run[0], opaque=0).encode()) for run in runs]
    assert list(filter(None, taken)) == first_bytes
    monkeypatch.setattr(Express, "take", lambda *_: 0)
    assert await outcome(tmp_path / "ordinary", runs) == express


async def test_a_run_is_not_answered_before_its_fsync_and_each_send_learns_of_a_time_out(tmp_path, taken):
    async with running(tmp_path) as cluster:
        await (await cluster.wire("a")).stored("t")
        cluster.disks["a"].gate.clear()
        responses = await exchange(cluster, [plain()] * 3, lambda: eventually(lambda: any(taken)))
        cluster.disks["a"].gate.set()
    assert [(r.code, r.fields) for r in responses] == [
        (1, {"error": "not_confirmed", "outcome": "unknown"})
    ] * 3
    assert all("may or may not have been stored" in response.remark for response in responses)
