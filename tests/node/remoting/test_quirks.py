"""The answers that stock clients get where they would misread the usual one."""

import asyncio

import orjson
import pytest

from kerolox.node.broker import errors, groups
from kerolox.node.broker.call import ANSWER_WITHIN_S
from kerolox.node.cluster import registrations
from kerolox.node.remoting.errors import refusal_frame
from kerolox.node.remoting.quirks import safe_refusal
from kerolox.protocol.codes import RequestCode, ResponseCode
from kerolox.replication.ha import master as ha_master
from tests.node.in_process import running
from tests.node.wire import bodies, command, eventually, log_offset, pull_command

GO, JAVA_4, JAVA_5 = ("GO", 317), ("JAVA", 409), ("JAVA", 513)


def sent_by(client, request):
    request.language, request.version = client
    return request


def heartbeat(*names, client=JAVA_5, client_id="c", tags="*", producers=(), **more):
    subscriptions = [{"topic": "t", "subString": tags}] if tags else []
    body = {
        "clientID": client_id,
        "consumerDataSet": [{"groupName": name, "subscriptionDataSet": subscriptions} for name in names],
        "producerDataSet": [{"groupName": name} for name in producers],
    }
    return sent_by(client, command(RequestCode.HEART_BEAT, orjson.dumps(body | more)))


@pytest.fixture
async def trio(tmp_path):
    async with running(tmp_path, "abc") as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("client", "code", "kind", "expected"),
    [
        *((GO, 36, kind, None) for kind in (errors.NotYet, errors.Unavailable, errors.OutcomeUnknown)),
        *((GO, 36, kind, None) for kind in (errors.InternalError, errors.Conflict, errors.AccessDenied)),
        (GO, 36, errors.NotFound, 1),
        (GO, 36, errors.TooLarge, 13),
        (GO, 38, errors.NotYet, None),
        (GO, 38, errors.NotFound, 1),
        (GO, 38, errors.AccessDenied, 16),
        (GO, 17, errors.Invalid, None),
        (GO, 215, errors.AccessDenied, None),
        (GO, 215, errors.NoSuchTopic, 17),
        (GO, 14, errors.NotYet, 14),
        (GO, 10, errors.NotYet, 14),
        (JAVA_4, 14, errors.NotYet, 0),
        (JAVA_4, 14, errors.AccessDenied, 0),
        (JAVA_4, 14, errors.NoMatch, 22),
        (JAVA_4, 36, errors.NotYet, 14),
        (JAVA_4, 38, errors.NotYet, 14),
        (JAVA_5, 14, errors.NotYet, 14),
    ],
)
def test_what_each_client_is_told_of_a_refusal(client, code, kind, expected):
    request = sent_by(client, command(code))
    refusal = refusal_frame(kind("why", "cause", "Remedy"), request, writes=code in (10, 36), for_node=False)
    answer = safe_refusal(request, refusal)
    assert (answer and answer.code) == expected
    assert answer is None or (answer.fields["error"] == "why" and "offset" not in answer.fields)


async def test_go_gets_no_answer_while_it_cannot_send_back(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ha_master, "PATIENCE_TICKS", 1)
    async with running(tmp_path, "abc", min_in_sync=3) as cluster:
        master, slave, other = await cluster.roles()
        wires = [await cluster.wire(name) for name in (master, slave)]
        offset = log_offset(await wires[0].stored("t"))
        await cluster.kill(other)
        await eventually(lambda: cluster.nodes[master].unready_reason())
        for refused, wire in enumerate(wires, 1):
            go, java = (
                asyncio.create_task(
                    wire.call(sent_by(client, command(36, group="g", offset=offset, delayLevel=0)))
                )
                for client in (GO, JAVA_4)
            )
            assert (await java).fields["error"] == "not_enough_replicas"
            # The two wait for the disk side by side, so either may be refused first.
            await eventually(lambda count=refused: caplog.text.count("Refused a client") == count)
            await wire.members()
            assert not go.done()
            go.cancel()
        assert caplog.text.count("Refused a client at 127.0.0.1: 2 of 3 required replicas") == 2


async def test_consumers_can_start_while_a_takeover_has_stalled(tmp_path, monkeypatch):
    monkeypatch.setattr(ha_master, "PATIENCE_TICKS", 1)
    async with running(tmp_path, "abc", min_in_sync=3) as cluster:
        master, *slaves = await cluster.roles()
        wire = await cluster.wire(master)
        await wire.stored("t", b"first")
        await wire.commit("t", 1)
        await wire.stored("t", b"second")
        await eventually(lambda: all(cluster.store(name).queue_range("t", 0) == (0, 2) for name in slaves))
        end = cluster.store(master).log_end
        cluster.disks[master].gate.clear()
        unconfirmed = asyncio.create_task(wire.send("new"))
        await eventually(lambda: all(cluster.store(name).log_end > end for name in slaves))
        unconfirmed.cancel()
        await cluster.kill(master)
        heir = await eventually(
            lambda: next((n for n in slaves if cluster.nodes[n].member.replica.master), None)
        )
        for name in slaves:
            wire = await cluster.wire(name)
            route = await wire.ask(RequestCode.GET_ROUTEINFO_BY_TOPIC, topic="t")
            assert str(cluster.config.nodes[heir].client).encode() in route.body, route.remark
            assert await wire.committed("t") == 1
            assert bodies(await wire.pull("t", 1)) == [b"second"]
            # What the confirmed tables lack may be in the log's tail.
            assert (await wire.ask(RequestCode.GET_ROUTEINFO_BY_TOPIC, topic="new")).code == 14
            place = {"consumerGroup": "new", "topic": "t", "queueId": 0}
            assert (await wire.ask(14, **place)).code == 14
            answer = await wire.call(sent_by(JAVA_4, command(14, **place)))
            assert (answer.code, answer.fields) == (0, {"error": "not_enough_replicas"})


async def test_a_consumer_that_has_lost_its_place_is_sent_to_its_groups_offset(wire):
    for _ in range(3):
        await wire.stored("t")
    await wire.commit("t", 2)
    for group, expected in (("g", "2"), ("new", "0")):
        answer = await wire.call(sent_by(JAVA_4, pull_command("t", -1, group=group)))
        assert (answer.code, answer.fields["nextBeginOffset"]) == (ResponseCode.PULL_OFFSET_MOVED, expected)


async def test_a_new_master_hears_only_what_clients_still_say(trio, monkeypatch):
    master, slave, _ = await trio.roles()
    wire, loop = await trio.wire(slave), asyncio.get_running_loop()
    await wire.call(heartbeat("g", client_id="silent"))
    silent_since = loop.time()
    await wire.call(heartbeat("g", "kept", client=GO, client_id="go"))
    await wire.call(heartbeat("kept", client=GO, client_id="go"))
    await wire.call(heartbeat("g", client_id="alive", tags="wanted"))
    await wire.call(heartbeat("g", client_id="alive", tags=None, withoutSub=True))
    assert await wire.members() == ["alive", "silent"]

    # The clock as it will be when only the first heartbeat is too old.
    replay, then = (
        registrations.Registrations.replay,
        silent_since + ANSWER_WITHIN_S + groups.HEARTBEAT_WITHIN_S,
    )
    monkeypatch.setattr(registrations.Registrations, "replay", lambda self, now: replay(self, then))
    await trio.kill(master)
    await trio.master(other_than=master)
    await wire.send_batch("t", [(b"no", {"TAGS": "other"}), (b"yes", {"TAGS": "wanted"})])
    assert (await wire.members(), await wire.members("kept")) == (["alive"], ["go"])
    assert bodies(await wire.pull("t", tags=None)) == [b"yes"]


async def test_a_short_heartbeat_keeps_the_subscriptions_and_asks_for_a_whole_one(wire):
    await wire.send_batch("t", [(b"no", {"TAGS": "other"}), (b"yes", {"TAGS": "wanted"})])
    await wire.call(heartbeat("g", tags="wanted", heartbeatFingerprint=7))
    answer = await wire.call(heartbeat("g", "new", tags=None, heartbeatFingerprint=7, withoutSub=True))
    assert (answer.code, answer.fields) == (0, {"IS_SUB_CHANGE": "true"})
    assert bodies(await wire.pull("t", tags=None)) == [b"yes"]
    assert await wire.members("new") == ["c"]


async def test_an_illegal_group_is_left_out_of_a_heartbeat(trio, caplog):
    _, slave, _ = await trio.roles()
    wire, long = await trio.wire(slave), "g" * 200
    assert (await wire.call(heartbeat(long, "g"))).code == 0
    assert await wire.members() == ["c"]
    assert "the group name has 200 characters" in caplog.text
    assert (await wire.ask(38, consumerGroup=long)).fields["error"] == "illegal_name"

    assert (await wire.call(heartbeat(long, producers=["p"]))).fields["error"] == "illegal_name"
    assert (
        b'"clientId":"c"'
        in (await wire.ask(RequestCode.GET_PRODUCER_CONNECTION_LIST, producerGroup="p")).body
    )


async def test_a_group_for_which_there_is_no_room_stops_no_other(wire, monkeypatch):
    monkeypatch.setattr(groups, "MAX_MEMBERSHIPS", 1)
    await wire.send_batch("t", [(b"no", {"TAGS": "other"}), (b"yes", {"TAGS": "wanted"})])
    await wire.call(heartbeat("g"))
    assert (await wire.call(heartbeat("new", "g", tags="wanted"))).fields["error"] == "too_many_consumers"
    assert bodies(await wire.pull("t", tags=None)) == [b"yes"]
    assert await wire.members("new") == []


@pytest.mark.parametrize(
    ("group", "code"), [("shop.orders", 0), ("g" * 255, 0), ("g" * 256, 29), ("a\x02b", 29)]
)
async def test_a_producer_group_needs_no_topics_name(wire, group, code):
    assert (await wire.send("t", properties={"TRAN_MSG": "true"}, a=group, f=4)).code == code
