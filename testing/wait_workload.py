"""The part of the workload that sets and recalls timers, runs transactions, and sends messages back.

It has topics of its own, of one queue each. Every request is made once, and written into the history.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from random import Random

import orjson

from kerolox.protocol import codes, flags
from kerolox.protocol.codes import RequestCode, ResponseCode
from kerolox.protocol.frames import Command
from kerolox.protocol.limits import DEAD_LETTER_PREFIX, RETRY_PREFIX, TEMPLATE_TOPIC
from kerolox.protocol.properties import UNIQUE_KEY, encode_properties
from kerolox.protocol.record import Record, decode_records
from kerolox.testing.history import GARBLED, History
from kerolox.testing.limits import TOPIC
from kerolox.testing.outcome import Outcome
from kerolox.testing.prober import Prober, pull_request
from kerolox.testing.wait_history import Arrival, Ending, Verb, Wait, WaitKey, WaitKind, Waits

GROUP = f"{TOPIC}-waits"  # Of its producers and its consumer.
WAIT_TOPIC, RETRY_TOPIC, DEAD_TOPIC = TOPICS = (GROUP, RETRY_PREFIX + GROUP, DEAD_LETTER_PREFIX + GROUP)

_KINDS: dict[WaitKind, int] = {"timer": 7, "distant timer": 3, "delay": 1, "transaction": 8}  # With weights.
_MAX_TIMER_MS = 600
_DISTANT_MS = 300 * 86_400_000
_MAX_UNDER_WAY = 256
_SEND_BACK_SHARE = 0.25
_LONG_POLL_MS = 700
_PAUSE_S = 0.05
_ARRIVE_WITHIN_S = 6.0  # Once every node takes sends again. The longest wait is 1 s.
_VERDICTS = {"commit": flags.TRANSACTION_COMMIT, "roll back": flags.TRANSACTION_ROLLBACK}
# After one of these, to ask again would change nothing.
_FINAL_ERRORS = ("already_delivered", "already_rolled_back", "not_pending", "no_such_message")

Insist = Callable[[Prober, str, Callable[[], Awaitable[bool]]], Awaitable[bool]]


def note_arrival(waits: Waits, record: Record, now: float) -> None:
    """A dead letter that has been moved ahead of retention is still the one that arrived."""
    key = key_of(record)
    if "KEROLOX_FIRST_LETTER" not in record.properties or key not in waits.arrivals:
        waits.saw(key, Arrival(record.topic, record.queue_offset), now)


def key_of(record: Record) -> WaitKey:
    digits = record.body.removeprefix(b"wait ")
    is_sound = digits.isdigit() and record.unique_key == _unique_key(int(digits))
    return WaitKey(int(digits) if is_sound else GARBLED, record.reconsume_times)


class WaitWorkload:
    def __init__(
        self,
        history: History,
        probers: list[Prober],
        random: Random,
        rate: float,
        rest: Callable[[float], Awaitable[bool]],
    ) -> None:
        """`rest` sleeps, and says whether the run goes on."""
        self._history, self._waits = history, history.waits
        self._probers, self._random, self._rate, self._rest = probers, random, rate, rest
        self._now = asyncio.get_running_loop().time
        self._positions = dict.fromkeys(TOPICS, 0)
        self._receipts: dict[int, dict[str, str]] = {}  # By serial: what ends a wait that may still go on.
        self._decisions: dict[int, Verb] = {}  # By serial: what a check is told.
        self._tasks: asyncio.TaskGroup | None = None
        self._under_way = 0

    async def prepare(self, insist: Insist) -> None:
        for topic in (WAIT_TOPIC, DEAD_TOPIC):
            await insist(self._probers[0], "create a topic", partial(self._probers[0].create_topic, topic, 1))

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for topic in TOPICS:
                    self._tasks.create_task(self._consume(topic))
                for serial in count():
                    if not await self._rest(self._random.expovariate(self._rate)):
                        break
                    (kind,) = self._random.choices(list(_KINDS), list(_KINDS.values()))
                    self._start(partial(self._live, serial, kind))
                self._tasks = None
        finally:
            self._tasks = None

    def on_check(self, prober: Prober, request: Command) -> None:
        if request.code == RequestCode.CHECK_TRANSACTION_STATE and prober in self._probers:
            serial = key_of(decode_records(request.body)[0]).serial
            if verb := self._decisions.get(serial):
                self._start(partial(self._end, prober, serial, verb, request.fields))

    async def audit(self, insist: Insist) -> None:
        """End every wait that would not end by itself, and read until all that is owed has arrived."""
        prober, waits = self._probers[0], self._waits
        for serial, receipt in list(self._receipts.items()):
            verb = self._decisions.get(serial, "recall")
            await insist(
                prober, f"{verb} {WaitKey(serial)}", partial(self._end, prober, serial, verb, receipt)
            )
        may_lose_sends, deadline = self._history.may_lose_sends, self._now() + _ARRIVE_WITHIN_S
        owed = [
            key for key, wait in waits.asked.items() if waits.is_owed(wait, may_lose_sends=may_lose_sends)
        ]
        while True:
            for topic in TOPICS:
                await insist(prober, f"serve {topic}", partial(self._drain, prober, topic))
            owed = [key for key in owed if key not in waits.arrivals]
            if not owed or self._now() > deadline:
                return
            await asyncio.sleep(4 * _PAUSE_S)

    def _start(self, work: Callable[[], Awaitable[object]]) -> None:
        async def counted() -> None:
            try:
                await work()
            finally:
                self._under_way -= 1

        if self._tasks and self._under_way < _MAX_UNDER_WAY:
            self._under_way += 1
            self._tasks.create_task(counted())

    def _anyone(self) -> Prober:
        return self._random.choice(self._probers)

    async def _live(self, serial: int, kind: WaitKind) -> None:
        """One message, from its send to the last request about it."""
        random = self._random
        receipt = await self._send(self._anyone(), serial, kind)
        if kind == "transaction":
            verb: Verb = "commit" if receipt and random.random() < 0.65 else "roll back"
            self._decisions[serial] = verb
        else:
            verb = "recall"
        if receipt is None or kind == "delay" or (kind == "timer" and random.random() < 0.6):
            return
        if kind != "timer":
            self._receipts[serial] = receipt
        # Not at all, once, twice at once, or against its opposite: the log must settle on one.
        verbs = random.choice([[], [verb], [verb], [verb, verb]])
        if kind == "transaction" and random.random() < 0.15:
            verbs = ["commit", "roll back"]
        if verbs and await self._rest(random.choice([0, random.uniform(0, _MAX_TIMER_MS / 1000)])):
            for each in verbs:
                self._start(partial(self._end, self._anyone(), serial, each, receipt))

    async def _send(self, prober: Prober, serial: int, kind: WaitKind) -> dict[str, str] | None:
        """Return the fields of the requests that end its wait."""
        properties, wait_ms = {UNIQUE_KEY: _unique_key(serial)}, 0
        if kind == "transaction":
            properties |= {"TRAN_MSG": "true", "PGROUP": GROUP}
            properties["CHECK_IMMUNITY_TIME_IN_SECONDS"] = self._random.choice("0016")
            body = orjson.dumps({"clientID": GROUP, "producerDataSet": [{"groupName": GROUP}]})
            await prober.request(Command(RequestCode.HEART_BEAT, {}, body))
        elif kind == "delay":
            properties["DELAY"], wait_ms = "1", 1000
        else:
            wait_ms = self._random.randint(1, _MAX_TIMER_MS) if kind == "timer" else _DISTANT_MS
            properties["TIMER_DELAY_MS"] = str(wait_ms)
        fields = {"a": GROUP, "b": WAIT_TOPIC, "c": TEMPLATE_TOPIC, "d": "1", "e": "0", "g": "0", "h": "0"}
        fields["f"] = str(flags.TRANSACTION_PREPARED if kind == "transaction" else 0)
        fields["i"] = encode_properties(properties).decode()
        wait = self._waits.asked[WaitKey(serial)] = Wait(kind, WAIT_TOPIC, self._now() + wait_ms / 1000)
        wait.outcome, response = await prober.request(
            Command(RequestCode.SEND_MESSAGE_V2, fields, b"wait %d" % serial)
        )
        if response is None or wait.outcome != Outcome.ACKNOWLEDGED:
            return None
        if kind == "transaction":
            return {"tranStateTableOffset": response.fields["queueOffset"], "msgId": _unique_key(serial)}
        return {"topic": WAIT_TOPIC, "recallHandle": response.fields.get("recallHandle", "")}

    async def _end(self, prober: Prober, serial: int, verb: Verb, receipt: dict[str, str]) -> bool:
        """Return whether the answer is final."""
        request = Command(RequestCode.RECALL_MESSAGE, dict(receipt))
        if verb != "recall":
            verdict = {"producerGroup": GROUP, "commitOrRollback": str(_VERDICTS[verb])}
            request = Command(RequestCode.END_TRANSACTION, receipt | verdict)
        self._waits.asked[WaitKey(serial)].endings.append(ending := Ending(verb))
        ending.outcome, response = await prober.request(request)
        if response is None or (response.code and response.fields.get(codes.ERROR) not in _FINAL_ERRORS):
            return False
        if response.code == ResponseCode.SUCCESS:  # A denial may come from a master that has been cut off.
            self._receipts.pop(serial, None)
        return True

    async def _consume(self, topic: str) -> None:
        prober = self._anyone()
        while await self._rest(0):
            records = await self._pull(prober, topic, _LONG_POLL_MS)
            if records is None:
                prober = self._anyone()
                await self._rest(_PAUSE_S)
            for record in records or ():
                if topic == RETRY_TOPIC or (topic == WAIT_TOPIC and self._random.random() < _SEND_BACK_SHARE):
                    self._start(partial(self._send_back, self._anyone(), record))

    async def _send_back(self, prober: Prober, record: Record) -> None:
        """The group allows one retry."""
        serial, tries = key_of(record)
        level = self._random.choice([1, 1, -1])
        wait = Wait("retry", RETRY_TOPIC, self._now() + 1)
        if tries or level < 0:
            wait = Wait("dead letter", DEAD_TOPIC, self._now())
        if self._waits.asked.setdefault(WaitKey(serial, tries + 1), wait) is wait:
            fields = {"group": GROUP, "offset": str(record.log_offset), "originMsgId": _unique_key(serial)}
            fields |= {"delayLevel": str(level), "maxReconsumeTimes": "1"}
            wait.outcome, _ = await prober.request(Command(RequestCode.CONSUMER_SEND_MSG_BACK, fields))

    async def _drain(self, prober: Prober, topic: str) -> bool:
        while True:
            before = self._positions[topic]
            if await self._pull(prober, topic, 0) is None:
                return False
            if self._positions[topic] == before:
                return True

    async def _pull(self, prober: Prober, topic: str, wait_ms: int) -> list[Record] | None:
        offset = self._positions[topic]
        _, response = await prober.request(pull_request(topic, GROUP, 0, offset, wait_ms))
        if response is None or prober not in self._probers:  # The load may have moved to other nodes.
            return None
        if response.code == ResponseCode.PULL_OFFSET_MOVED:  # What it skips is missed as lost.
            self._positions[topic] = int(response.fields["nextBeginOffset"])
            return []
        if response.code not in (ResponseCode.SUCCESS, ResponseCode.PULL_NOT_FOUND):
            return None
        records = decode_records(response.body)
        for record in records:
            note_arrival(self._waits, record, self._now())
            self._positions[topic] = record.queue_offset + 1
        return records


def _unique_key(serial: int) -> str:
    return f"W{serial}"
