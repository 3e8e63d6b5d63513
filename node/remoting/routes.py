"""The name server's answers: where a topic's queues are, and who the brokers are."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import orjson

from kerolox.node.broker.call import Call
from kerolox.node.broker.topics import Catalog, Topic
from kerolox.node.cluster.layout import Layout
from kerolox.node.config.model import ClusterConfig
from kerolox.node.operations.known_groups import GROUPS
from kerolox.protocol.limits import RETRY_PREFIX
from kerolox.store import State

STANDARD_JSON_VERSION = 401

_QUOTED_ID = re.compile(rb'"(\d+)":(?=")')

Masters = Mapping[str, str | None]  # By replica group.


class Routes:
    def __init__(self, layout: Layout, group: str, catalog: Catalog) -> None:
        self._layout = layout
        self._group = group
        self._catalog = catalog

    @property
    def _cluster(self) -> ClusterConfig:
        return self._layout.cluster

    def route(self, call: Call, state: State, master: str) -> None:
        topic = self._catalog.require(state, call.text("topic"))
        self.route_of(call, {self._group: topic}, {self._group: master})

    def cluster(self, call: Call, master: str) -> None:
        self.cluster_of(call, {self._group: master})

    def topic_list(self, call: Call, state: State) -> None:
        self.list_of(call, self._catalog.all(state), state)

    def route_of(self, call: Call, topics: Mapping[str, Topic], masters: Masters) -> None:
        """A route lists no slaves: they only forward, and old Go clients mistake them for the master."""
        queues = [
            {
                "brokerName": group,
                "readQueueNums": topic["readQueueNums"],
                "writeQueueNums": topic["writeQueueNums"],
                "perm": topic["perm"],
                "topicSysFlag": topic["topicSysFlag"],
            }
            for group, topic in topics.items()
        ]
        brokers = [
            self._broker(group, self._replicas(group, master)[:1]) for group, master in masters.items()
        ]
        body = orjson.dumps({"brokerDatas": brokers, "filterServerTable": {}, "queueDatas": queues})
        standard = call.request.version >= STANDARD_JSON_VERSION or call.flag("acceptStandardJsonOnly")
        call.answer(body=body if standard else _with_bare_ids(body))

    def cluster_of(self, call: Call, masters: Masters) -> None:
        brokers = {group: self._broker(group, self._replicas(group, name)) for group, name in masters.items()}
        body = {"brokerAddrTable": brokers, "clusterAddrTable": {self._cluster.name: list(brokers)}}
        call.answer(body=_with_bare_ids(orjson.dumps(body)))

    def list_of(self, call: Call, topics: Iterable[str], state: State) -> None:
        """mqadmin learns of consumer groups from their retry topics, so empty ones are listed too."""
        groups = (group for group, habit in state.table(GROUPS).items() if not habit["broadcasting"])
        names = {*topics, *(RETRY_PREFIX + group for group in groups)}
        call.answer(body=orjson.dumps({"topicList": sorted(names)}))

    def _replicas(self, group: str, master: str | None) -> list[str]:
        """The master comes first. Failing that any replica will do, since it forwards."""
        first = [master] if master and master in self._cluster.nodes else []
        return list(dict.fromkeys([*first, *self._cluster.replicas(group)]))

    def _broker(self, group: str, names: list[str]) -> dict[str, Any]:
        addresses = [
            self._cluster.nodes[name].advertise or self._cluster.nodes[name].client for name in names
        ]
        addresses[0] = self._cluster.group_advertise.get(group, addresses[0])
        return {
            "brokerAddrs": {str(number): str(address) for number, address in enumerate(addresses)},
            "brokerName": group,
            "cluster": self._cluster.name,
            "enableActingMaster": False,
        }


def _with_bare_ids(body: bytes) -> bytes:
    """RocketMQ writes integer keys without quotes, and older clients depend on it."""
    return _QUOTED_ID.sub(rb"\1:", body)
