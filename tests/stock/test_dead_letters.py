"""A stock consumer of dead letters that have outlived their log."""

import pytest

from benchmarks.broker import call, succeeded
from kerolox.protocol.address import Address
from tests.admin.console.driver import post, send
from tests.admin.failures import send_back
from tests.chaos.support import until


@pytest.mark.soak
def test_each_letter_comes_once_and_expires_when_it_has_been_read(make_kerolox_cluster, connect, driver):
    node = make_kerolox_cluster(1, settings={"store": {"segment_size": "1MiB", "retention": "1s"}})["a"]
    post(node, "topics", name="t", queues=1)
    for each in send(node, "t", "a", "b", "c", keys=["k"]):
        succeeded(call(Address.parse(node.client), send_back(each)))
    until(lambda: not (node.data / "commitlog" / ("0" * 20)).exists(), "the first segment to go")

    consumer = connect(driver, [node.client], "%DLQ%g").push_consumer()
    consumer.receive_count(3)
    until(lambda: not node.get("/v1/groups/g/dead-letters")[1]["messages"], "the letters to expire", 60)
    assert sorted((each.body, each.keys) for each in consumer.receive()) == [
        (body, "k") for body in (b"a", b"b", b"c")
    ]
