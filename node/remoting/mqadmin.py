"""The requests that only RocketMQ's tools make: a broker's figures, groups' settings, progress and seeks."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

import orjson

from kerolox.node.broker.call import Call
from kerolox.node.broker.counters import Figures
from kerolox.node.broker.errors import Refusal, check_name, invalid, quoted
from kerolox.node.broker.group_settings import GROUP_SETTINGS, MAX_SET_GROUPS, checked_settings, settings_of
from kerolox.node.broker.groups import Member
from kerolox.node.broker.producers import Producer, Producers
from kerolox.node.operations import requests as questions
from kerolox.node.operations.context import Context, conflict
from kerolox.node.operations.paging import Pace
from kerolox.node.operations.positions import LATEST, Position
from kerolox.node.operations.queues import queue_count, split_records
from kerolox.node.operations.service import Desk
from kerolox.protocol.address import Address
from kerolox.protocol.codes import RequestCode, ResponseCode
from kerolox.protocol.frames import VERSION, Command
from kerolox.protocol.limits import group_name_fault
from kerolox.store import Delete, Put

MAX_SETTINGS_BYTES = 64 * 1024
MAX_LISTED_QUEUES = 65_536  # So that an answer fits a frame.
ORDER_NAMESPACE = "ORDER_TOPIC_CONFIG"
TPS_SPANS_S = (10, 60, 600)
# Kerolox has no thread pools to wait for, but `clusterList` needs these.
_NO_WAITS = dict.fromkeys(
    (
        "pageCacheLockTimeMills",
        *(
            f"{pool}ThreadPoolQueue{what}"
            for pool in ("send", "pull")
            for what in ("Size", "HeadWaitTimeMills")
        ),
    ),
    0,
)

Rows = list[tuple[str, int, Any]]  # Topic, queue id, and what is said of that queue.


def parse_group(body: bytes) -> dict[str, Any]:
    try:
        group = orjson.loads(body) if len(body) <= MAX_SETTINGS_BYTES else None
    except orjson.JSONDecodeError:
        group = None
    if not (isinstance(group, dict) and isinstance(group.get("groupName"), str)):
        remedy = f"Send a JSON object with a groupName, within {MAX_SETTINGS_BYTES:,} bytes"
        raise Refusal(ResponseCode.SYSTEM_ERROR, "bad_body", "the group's settings cannot be read", remedy)
    check_name(group_name_fault(group["groupName"]))
    return group


class MqAdmin:
    def __init__(self, context: Context, desk: Desk, producers: Producers, figures: Figures) -> None:
        self._context = context
        self._roster = desk.roster
        self._stats = desk.stats
        self._operations = desk.groups
        self._producers = producers
        self._figures = figures
        self._began_ms = context.host.wall_ms()

    async def broker_figures(self, call: Call) -> None:
        store, figures = self._context.store, self._figures
        samples = (await self._stats.samples(questions.ListSamples(since_ms=0), Pace())).samples
        earliest = await store.find_by_offset(store.log_start)
        table = {
            "brokerActive": "true",
            "brokerVersion": VERSION,
            "brokerVersionDesc": f"Kerolox-{version('kerolox')}",
            "bootTimestamp": self._began_ms,
            "putTps": _averages([sample.sent_per_s for sample in samples]),
            "getTransferredTps": _averages([sample.delivered_per_s for sample in samples]),
            "putMessageTimesTotal": figures.sent_messages,
            "putMessageSizeTotal": figures.sent_bytes,
            "commitLogMinOffset": store.log_start,
            "commitLogMaxOffset": store.log_end,
            "dispatchBehindBytes": store.log_end - store.dispatched,
            "commitLogDiskRatio": round(figures.disk_used_share, 4),
            "earliestMessageTimeStamp": split_records(earliest)[0].store_ms if earliest else self._began_ms,
            **_NO_WAITS,
        }
        call.answer(body=orjson.dumps({"table": {name: str(value) for name, value in table.items()}}))

    def put_group(self, call: Call) -> None:
        group, table = parse_group(call.request.body), self._context.state.table(GROUP_SETTINGS)
        if group["groupName"] not in table and len(table) >= MAX_SET_GROUPS:
            raise conflict(
                "too_many_groups", f"{MAX_SET_GROUPS:,} groups already have settings", "Delete some"
            )
        self._context.appender.change(
            [Put(GROUP_SETTINGS, group["groupName"], checked_settings(group))], call
        )

    def get_group(self, call: Call) -> None:
        check_name(group_name_fault(group := call.text("group")))
        call.answer(body=orjson.dumps(self._described(group)))

    async def all_groups(self, call: Call) -> None:
        await self._roster.load(pace := Pace())
        table: dict[str, Any] = {}
        async for names in pace.slices(sorted(self._roster.names())):
            table |= {name: self._described(name) for name in names}
        data_version = {"counter": 0, "stateVersion": 0, "timestamp": self._began_ms}
        body = {"dataVersion": data_version, "forbiddenTable": {}, "subscriptionGroupTable": table}
        call.answer({"totalGroupNum": str(len(table))}, orjson.dumps(body))

    async def delete_group(self, call: Call) -> None:
        context, group = self._context, call.text("groupName")
        check_name(group_name_fault(group))
        await self._roster.load(pace := Pace())
        if call.flag("cleanOffset") and self._roster.knows(group):
            order = questions.DeleteGroup(group=group)
            plan = await self._operations.delete(order, pace)
            context.appender.change(plan.changes, call)
            plan.once_staged()
        else:
            context.appender.change([Delete(GROUP_SETTINGS, group)], call)

    async def topic_bounds(self, call: Call) -> None:
        topic, pace, rows = call.text("topic"), Pace(), Rows()
        for queue_id in range(queue_count(self._context.topic(topic))):
            first, end = self._context.store.queue_range(topic, queue_id)
            last_ms = await self._stored_ms(topic, queue_id, end - 1, pace)
            rows.append(
                (topic, queue_id, {"minOffset": first, "maxOffset": end, "lastUpdateTimestamp": last_ms})
            )
        call.answer(body=self._offset_table(rows))

    async def progress(self, call: Call) -> None:
        context, group, fields = self._context, call.text("consumerGroup"), call.request.fields
        await self._roster.load(pace := Pace())
        rows = Rows()
        for topic in named_topics(fields) or self._roster.topics_with_offsets(group):
            settings = context.catalog.find(context.state, topic)
            for queue_id in range(settings["readQueueNums"] if settings else 0):
                offset = context.offsets.get(group, topic, queue_id) or 0
                row = {
                    "brokerOffset": context.store.queue_range(topic, queue_id)[1],
                    "consumerOffset": offset,
                    "pullOffset": offset,
                    "lastTimestamp": await self._stored_ms(topic, queue_id, offset - 1, pace),
                }
                rows.append((topic, queue_id, row))
            if len(rows) > MAX_LISTED_QUEUES:
                cause = f"the group {quoted(group)} reads over {MAX_LISTED_QUEUES:,} queues"
                raise invalid("too_many_queues", cause, "Ask for one topic")
        call.answer(body=self._offset_table(rows))

    async def seek(self, call: Call) -> None:
        context, group, topic = self._context, call.text("group"), call.text("topic")
        queue_id, offset, time_ms = (
            call.number("queueId", -1),
            call.number("offset", -1),
            call.number("timestamp"),
        )
        context.topic(topic)
        to = LATEST if time_ms < 0 else Position("time_ms", time_ms)
        if queue_id >= 0 and offset != -1:
            first, end = context.store.queue_range(topic, queue_id)
            if not first <= offset <= end + 1:
                cause = f"queue {queue_id} of {topic!r} has no offset {offset}"
                raise Refusal(
                    ResponseCode.SYSTEM_ERROR, "bad_field", cause, f"Give one from {first} to {end}"
                )
            to = Position("offset", offset)
        plan = await self._operations.seek_to(group, topic, to, queue_id if queue_id >= 0 else None, Pace())
        body = self._offset_table([(topic, row.queue, row.after) for row in plan.answer.offsets])
        context.appender.change(plan.changes, call, body)
        plan.once_staged()

    async def readers(self, call: Call) -> None:
        await self._roster.load(pace := Pace())
        call.answer(body=orjson.dumps({"groupList": await self._roster.readers(call.text("topic"), pace)}))

    async def topics_read(self, call: Call) -> None:
        await self._roster.load(Pace())
        call.answer(body=orjson.dumps({"topicList": self._roster.topics(call.text("group"))}))

    def consumers(self, call: Call) -> None:
        group = call.text("consumerGroup")
        members = self._context.groups.clients_of(group)
        if not members:
            cause = f"the group {quoted(group)} has no member online"
            raise Refusal(ResponseCode.CONSUMER_NOT_ONLINE, "no_members", cause, "Start one")
        held = [pair for member in members for pair in member.subscriptions.items()]
        newest = dict(sorted(held, key=lambda pair: pair[1].version))
        body = {
            "connectionSet": _connections(members),
            "subscriptionTable": {topic: each.described(topic) for topic, each in newest.items()},
            "messageModel": "BROADCASTING" if members[0].broadcasting else "CLUSTERING",
            **members[0].manner,
        }
        call.answer(body=orjson.dumps(body))

    def producers(self, call: Call) -> None:
        group = call.text("producerGroup")
        if not (members := self._producers.members_of(group)):
            cause = f"the producer group {quoted(group)} has no member online"
            raise Refusal(ResponseCode.SYSTEM_ERROR, "no_members", cause, "Start one")
        call.answer(body=orjson.dumps({"connectionSet": _connections(members)}))

    def ask_consumer(self, call: Call) -> None:
        """Only the client knows what it is doing, so this is passed on."""
        group, client_id = call.text("consumerGroup"), call.text("clientId")
        member = next(
            (each for each in self._context.groups.clients_of(group) if each.client_id == client_id), None
        )
        if member is None:
            cause = f"the group {quoted(group)} has no member {quoted(client_id)} online"
            raise Refusal(ResponseCode.SYSTEM_ERROR, "no_members", cause, "Check the client id")

        def on_answer(answer: Command | None) -> None:
            if answer:
                call.caller.send(call.request.reply(answer.code, body=answer.body, remark=answer.remark))
            else:
                cause = f"the consumer {quoted(client_id)} did not answer"
                call.refuse(
                    Refusal(ResponseCode.CONSUME_MSG_TIMEOUT, "no_answer", cause, "Retry, or look at its log")
                )

        stacks = str(call.flag("jstackEnable")).lower()
        fields = {"consumerGroup": group, "clientId": client_id, "jstackEnable": stacks}
        call.shed()
        if not member.caller.ask(
            Command(RequestCode.GET_CONSUMER_RUNNING_INFO, fields), call.deadline, on_answer
        ):
            on_answer(None)

    def _described(self, group: str) -> dict[str, Any]:
        return {"groupName": group, **settings_of(self._context.state, group), "attributes": {}}

    async def _stored_ms(self, topic: str, queue_id: int, queue_offset: int, pace: Pace) -> int:
        """0 if there is no such message, or no time left to read it."""
        reader = self._context.reader(topic, pace)
        if pace.row_is_due or queue_offset not in range(*reader.bounds(queue_id)):
            await pace.step(4)
            return 0
        record = await reader.one(queue_id, queue_offset)
        return record.store_ms if record else 0

    def _offset_table(self, rows: Rows) -> bytes:
        """Java reads this only with objects as keys, which JSON does not have."""
        broker = self._context.replica_group
        pairs = [
            b"%b:%b"
            % (orjson.dumps({"brokerName": broker, "queueId": id_, "topic": topic}), orjson.dumps(value))
            for topic, id_, value in rows
        ]
        return b'{"offsetTable":{%b}}' % b",".join(pairs)


def order_setting(call: Call) -> None:
    """mqadmin tells the name server too that a topic is ordered, or gone. Our routes follow the topic."""
    if (namespace := call.text("namespace")) != ORDER_NAMESPACE:
        cause = f"Kerolox does not serve a name server's settings, such as those in {quoted(namespace)}"
        raise Refusal(ResponseCode.REQUEST_CODE_NOT_SUPPORTED, "not_served", cause, "Keep them elsewhere")
    # Told that there is none, mqadmin prints a stack trace. An empty one means the same to it.
    call.answer({"value": ""} if call.request.code == RequestCode.GET_KV_CONFIG else None)


def named_topics(fields: Mapping[str, str]) -> list[str]:
    """Those that a request for a group's progress asks about."""
    names = fields.get("topicList") or fields.get("topic", "")
    return list(dict.fromkeys(filter(None, names.split(";"))))


def _averages(rates: list[float]) -> str:
    return " ".join(f"{sum(rates[-span:]) / max(1, len(rates[-span:])):.2f}" for span in TPS_SPANS_S)


def _connections(clients: Iterable[Member | Producer]) -> list[dict[str, Any]]:
    return [
        {
            "clientId": client.client_id,
            "clientAddr": str(Address.unpack(client.caller.born_host)),
            "language": client.language,
            "version": client.version if 0 <= client.version <= VERSION else VERSION,
        }
        for client in clients
    ]
