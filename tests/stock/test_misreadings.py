"""The real clients meet the answers that they would misread."""

import asyncio
import itertools

import orjson
import pytest

from benchmarks.broker import call, create_topic, wait_for
from kerolox.node.broker.errors import Unavailable
from kerolox.node.broker.offsets import Offsets
from kerolox.protocol.address import Address
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import Command
from tests.node.in_process import running
from tests.stock.drivers import PATIENCE_S, ClientError, Message, failing, fresh_name, numbered, transaction

TOPIC = "orders"


def ask(node, code, **fields):
    return call(Address.parse(node.client), Command(code, {name: str(each) for name, each in fields.items()}))


def start(make_kerolox_cluster, queues):
    cluster = make_kerolox_cluster(3)
    master = cluster[cluster.master()]
    create_topic(Address.parse(master.client), TOPIC, queues)
    cluster.wait_until_in_sync()
    return cluster, master, cluster.slaves()


def test_a_go_producer_group_may_have_a_dot(kerolox_broker, connect, go):
    clients = connect(go, [kerolox_broker.client], TOPIC)
    producer = clients.producer(group="shop.orders", transactional=True)
    asked = transaction(b"asked", "unknown", "commit", CHECK_IMMUNITY_TIME_IN_SECONDS="1")
    sent = producer.send([asked, transaction(b"at once", "commit")], "transaction")
    assert clients.push_consumer().receive_all(sent) == sent


@pytest.mark.soak
def test_go_keeps_the_messages_that_it_cannot_send_back(make_kerolox_cluster, connect, go):
    cluster, master, slaves = start(make_kerolox_cluster, 1)
    clients = connect(go, [master.client], TOPIC)
    sent = clients.producer().send([failing(message, 1) for message in numbered(5)])
    cluster.kill(*slaves)
    consumer = clients.push_consumer(fails=True, retry_level=1)
    again = consumer.receive_count(10)[5:]
    assert sorted(message.body for message in again) == [message.body for message in sent]


@pytest.mark.soak
@pytest.mark.parametrize(("ordered", "failing_read"), [(False, 1), (True, 2)])
async def test_java_4_resumes_at_its_offset_after_a_refusal(
    tmp_path, monkeypatch, connect, java_4, ordered, failing_read
):
    """An ordered consumer reads its offset a second time, just before its first pull."""
    reads, read = itertools.count(1), Offsets._read

    def read_but_once(self, request, call):
        if request.topic == TOPIC and next(reads) == failing_read:
            raise Unavailable("no_master", "there is an outage", "Retry")
        return read(self, request, call)

    monkeypatch.setattr(Offsets, "_read", read_but_once)
    async with running(tmp_path) as cluster:
        wire = await cluster.wire("a")
        await wire.put_topic(TOPIC, 1, 1)
        for number in range(8):
            await wire.stored(TOPIC, b"%d" % number)
        await wire.commit(TOPIC, 6, "billing")
        clients = connect(java_4, [str(cluster.config.nodes["a"].client)], TOPIC)
        consumer = await asyncio.to_thread(clients.push_consumer, "billing", ordered=ordered)
        expected = [Message(b"6"), Message(b"7")]
        assert await asyncio.to_thread(consumer.receive_all, expected) == expected
        assert next(reads) > failing_read + 1
        await asyncio.to_thread(consumer.close)


@pytest.mark.soak
def test_a_go_consumer_that_has_shut_down_does_not_return_at_a_failover(make_kerolox_cluster, connect, go):
    cluster, master, (heir, _) = start(make_kerolox_cluster, 4)
    clients, instance = connect(go, [master.client], TOPIC), fresh_name("shop")
    producer = clients.producer(instance=instance)
    gone = clients.push_consumer("billing", instance=instance)
    gone.receive_all(producer.send(numbered(4)))
    stays = clients.push_consumer("billing")
    gone.close()

    def members():
        answer = ask(master, RequestCode.GET_CONSUMER_LIST_BY_GROUP, consumerGroup="billing")
        return [
            each.partition("@")[2] for each in orjson.loads(answer.body or b"{}").get("consumerIdList", [])
        ]

    wait_for("its next heartbeat", lambda: members() == [stays.name], PATIENCE_S)
    assert master.post("/v1/cluster/switchover", {"group": "broker-a", "to": heir})[0] == 200
    cluster.master(other_than=master.name)
    assert wait_for("the members", members) == [stays.name]
    stays.receive_all(producer.send(numbered(8, "after")))


@pytest.mark.soak
def test_a_long_group_name_stops_no_other_group_of_its_client(kerolox_broker, connect, go):
    clients, instance = connect(go, [kerolox_broker.client], TOPIC), fresh_name("shop")
    sent = clients.producer().send([Message(b"x")])
    clients.push_consumer("g" * 200, instance=instance)
    assert clients.pull_consumer(instance=instance).receive_all(sent) == sent
    assert "the group name has 200 characters" in kerolox_broker.log()


@pytest.mark.soak
def test_go_does_not_report_a_topic_that_was_refused(kerolox_broker, go):
    go.call("create_topic", servers=[kerolox_broker.client], topic=TOPIC)
    assert ask(kerolox_broker, RequestCode.GET_ROUTEINFO_BY_TOPIC, topic=TOPIC).code == 0
    with pytest.raises(ClientError, match="timeout"):
        go.call("create_topic", servers=[kerolox_broker.client], topic="no.dots")
    assert "'no.dots' is not a legal topic name" in kerolox_broker.log()
