import asyncio

import orjson
import pytest

from kerolox.node.broker import request_reply as replies
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.properties import decode_properties
from tests.node.in_process import running
from tests.node.wire import bodies, eventually

TOPIC = "demo_REPLY_TOPIC"


async def requester(cluster, name, client="asker", code=0):
    """It answers what is pushed to it with this code, or with None not at all."""
    wire = await cluster.wire(name)

    def take(request):
        wire.notices.append(request)
        if code is not None:
            wire.connection._write(request.reply(code).encode())

    wire.connection.on_request = take
    await wire.ask(
        RequestCode.HEART_BEAT, orjson.dumps({"clientID": client, "producerDataSet": [{"groupName": "p"}]})
    )
    return wire


async def reply(wire, body=b"pong", client="asker", topic=TOPIC):
    properties = {"MSG_TYPE": "reply", "CORRELATION_ID": "7", "REPLY_TO_CLIENT": client}
    return await wire.send(topic, body, properties=properties, code=RequestCode.SEND_REPLY_MESSAGE_V2)


async def test_a_reply_reaches_its_requester_through_any_two_nodes_and_after_a_failover(tmp_path):
    async with running(tmp_path, "abc") as cluster:
        names = master, slave, other = await cluster.roles()
        askers = {name: await requester(cluster, name, name) for name in names}
        for name in names:
            for way in names:
                response = await reply(await cluster.wire(way), way.encode(), name)
                assert response.code == 0, response.remark
            assert [pushed.body.decode() for pushed in askers[name].notices] == names
        pushed = askers[slave].notices[0]
        assert (pushed.code, pushed.fields["topic"]) == (326, TOPIC)
        assert decode_properties(pushed.fields["properties"].encode())["CORRELATION_ID"] == "7"
        assert len(bodies(await askers[slave].pull(TOPIC))) == 9
        await cluster.kill(master)
        await cluster.roles()
        for name in (slave, other):  # Neither has sent another heartbeat.
            assert (await reply(askers[slave], b"again", name)).code == 0
            assert askers[name].notices[-1].body == b"again"


async def test_a_reply_fails_and_is_not_stored_unless_its_requester_takes_it(lone, wire, monkeypatch):
    monkeypatch.setattr(replies, "RECONNECTING_S", 0)
    await requester(lone, "a", "refuses", code=1)
    leaver = await requester(lone, "a", "leaves", code=None)
    await requester(lone, "a", "silent", code=None)
    sent = [
        asyncio.create_task(reply(wire, client=client))
        for client in ("refuses", "leaves", "silent", "absent")
    ]
    await eventually(lambda: leaver.notices)
    leaver.connection.close()
    assert {(each.code, each.fields["error"]) for each in await asyncio.gather(*sent)} == {
        (1, "no_requester")
    }
    assert (await wire.pull(TOPIC)).code == 19


async def test_replies_that_wait_for_their_requester_are_bounded(lone, wire, monkeypatch):
    monkeypatch.setattr(replies, "MAX_WAITING_BYTES", 1500)
    slow = await requester(lone, "a", code=None)
    first = asyncio.create_task(reply(wire, bytes(1000)))
    await eventually(lambda: slow.notices)
    assert (await reply(wire, bytes(1000))).fields["error"] == "overloaded"
    slow.connection._write(slow.notices[0].reply(0).encode())
    assert (await first).code == 0
    await requester(lone, "a")
    assert (await reply(wire, bytes(1000))).code == 0


@pytest.mark.parametrize("fault", [{"body": b""}, {"topic": "orders"}, {"client": ""}])
async def test_a_malformed_reply_is_pushed_to_nobody(lone, wire, fault):
    asker = await requester(lone, "a")
    assert (await reply(wire, **fault)).fields["error"] == "bad_reply"
    assert asker.notices == []


async def test_a_reply_is_not_pushed_again_when_its_master_goes_before_the_requester_answers(tmp_path):
    async with running(tmp_path, "abc") as cluster:
        master, *_ = await cluster.roles()
        slow = await requester(cluster, master, code=None)
        sent = asyncio.create_task(reply(await cluster.wire(master)))
        await eventually(lambda: slow.notices)
        await cluster.stop(master)
        assert len(slow.notices) == 1
        assert (await sent).fields == {"error": "no_master", "outcome": "not_stored"}
