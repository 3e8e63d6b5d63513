"""The rules for parked messages, judged on the ledger, which no retention shortens.

It keeps its own account of what is pending, from the records' properties alone.
"""

import asyncio
from typing import NamedTuple

import orjson

from kerolox.node.broker.recalls import Handle
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import Command
from kerolox.protocol.record import Record, decode_record
from kerolox.testing.prober import Prober
from kerolox.testing.wait_workload import TOPICS, note_arrival


class Pending(NamedTuple):
    log_offset: int
    kind: str
    due_ms: int
    topic: str


class ParkedRules:
    def __init__(self, world, history, ledger, moment):
        self._world, self._history, self._ledger, self._moment = world, history, ledger, moment
        self._pending = {}  # By ticket.
        self._read_to = 0

    def follow(self, machine):
        """Take the records that `machine` has just confirmed."""
        while self._read_to < len(self._ledger):
            at = self._read_to
            size = int.from_bytes(self._ledger[at : at + 4])
            record = decode_record(bytes(self._ledger[at : at + size]))
            self._read_to += getattr(record, "size", len(self._ledger))  # Other rules report damage.
            if isinstance(record, Record):
                self._take(record, machine)

    def check_table(self, name, table):
        """Of a replica that has dispatched the whole ledger."""
        rows = {ticket: table.get(ticket).log_offset for page in table.tickets() for ticket in page}
        due = {ticket: pending.log_offset for ticket, pending in self._pending.items()}
        if rows != due or len(table) != len(due):
            wrong = sorted(set(rows.items()) ^ set(due.items()))
            self._world.fail(
                "parked-table", f"{name} and the log disagree on the tickets and offsets {wrong}"
            )

    def check_answered(self, request):
        """A recall or a verdict is answered only once it is confirmed, under every setting."""
        if request.code == RequestCode.RECALL_MESSAGE:
            ticket = Handle.parse(request.fields["recallHandle"]).ticket
        elif request.code == RequestCode.END_TRANSACTION:
            ticket = int(request.fields["tranStateTableOffset"])
        else:
            return
        if ticket in self._pending:
            self._world.fail(
                "ack-confirmed", f"request {request.code} succeeded, but ticket {ticket} is pending"
            )

    def overdue(self, now_ms):
        late = (t for t, each in self._pending.items() if each.kind != "half" and each.due_ms < now_ms - 500)
        return next(late, None)

    def _take(self, record, machine):
        properties = record.properties
        if "KEROLOX_PARKED" in properties:
            ticket, kind, due_ms = properties["KEROLOX_PARKED"].split()
            if record.queue_id and self._end_wait(int(ticket), record):
                self._moment("parked again", machine)
            self._pending[int(ticket)] = Pending(
                record.log_offset, kind, int(due_ms), properties["REAL_TOPIC"]
            )
        elif "KEROLOX_SOURCE" in properties and (
            was := self._end_wait(int(properties["KEROLOX_SOURCE"]), record)
        ):
            is_delivery = record.topic != "KEROLOX_PARKED"
            if is_delivery and was.kind != "half" and record.store_ms < was.due_ms:
                self._world.fail("wait-early", f"{was} was delivered at {record.store_ms}")
            self._world.counts[f"{was.kind} {'delivered' if is_delivery else 'taken back'}"] += 1
            self._moment("end of a wait", machine)
        elif record.topic == "KEROLOX_STATE":
            for name, *fields in orjson.loads(record.body):
                self._change(name, *fields)
        if record.topic in TOPICS:  # So a consumer that retention overtakes hides nothing.
            note_arrival(self._history.waits, record, self._world.now)

    def _end_wait(self, ticket, record):
        if ticket not in self._pending:
            self._world.fail(
                "ends-once", f"the record at {record.log_offset} names ticket {ticket}, which is over"
            )
        return self._pending.pop(ticket, None)

    def _change(self, name, *fields):
        if name == "drop_queues":
            kept = {ticket: each for ticket, each in self._pending.items() if each.topic != fields[0]}
            self._world.counts["wait ended with its topic"] += len(self._pending) - len(kept)
            self._pending = kept
        elif name == "trim" and (
            left := [each for each in self._pending.values() if each.log_offset < fields[0]]
        ):
            self._world.fail("parked-kept", f"a trim to {fields[0]} passes {left[0]}")


async def doom_topics(history, addresses, random):
    """Delete a topic just as its timers fall due, and create it again. Only the ledger can judge that."""
    prober = Prober(*random.choice(list(addresses.items())), history, [])
    topic = {"topic": "doomed", "readQueueNums": "1", "writeQueueNums": "1", "perm": "6"}
    send = {"b": "doomed", "e": "0", "f": "0", "g": "0", "h": "0"}
    try:
        while True:
            await asyncio.sleep(random.uniform(0, 0.8))
            await prober.request(Command(RequestCode.UPDATE_AND_CREATE_TOPIC, dict(topic)))
            for wait_ms in (400, random.randint(1, 30)):
                properties = f"TIMER_DELAY_MS\x01{wait_ms}"
                await prober.request(
                    Command(RequestCode.SEND_MESSAGE_V2, send | {"i": properties}, b"doomed")
                )
            await prober.request(Command(RequestCode.DELETE_TOPIC_IN_BROKER, {"topic": "doomed"}))
    finally:
        prober.close()
