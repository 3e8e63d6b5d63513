"""Verdicts, checks, recalls and retries name a message by its place, so its own topic decides the rights."""

from kerolox.client.connection import Connection
from kerolox.client.security import Security
from kerolox.protocol.address import Address
from kerolox.protocol.record import decode_records
from tests.access.support import SECRETS
from tests.node.broker.test_scheduled_sends import end, error, half, produce_for, recall, records, send_back
from tests.node.wire import Wire, eventually

DENIED = (16, "access_denied")


async def test_a_user_reaches_no_waiting_message_of_a_topic_that_is_closed_to_it(guarded):
    address = Address.parse(guarded[guarded.slaves()[0]].client)
    root, shop = [
        Wire(await Connection.open(address, security=Security(user, SECRETS[user].encode())))
        for user in ("root", "shop")
    ]
    await produce_for(shop)
    closed = await half(root, b"salary", "payroll", CHECK_IMMUNITY_TIME_IN_SECONDS="0")
    own = await half(shop, b"order", "orders", CHECK_IMMUNITY_TIME_IN_SECONDS="0")
    await eventually(lambda: shop.notices, 30)
    assert [decode_records(notice.body)[0].body for notice in shop.notices] == [b"order"]

    assert error(await end(shop, closed, 8, topic="orders", writer='[["*"],[]]')) == DENIED
    assert [(await end(*each, 8)).code for each in ((shop, own), (root, closed))] == [0, 0]

    timer = await root.stored("payroll", properties={"TIMER_DELAY_SEC": "900"})
    assert error(await recall(shop, timer, "payroll")) == DENIED
    assert error(await recall(shop, timer, "orders")) == (604, "bad_handle")

    (salary,), (order,) = await records(root, "payroll"), await records(root, "orders")
    assert error(await send_back(shop, salary, group="billing", originTopic="orders")) == DENIED
    assert error(await send_back(shop, order, group="hr")) == DENIED
    assert (await send_back(shop, order, group="billing")).code == 0
    for wire in (root, shop):
        wire.connection.close()
