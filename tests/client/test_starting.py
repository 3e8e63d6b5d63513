"""A group's start rule applies once, when it first subscribes to a topic."""

import asyncio
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from kerolox.client import connect
from tests.client.helpers import eventually, numbers_in, reading, send_numbers, take


@pytest.mark.parametrize("start", ["latest", datetime.now(UTC) + timedelta(days=1)], ids=["latest", "a time"])
async def test_queues_that_appear_while_a_group_is_stopped_are_read_whole(client, topic, group, start):
    await client.create_topic(topic, queues=2)
    await send_numbers(client, topic, [-1], queue=1)
    async with client.consumer(topic, group=group, start=start):
        pass
    await client.create_topic(topic, queues=4)
    for queue in range(4):
        await send_numbers(client, topic, range(5 * queue, 5 * queue + 5), queue=queue)
    async with client.consumer(topic, group=group, start=start) as consumer:
        assert sorted(numbers_in(await take(consumer, 20))) == list(range(20))


@pytest.mark.parametrize("start", [lambda: "latest", lambda: datetime.now(UTC)], ids=["latest", "now"])
async def test_a_topic_that_appears_while_a_group_is_stopped_is_read_whole(kerolox_broker, start):
    topic, group = f"later-{uuid4().hex}", f"early-{uuid4().hex}"
    async with connect(kerolox_broker.client) as client:
        async with client.consumer(topic, group=group, start=start()):
            pass
        await send_numbers(client, topic, range(4))
        async with client.consumer(topic, group=group, start=start()) as consumer:
            assert sorted(numbers_in(await take(consumer, 4))) == [0, 1, 2, 3]


async def test_a_group_that_has_read_nothing_yet_keeps_its_first_rule(client, topic, group):
    await client.create_topic(topic, queues=2)
    async with client.consumer(topic, group=group):
        pass
    for queue in range(2):
        await send_numbers(client, topic, [queue], queue=queue)
    async with client.consumer(topic, group=group, start="latest") as consumer:
        assert sorted(numbers_in(await take(consumer, 2))) == [0, 1]


async def test_members_that_begin_together_take_no_queue_for_a_new_one(client, topic, group):
    await client.create_topic(topic, queues=6)
    for queue in range(6):
        await send_numbers(client, topic, [-1], queue=queue)
    inboxes, done = [], asyncio.Event()

    async def be_member():
        async with reading(client.consumer(topic, group=group, start="latest")) as received:
            inboxes.append(received)
            await done.wait()

    def numbers():
        return {number for inbox in inboxes for number in numbers_in(inbox)}

    async with asyncio.TaskGroup() as members:
        for _ in range(3):
            members.create_task(be_member())
        await eventually(lambda: inboxes)
        for queue in range(6):
            await send_numbers(client, topic, [queue], queue=queue)
        await eventually(lambda: numbers() >= set(range(6)))
        done.set()
    assert -1 not in numbers()
