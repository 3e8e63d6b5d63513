"""Where the unmodified Java and Go clients start. RocketMQ differs, as the compatibility page says."""

import pytest

from benchmarks.broker import call, create_topic, succeeded, wait_for
from tests.node.wire import send_command
from tests.stock.drivers import Message, by_body, failing, fresh_name, numbered

pytestmark = pytest.mark.parametrize("servers", ["kerolox"], indirect=True, scope="session")


def test_a_group_at_the_last_offset_gets_no_history_and_all_that_follows(servers, connect, driver):
    topic, group = servers.new_topic(2), servers.new_group()
    clients = connect(driver, servers.name_servers, topic)
    producer = clients.producer()
    producer.send(numbered(6, "history"))
    consumer = clients.push_consumer(group, from_last=True)
    sent = producer.send(numbered(6, "at once"))
    assert consumer.receive_all(sent) == sent
    wait_for("its start to be kept", lambda: servers.committed(group, topic) >= 6)
    consumer.close()

    create_topic(servers.master, topic, 4)
    producer = clients.producer()
    later = producer.send(numbered(20, "later"))
    assert {message.queue for message in later} == {0, 1, 2, 3}
    received = clients.push_consumer(group, from_last=True).receive_all(later)
    assert [message for message in received if message not in sent] == later


def test_a_push_consumer_of_a_light_queue_commits_that_queues_offset(servers, connect, clients, driver):
    name, group, producer = f"%LMQ%{fresh_name('inbox')}", servers.new_group(), clients.producer()
    producer.send(numbered(12))
    sent = [Message(b"%d" % n, system={"INNER_MULTI_DISPATCH": name}) for n in range(3)]
    producer.send([*sent[:2], failing(sent[2], 1)])
    consumer = connect(driver, servers.name_servers, name).push_consumer(group, fails=True, retry_level=1)
    *first_tries, retry = consumer.receive_count(4)
    assert [(each, each.queue_offset) for each in by_body(first_tries)] == list(
        zip(sent, range(3), strict=True)
    )
    assert (retry, retry.retries) == (sent[2], 1)
    consumer.close()
    wait_for("its commit", lambda: servers.committed(group, name) == 3)


@pytest.mark.soak  # A client takes up to 50 s to find a new queue.
def test_a_broadcasting_member_reads_a_queue_that_is_added_from_its_start(servers, connect, driver):
    topic = fresh_name("grown")
    create_topic(servers.master, topic, 1)
    clients = connect(driver, servers.name_servers, topic)
    producer = clients.producer()
    producer.send(numbered(2, "history"))
    member = clients.push_consumer(broadcast=True, from_last=True)
    sent = producer.send(numbered(2, "at once"))
    assert member.receive_all(sent) == sent

    create_topic(servers.master, topic, 4)
    later = [Message(b"later %d" % queue) for queue in range(4)]
    for queue, message in enumerate(later):
        succeeded(call(servers.master, send_command(topic, message.body, queue)))
    wait_for("the new queues", lambda: len(member.receive()) >= len(sent + later), 90)
    assert {each.body for each in member.received} == {each.body for each in sent + later}
