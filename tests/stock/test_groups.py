"""The stock clients on a cluster of two replica groups."""

from collections import Counter

import pytest

from benchmarks.broker import call
from kerolox.protocol.address import Address
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import Command
from kerolox.protocol.message_id import MessageId
from tests.chaos.support import until
from tests.stock.drivers import Message, by_body, numbered, run_mqadmin
from tests.stock.test_cluster import send_until_acknowledged


def by_node(cluster, messages):
    names = {Address.parse(node.client): name for name, node in cluster.nodes.items()}
    return Counter(names[Address.unpack(MessageId.parse(message.id).store_host)] for message in messages)


def test_clients_spread_over_the_groups_and_outlive_one(make_kerolox_cluster, connect, java, go):
    cluster = make_kerolox_cluster(1, groups=2, witnesses=1)
    witness = cluster["c"]
    both = [connect(driver, [witness.client], "made-by-a-send") for driver in (java, go)]
    producers = [clients.producer() for clients in both]
    sent = []
    for producer, label in zip(producers, "jg", strict=True):
        sent += producer.send([Message(f"{label} {n:02}".encode(), "paid", label) for n in range(16)])
        assert by_node(cluster, sent[-16:]) == {"a": 8, "b": 8}
    consumers = [clients.push_consumer() for clients in both]
    for consumer in consumers:
        assert consumer.receive_all(sent) == by_body(sent)
    assert by_body(producers[0].find_by_key("g")) == sent[16:]
    assert [producers[0].find_by_id(message.id) for message in sent[:8]] == sent[:8]

    cluster.kill("b")
    # Java retries in another group. Go 2.1.2 only takes the next queue, so its application must try again.
    later = producers[0].send(numbered(16, "java")) + send_until_acknowledged(producers[1], 16, "go")
    assert by_node(cluster, later) == {"a": 32}
    for consumer in consumers:
        consumer.receive_all(later)

    # Clients that start during the outage, and a topic that is made in it.
    until(lambda: is_left_out(witness), "the route to change")
    for driver, topic in ((java, "late-java"), (go, "late-go")):
        clients = connect(driver, [witness.client], topic)
        late = clients.producer().send(numbered(8))
        assert clients.push_consumer().receive_all(late) == late


def is_left_out(node):
    return (
        b"broker-b" not in call(Address.parse(node.client), Command(RequestCode.GET_BROKER_CLUSTER_INFO)).body
    )


@pytest.mark.soak
def test_mqadmin_works_on_every_group(make_kerolox_cluster, tmp_path):
    cluster = make_kerolox_cluster(1, groups=2)
    a, b = cluster["a"], cluster["b"]
    with run_mqadmin(tmp_path) as driver:

        def mqadmin(line):
            return driver.call("run", words=[*line.split(), "-n", a.client])

        def queues(topic):
            rows = (row.split() for row in mqadmin(f"topicStatus -t {topic}").splitlines())
            return Counter(row[0] for row in rows if row and row[0] in cluster.groups)

        assert all(group in mqadmin("clusterList") for group in cluster.groups)
        mqadmin("updateTopic -c local -t everywhere -r 3 -w 3")
        mqadmin(f"updateTopic -b {b.client} -t by-broker -r 2 -w 2")
        assert queues("everywhere") == {"broker-a": 3, "broker-b": 3}
        until(lambda: queues("by-broker") == {"broker-a": 2, "broker-b": 2}, "the topic to spread")
        mqadmin(f"updateTopic -b {a.client} -t by-broker -r 5 -w 5")
        assert queues("by-broker") == {"broker-a": 5, "broker-b": 2}
        mqadmin("deleteTopic -c local -t everywhere")
        assert b.get("/v1/topics/everywhere")[0] == 404
