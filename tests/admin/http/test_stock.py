"""The API beside RocketMQ's own clients."""

import json
from contextlib import ExitStack
from urllib.request import Request, urlopen

import pytest

from tests.admin.shell import wait_for
from tests.stock.drivers import Clients, fresh_name, numbered, run_go, run_java


# After a seek, the Go client rests for 10 s and then waits for its next rebalance.
@pytest.fixture(scope="module", params=[run_java, pytest.param(run_go, marks=pytest.mark.soak)])
def driver(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("driver")) as driver:
        yield driver


def post(node, path, body):
    with urlopen(Request(f"http://{node.admin}{path}", json.dumps(body).encode())) as reply:
        return json.load(reply)


def test_a_live_stock_consumer_follows_a_seek_and_raises_no_false_alarm(node, driver):
    topic, group, radio = map(fresh_name, ("topic", "group", "radio"))
    post(node, "/v1/topics", {"name": topic, "queues": 2})
    with ExitStack() as cleanup:
        clients = Clients(cleanup, driver, [node.client], topic)
        sent = clients.producer().send(numbered(10))
        consumer = clients.push_consumer(group, tags="paid || sent")
        clients.push_consumer(radio, broadcast=True).receive_all(sent)
        assert consumer.receive_all(sent) == sent

        consumer.received.clear()
        post(node, f"/v1/groups/{group}/seek", {"topic": topic, "to": "-2"})
        again = [message for message in sent if message.queue_offset >= 3]
        assert consumer.receive_all(again) == again

        def fates():
            return node.get(f"/v1/messages/{again[0].id}/fate")[1]["groups"]

        wait_for(lambda: fates() == [{"group": group, "fate": "consumed"}])
        assert node.get(f"/v1/groups/{radio}")[1]["broadcasting"]
        assert [row["code"] for row in node.get("/v1/warnings")[1]["warnings"]] == ["single_disk"]
