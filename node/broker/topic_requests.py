"""Create, change, delete and describe topics."""

from typing import Any

import orjson

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import INT32, Call
from kerolox.node.broker.errors import invalid, quoted
from kerolox.node.broker.offsets import Offsets
from kerolox.node.broker.topics import MAX_QUEUES, Catalog, Topic, data_version
from kerolox.store.host import Host

_FILTER_TYPES = ("SINGLE_TAG", "MULTI_TAG")
_ALL_PERMISSIONS = 15


class TopicRequests:
    def __init__(self, appender: Appender, catalog: Catalog, offsets: Offsets, host: Host) -> None:
        self._appender = appender
        self._catalog = catalog
        self._offsets = offsets
        self._host = host

    def put(self, call: Call) -> None:
        filter_type = call.request.fields.get("topicFilterType") or _FILTER_TYPES[0]
        if filter_type not in _FILTER_TYPES:
            cause = f"{quoted(filter_type)} is not a filter type"
            raise invalid("bad_field", cause, f"Use {' or '.join(_FILTER_TYPES)}")
        topic = Topic(
            readQueueNums=_number_up_to(call, "readQueueNums", 1, MAX_QUEUES),
            writeQueueNums=_number_up_to(call, "writeQueueNums", 1, MAX_QUEUES),
            perm=_number_up_to(call, "perm", 0, _ALL_PERMISSIONS),
            topicFilterType=filter_type,
            topicSysFlag=call.number("topicSysFlag", 0, INT32),
            order=call.flag("order"),
        )
        changes = self._catalog.put(self._appender.state(), call.text("topic"), topic, self._host.wall_ms())
        self._appender.change(changes, call)

    def delete(self, call: Call) -> None:
        name = call.text("topic")
        self._appender.change(self._catalog.delete(self._appender.state(), name, self._host.wall_ms()), call)
        self._offsets.forget_topic(name)

    def describe(self, call: Call) -> None:
        name = call.text("topic")
        call.answer(body=orjson.dumps(_described(name, self._catalog.require(self._appender.state(), name))))

    def describe_all(self, call: Call) -> None:
        state = self._appender.state()
        table = {name: _described(name, topic) for name, topic in self._catalog.all(state).items()}
        version = {"stateVersion": 0, **data_version(state)}
        call.answer(body=orjson.dumps({"dataVersion": version, "topicConfigTable": table}))


def _number_up_to(call: Call, name: str, least: int, most: int) -> int:
    value = call.number(name)
    if not least <= value <= most:
        raise invalid("bad_field", f"{name} is {value}", f"Give a number from {least} to {most:,}")
    return value


def _described(name: str, topic: Topic) -> dict[str, Any]:
    return {"topicName": name, **topic, "attributes": {}}
