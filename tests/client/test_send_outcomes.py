"""What a send repeats and what it raises, for each thing that a node can do to it."""

import asyncio
from collections import Counter

import pytest

from kerolox.client import NotStored, OutcomeUnknown, Receipt, Refused, Unreachable, connect
from kerolox.client.connection import MAX_CALLS_IN_FLIGHT
from kerolox.client.outbox import MAX_BATCH_BYTES, MAX_SPREAD_BATCH
from kerolox.protocol.batch import decode_batch
from kerolox.protocol.codes import RequestCode
from tests.client.helpers import eventually, send_numbers
from tests.client.scripted_node import HANG_UP

SEND, BATCH = RequestCode.SEND_MESSAGE_V2, RequestCode.SEND_BATCH_MESSAGE


def answer(code, **fields):
    return lambda request: request.reply(code, fields, remark="the node's own words")


IN_DOUBT = {
    "hang-up": lambda request: HANG_UP,
    "silence": lambda request: None,
    "system error": answer(1),
    "flush time-out": answer(10),
    "no slave": answer(11),
    "slave time-out": answer(12),
    "a code from the future": answer(999),
    "unknown, whatever the code": answer(14, outcome="unknown"),
    "success without a receipt": answer(0),
}


@pytest.mark.parametrize("step", IN_DOUBT.values(), ids=IN_DOUBT)
async def test_a_send_that_might_be_stored_is_not_repeated_and_says_so(node, step):
    node.script(SEND, step)
    async with connect(node.address, timeout=2) as client:
        with pytest.raises(OutcomeUnknown, match="may be stored") as raised:
            await client.producer().send("T", "x")
        (sent,) = node.received(SEND)
        assert f"UNIQ_KEY\x01{raised.value.unique_id}\x02" in sent.fields["i"]
        await client.producer().send("T", "the next send is unharmed")


@pytest.mark.parametrize("step", [answer(2), answer(14), answer(17), answer(1, outcome="not_stored")])
async def test_a_send_known_not_to_be_stored_is_repeated_with_a_fresh_route(node, step):
    node.script(SEND, step)
    async with connect(node.address) as client:
        await client.producer().send("T", "x")
    assert [request.code for request in node.requests[1:]] == [
        RequestCode.GET_ROUTEINFO_BY_TOPIC,
        SEND,
        RequestCode.GET_ROUTEINFO_BY_TOPIC,
        SEND,
    ]


async def test_a_refusal_that_cannot_pass_is_raised_at_once_with_its_cause(node):
    node.script(SEND, answer(13, error="message_too_large"))
    async with connect(node.address) as client:
        with pytest.raises(NotStored, match="the node's own words") as raised:
            await client.producer().send("T", "x")
    cause = raised.value.__cause__
    assert (type(cause), cause.code, cause.error) == (Refused, 13, "message_too_large")


async def test_a_send_that_is_refused_to_the_end_is_not_stored(node):
    node.answers[SEND] = answer(14)
    async with connect(node.address, timeout=2) as client:
        with pytest.raises(NotStored, match="code 14"):
            await client.producer().send("T", "x")
    assert 1 < len(node.received(SEND)) < 30


async def test_resend_unknown_repeats_a_send_under_the_same_unique_id(node):
    node.script(SEND, IN_DOUBT["hang-up"], IN_DOUBT["slave time-out"])
    async with connect(node.address) as client:
        receipt = await client.producer(resend_unknown=True).send("T", "x")
    assert [sent.fields["i"] for sent in node.received(SEND)] == [f"UNIQ_KEY\x01{receipt.unique_id}\x02"] * 3


async def test_a_refusal_after_a_doubtful_try_is_still_an_unknown_outcome(node):
    node.script(SEND, IN_DOUBT["hang-up"], answer(13))
    async with connect(node.address) as client:
        with pytest.raises(OutcomeUnknown):
            await client.producer(resend_unknown=True).send("T", "x")


async def test_cancelling_the_client_cuts_the_drain_of_a_send_short_and_leaves_its_outcome_unknown(node):
    node.answers[SEND] = IN_DOUBT["silence"]
    with pytest.raises(asyncio.CancelledError):
        async with connect(node.address, timeout=3600) as client:
            send = asyncio.create_task(client.producer(resend_unknown=True).send("T", "x"))
            await eventually(lambda: node.received(SEND))
            raise asyncio.CancelledError
    with pytest.raises(OutcomeUnknown):
        await send


async def test_sends_beyond_the_bound_wait_unsent_and_are_not_stored(node):
    node.answers[SEND] = IN_DOUBT["silence"]
    async with connect(node.address, timeout=60) as client:
        producer = client.producer()
        sends = [
            asyncio.create_task(producer.send("T", "x", delay=1)) for _ in range(MAX_CALLS_IN_FLIGHT + 10)
        ]
        await eventually(lambda: len(node.received(SEND)) == MAX_CALLS_IN_FLIGHT)
        node.stop()
    outcomes = Counter(map(type, await asyncio.gather(*sends, return_exceptions=True)))
    assert outcomes == {OutcomeUnknown: MAX_CALLS_IN_FLIGHT, NotStored: 10}


async def test_sends_spread_over_replica_groups_and_go_round_one_that_is_down(node, make_node):
    other = node.masters["broker-b"] = await make_node()
    node.masters["broker-c"] = None
    async with connect(node.address) as client:
        receipts = await send_numbers(client, "T", range(10))
        assert Counter(receipt.replica_group for receipt in receipts) == {"broker-a": 5, "broker-b": 5}
        other.answers[SEND] = answer(14)
        assert {receipt.replica_group for receipt in await send_numbers(client, "T", range(10))} == {
            "broker-a"
        }


async def test_a_chosen_queue_is_never_swapped_for_another(node):
    node.masters = {"broker-a": None, "broker-b": node}
    async with connect(node.address, timeout=2) as client:
        assert (await client.producer().send("T", "x", queue=1)).replica_group == "broker-b"
        with pytest.raises(NotStored, match="'broker-a' has no master"):
            await client.producer().send("T", "x", queue=0)


async def test_a_silent_first_address_is_passed_over_without_waiting_for_it(node, make_node):
    silent = await make_node()
    silent.answers.clear()
    async with connect([silent.address, node.address], timeout=2) as client:
        assert (await client.producer().send("T", "x")).replica_group == "broker-a"


async def test_a_replica_that_is_no_name_server_is_asked_only_once(node, make_node):
    broker = node.masters["broker-a"] = await make_node()
    broker.answers[RequestCode.GET_ROUTEINFO_BY_TOPIC] = answer(3)
    async with connect(node.address) as client:
        await client.producer().send("T", "x")
        node.stop()
        for _ in range(2):
            with pytest.raises(NotStored) as raised:
                await client.producer().send("another", "x")
            assert isinstance(raised.value.__cause__, Unreachable)
        await client.producer().send("T", "a known route still serves")
    assert len(broker.received(RequestCode.GET_ROUTEINFO_BY_TOPIC)) == 1


async def test_a_cut_off_master_that_still_names_itself_is_left_for_the_real_one(node, make_node):
    successor = await make_node()
    node.replicas, node.answers[SEND] = [successor], answer(14)
    async with connect(node.address) as client:
        await client.producer().send("T", "x")
    assert [len(each.received(SEND)) for each in (node, successor)] == [1, 1]


def bodies_of(request):
    return [body for _, body, _ in decode_batch(request.body)] if request.code == BATCH else [request.body]


def sent(node):
    return [bodies_of(each) for each in node.requests if each.code in (SEND, BATCH)]


async def outcomes_of(*sends):
    return [type(each) for each in await asyncio.gather(*sends, return_exceptions=True)]


async def test_concurrent_sends_share_requests_of_bounded_size_and_a_timer_goes_alone(node):
    async with connect(node.address) as client:
        send = client.producer().send
        await asyncio.gather(*(send("T", "x") for _ in range(MAX_SPREAD_BATCH + 2)), send("T", "x", delay=5))
        await asyncio.gather(*(send("T", bytes(MAX_BATCH_BYTES // 3)) for _ in range(4)))
    assert sorted(map(len, sent(node))) == [1, 2, 2, 2, MAX_SPREAD_BATCH]


async def test_one_illegal_message_does_not_fail_the_rest_of_its_batch(node):
    node.script(BATCH, answer(13))
    node.script(SEND, node.answers[SEND], answer(13))
    async with connect(node.address) as client:
        sends = (client.producer().send("T", body) for body in "abc")
        assert await outcomes_of(*sends) == [Receipt, NotStored, Receipt]


async def test_each_send_of_a_doubtful_batch_is_repeated_or_not_as_its_own_producer_wishes(node):
    node.script(BATCH, IN_DOUBT["hang-up"])
    async with connect(node.address) as client:
        sends = (client.producer(resend_unknown=body == "b").send("T", body) for body in "abc")
        assert await outcomes_of(*sends) == [OutcomeUnknown, Receipt, OutcomeUnknown]
    assert sent(node) == [[b"a", b"b", b"c"], [b"b"]]


async def test_a_send_that_is_cancelled_before_it_leaves_is_left_out(node):
    async with connect(node.address) as client:
        sends = [asyncio.create_task(client.producer().send("T", body)) for body in "abc"]
        await asyncio.sleep(0)
        sends[0].cancel()
        assert await outcomes_of(*sends) == [asyncio.CancelledError, Receipt, Receipt]
    assert sent(node) == [[b"b", b"c"]]


@pytest.mark.parametrize(
    ("code", "expected", "requests"),
    [
        (14, [Receipt, Receipt, Receipt], [[b"1"], [b"1"], [b"2", b"other"]]),
        (1, [OutcomeUnknown, NotStored, Receipt], [[b"1"], [b"other"]]),
    ],
    ids=["is repeated", "fails"],
)
async def test_no_send_passes_an_earlier_one_of_its_key_that(node, code, expected, requests):
    node.script(SEND, IN_DOUBT["silence"])
    async with connect(node.address) as client:
        send = client.producer().send
        first = asyncio.create_task(send("T", "1", order_key="a"))
        await eventually(lambda: sent(node))
        later = asyncio.gather(
            send("T", "2", order_key="a"), send("T", "other", order_key="b"), return_exceptions=True
        )
        await asyncio.sleep(0.05)
        node.transports[-1].write(node.received(SEND)[0].reply(code).encode())
        assert await outcomes_of(first) + [type(each) for each in await later] == expected
    assert sent(node) == requests


async def test_a_key_can_be_sent_again_the_moment_that_it_has_failed(node):
    node.script(SEND, answer(1))
    async with connect(node.address) as client:
        with pytest.raises(OutcomeUnknown):
            await client.producer().send("T", "1", order_key="a")
        await client.producer().send("T", "1", order_key="a")
    assert sent(node) == [[b"1"], [b"1"]]


async def test_sends_go_round_a_replica_group_that_has_fallen_silent(node, make_node):
    frozen = node.masters["broker-b"] = await make_node()
    frozen.answers.clear()
    async with connect(node.address, timeout=60) as client:
        stuck = asyncio.create_task(client.producer().send("T", "x", queue=1))
        await eventually(lambda: client._session.masters.shunned())
        assert {receipt.replica_group for receipt in await send_numbers(client, "T", range(10))} == {
            "broker-a"
        }
        frozen.stop()
        assert await outcomes_of(stuck) == [OutcomeUnknown]
