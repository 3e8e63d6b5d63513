"""Give a test either broker: Kerolox under `make test`, and real RocketMQ under `make compat`."""

import itertools
import json
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from benchmarks.broker import call, create_topic, succeeded, wait_for
from benchmarks.java import INSTALL_JAVA, has_java
from benchmarks.rocketmq import BROKER_NAME, run_rocketmq
from kerolox.protocol.address import Address
from kerolox.protocol.codes import RequestCode, ResponseCode
from kerolox.protocol.frames import Command
from kerolox.testing import LocalCluster

EITHER_BROKER = ["kerolox", pytest.param("rocketmq", marks=pytest.mark.compat)]
QUEUES = 4

_ROCKETMQ_SETTINGS = {
    "transactionCheckInterval": 2000,  # In place of 30 s.
    "transactionOpBatchInterval": 50,  # A commit must be noted before the next check, or it is made twice.
    "traceTopicEnable": "true",
    "enableLmq": "true",
    "enableMultiDispatch": "true",
}

_names = itertools.count()


@dataclass
class Servers:
    kind: str
    name_servers: list[str]
    master: Address
    cluster: LocalCluster | None = None  # Kerolox alone has one.

    def new_topic(self, queues=QUEUES):
        topic = f"topic-{next(_names)}"
        create_topic(self.master, topic, queues)
        self.wait_for_route(topic)
        return topic

    def route(self, topic):
        return call(
            Address.parse(self.name_servers[0]), Command(RequestCode.GET_ROUTEINFO_BY_TOPIC, {"topic": topic})
        )

    def wait_for_route(self, topic):
        wait_for(f"the route of {topic}", lambda: self.route(topic).code == ResponseCode.SUCCESS)

    def committed(self, group, topic):
        fields = [{"consumerGroup": group, "topic": topic, "queueId": str(queue)} for queue in range(QUEUES)]
        answers = [call(self.master, Command(RequestCode.QUERY_CONSUMER_OFFSET, each)) for each in fields]
        return sum(int(answer.fields.get("offset", 0)) for answer in answers)

    def stored(self, topic, queues=QUEUES):
        """How many messages the topic's queues have been given."""
        fields = [{"topic": topic, "queueId": str(queue)} for queue in range(queues)]
        return sum(
            int(call(self.master, Command(RequestCode.GET_MAX_OFFSET, each)).fields["offset"])
            for each in fields
        )

    def new_group(self):
        """RocketMQ's consumers would find the group's retry topic only at their next 30 s route refresh."""
        group = f"group-{next(_names)}"
        if self.kind == "rocketmq":
            create_topic(self.master, f"%RETRY%{group}", 1)
            self.wait_for_route(f"%RETRY%{group}")
        return group

    def differs(self, *, kerolox, rocketmq):
        """Mark a deliberate difference. Each has its row on the compatibility page."""
        return kerolox if self.kind == "kerolox" else rocketmq


@contextmanager
def run_servers(kind, folder, nodes=3):
    """`nodes` counts Kerolox's replicas. RocketMQ is one broker and its name server."""
    if kind == "kerolox":
        with LocalCluster(nodes) as cluster:
            master = Address.parse(cluster[cluster.master()].client)
            yield Servers(kind, cluster.addresses.split(","), master, cluster)
            assert cluster.problems() == []
    else:
        if not has_java():
            pytest.skip(f"needs a JDK and Maven: {INSTALL_JAVA}")
        with run_rocketmq(folder, overrides=_ROCKETMQ_SETTINGS, light=True) as rocketmq:
            yield Servers(kind, [str(rocketmq.name_server)], rocketmq.master)


def lockable_queues(address, group, topic):
    """How many of them a stranger gets. It gives them back at once."""
    queues = [{"topic": topic, "brokerName": BROKER_NAME, "queueId": queue} for queue in range(QUEUES)]
    body = json.dumps({"consumerGroup": group, "clientId": "stranger", "mqSet": queues}).encode()
    granted = json.loads(succeeded(call(address, Command(RequestCode.LOCK_BATCH_MQ, body=body))).body)[
        "lockOKMQSet"
    ]
    succeeded(call(address, Command(RequestCode.UNLOCK_BATCH_MQ, body=body)))
    return len(granted)
