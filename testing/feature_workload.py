"""Clients of queue locks, SQL92 filters, light queues and request-reply, which run beside the workload."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from random import Random
from typing import Any

import orjson

from kerolox.protocol.codes import RequestCode, ResponseCode
from kerolox.protocol.frames import Command
from kerolox.protocol.light_queues import MULTI_DISPATCH, light_offset
from kerolox.protocol.limits import REPLY_SUFFIX, TEMPLATE_TOPIC
from kerolox.protocol.message_id import MessageId
from kerolox.protocol.properties import encode_properties
from kerolox.protocol.record import Record, decode_records
from kerolox.protocol.sql import SQL92
from kerolox.testing.feature_history import FAN_TOPIC, SQL_FILTER, SQL_VIEW, VIEWS, FeatureHistory, Hold, Seen
from kerolox.testing.history import GARBLED
from kerolox.testing.limits import TOPIC
from kerolox.testing.prober import PROBE_GROUP, Prober, Pulled, pull_request

_CONTENDERS = 3
_LOCKED_QUEUES = 4
_RELEASED_SHARE = 0.7  # The other grants are kept, to be renewed later.
_TRUSTED_S = 30  # From when a lock was asked for.
_ORDERED_GROUP = "chaos-ordered"
_PAUSE_S = 0.04  # On average, between one actor's requests.
_LONG_POLL_MS = 400

Rest = Callable[[float], Awaitable[bool]]  # Says whether the run goes on.
Insist = Callable[[Prober, str, Callable[[], Awaitable[Any]]], Awaitable[Any]]


class FeatureWorkload:
    def __init__(self, history: FeatureHistory, probers: list[Prober], random: Random, rest: Rest) -> None:
        self._history, self._probers, self._random, self._rest = history, probers, random, rest
        self._now = asyncio.get_running_loop().time

    def on_request(self, prober: Prober, request: Command) -> None:
        if request.code == RequestCode.PUSH_REPLY_MESSAGE_TO_CLIENT:
            self._history.replies_received.append(_number_in(request.body))
            prober.answer(request)

    async def prepare(self, insist: Insist) -> None:
        first = self._probers[0]
        await insist(first, "create a topic", partial(first.create_topic, FAN_TOPIC, 1))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for number in range(_CONTENDERS):
                tasks.create_task(self._contend(f"contender-{number}"))
            for view in VIEWS:
                tasks.create_task(self._follow(view))
            tasks.create_task(self._fan_out())
            tasks.create_task(self._reply())

    async def audit(self, insist: Insist) -> None:
        prober = self._probers[0]
        final: dict[str, list[Seen]] = {}
        for view in (FAN_TOPIC, *VIEWS):
            seen, offset, at_end = final.setdefault(view, []), 0, False
            while not at_end:
                pull = partial(self._pull, prober, view, offset, seen, wait_ms=0)
                offset, at_end = await insist(prober, f"serve {view} at offset {offset}", pull)
        self._history.final = final

    async def _go_on(self, slowness: float = 1) -> bool:
        return await self._rest(self._random.uniform(0, 2 * slowness * _PAUSE_S))

    async def _contend(self, client: str) -> None:
        """It changes nodes at will, so an unlock that one of them holds back can come after a later lock."""
        holds: dict[int, Hold] = {}
        while await self._go_on():
            prober, queue = self._random.choice(self._probers), self._random.randrange(_LOCKED_QUEUES)
            queues, asked_at = [{"topic": TOPIC, "queueId": queue, "brokerName": ""}], self._now()
            body = orjson.dumps({"consumerGroup": _ORDERED_GROUP, "clientId": client, "mqSet": queues})
            response = await _ask(prober, Command(RequestCode.LOCK_BATCH_MQ, body=body))
            if not (response and orjson.loads(response.body)["lockOKMQSet"]):
                continue
            if queue not in holds or holds[queue].ended < self._now():
                holds[queue] = Hold(client, queue, self._now(), 0)
                self._history.holds.append(holds[queue])
            holds[queue].ended = asked_at + _TRUSTED_S
            if self._random.random() < _RELEASED_SHARE:
                await self._go_on()
                hold = holds.pop(queue)
                hold.ended = min(hold.ended, self._now())
                await _ask(prober, Command(RequestCode.UNLOCK_BATCH_MQ, body=body))

    async def _fan_out(self) -> None:
        for number in count():
            if not await self._go_on():
                return
            names = [view for view, belongs in VIEWS.items() if view != SQL_VIEW and belongs(number)]
            properties = {
                "n": number,
                "third": number % 3,
                "fifth": number % 5,
                MULTI_DISPATCH: ",".join(names),
            }
            request = _message(RequestCode.SEND_MESSAGE_V2, FAN_TOPIC, number, properties)
            if response := await _ask(self._random.choice(self._probers), request):
                self._history.acknowledged[number] = MessageId.parse(response.fields["msgId"]).log_offset

    async def _follow(self, view: str) -> None:
        seen, offset = self._history.consumed.setdefault(view, []), 0
        while await self._go_on(2):
            prober = self._random.choice(self._probers)
            if pulled := await self._pull(prober, view, offset, seen, wait_ms=_LONG_POLL_MS):
                offset = pulled.next_offset

    async def _pull(
        self, prober: Prober, view: str, offset: int, into: list[Seen], wait_ms: int
    ) -> Pulled | None:
        request = pull_request(FAN_TOPIC if view == SQL_VIEW else view, PROBE_GROUP, 0, offset, wait_ms)
        if view == SQL_VIEW:
            request.fields |= {"subscription": SQL_FILTER, "expressionType": SQL92}
        answers = (
            ResponseCode.PULL_NOT_FOUND,
            ResponseCode.PULL_RETRY_IMMEDIATELY,
            ResponseCode.PULL_OFFSET_MOVED,
        )
        response = await _ask(prober, request, *answers)
        if response is None or prober not in self._probers:  # The load may have moved to other nodes.
            return None
        into += [_seen(record, view) for record in decode_records(response.body)]
        # A deposed master may point backwards. Forwards, the rules see what retention did not take.
        if (next_offset := int(response.fields["nextBeginOffset"])) < offset:
            prober.last_failure = f"it says that {view} has no offset {offset}"
            return None
        return Pulled(next_offset, at_end=response.code == ResponseCode.PULL_NOT_FOUND)

    async def _reply(self) -> None:
        topic = None
        for number in count():
            if not await self._go_on(3):
                return
            requester, responder = self._random.choice(self._probers), self._random.choice(self._probers)
            if topic is None and (
                cluster := await _ask(responder, Command(RequestCode.GET_BROKER_CLUSTER_INFO))
            ):
                topic = cluster.body.partition(b'"clusterAddrTable":{"')[2].partition(b'"')[0].decode()
            client = f"requester-{requester.name}"
            heartbeat = orjson.dumps({"clientID": client, "producerDataSet": [{"groupName": "chaos-asks"}]})
            if topic and await _ask(requester, Command(RequestCode.HEART_BEAT, body=heartbeat)):
                reply = _message(
                    RequestCode.SEND_REPLY_MESSAGE_V2,
                    topic + REPLY_SUFFIX,
                    number,
                    {"REPLY_TO_CLIENT": client},
                )
                if await _ask(responder, reply):
                    self._history.replies_acknowledged.append(number)


async def _ask(prober: Prober, request: Command, *other_answers: ResponseCode) -> Command | None:
    _, response = await prober.request(request)
    return response if response and response.code in (ResponseCode.SUCCESS, *other_answers) else None


def _message(code: RequestCode, topic: str, number: int, properties: dict[str, Any]) -> Command:
    fields = {"a": "chaos", "b": topic, "c": TEMPLATE_TOPIC, "d": "1", "e": "0", "f": "0", "g": "0", "h": "0"}
    return Command(code, fields | {"i": encode_properties(properties).decode()}, b"%d" % number)


def _number_in(body: bytes) -> int:
    return int(body) if body.isdigit() else GARBLED


def _seen(record: Record, view: str) -> Seen:
    offset = light_offset(record.properties, view)
    return Seen(record.queue_offset if offset is None else offset, _number_in(record.body), record.log_offset)
