"""The messages that the benchmarks send, and the check that a broker holds them.

A frame is encoded once, and cut wherever its number goes. Joining the pieces with a new number
gives it a new `opaque`, key and unique key for the price of one copy.
"""

import random
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from benchmarks.broker import QUEUES, TOPIC, call, pull_request
from benchmarks.errors import BenchmarkError
from kerolox.protocol.address import Address
from kerolox.protocol.batch import encode_batch
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import Command
from kerolox.protocol.properties import KEYS, TAGS, UNIQUE_KEY, encode_properties
from kerolox.protocol.record import Record, decode_records

BODY = random.Random(0).randbytes(1024)
FIRST_NUMBER = 1_000_000_000  # Every number has ten digits, so a frame's lengths never change.
_PLACEHOLDER = 2_147_483_646
_PULLED_AT_ONCE = 32


class Messages(NamedTuple):
    """What a request carries, and where to."""

    batch: int = 1
    body_bytes: int = len(BODY)
    queues: int = QUEUES

    @property
    def topic(self) -> str:
        return TOPIC if self.queues == QUEUES else f"{TOPIC}-{self.queues}"

    @property
    def body(self) -> bytes:
        return (BODY * (self.body_bytes // len(BODY) + 1))[: self.body_bytes]


USUAL = Messages()


class Receipt(NamedTuple):
    number: int
    queue: int
    queue_offset: int  # Of a batch's first message.


class SendFrames:
    """Sends as the Java client writes them, dealt over the queues by their numbers."""

    def __init__(self, messages: Messages = USUAL) -> None:
        self._pieces = _pieces(messages)

    def frame(self, number: int) -> bytes:
        return (b"%d" % number).join(self._pieces[number % len(self._pieces)])


def check_stored(master: Address, receipts: Sequence[Receipt], messages: Messages = USUAL) -> None:
    """Pull each receipt's place, and require the very messages that were sent."""
    pulled: dict[tuple[int, int], Record] = {}
    body = messages.body
    for number, queue, first_offset in sorted(receipts, key=lambda receipt: receipt.queue_offset):
        for item in range(messages.batch):
            place = (queue, first_offset + item)
            if place not in pulled:
                request = pull_request(*place, _PULLED_AT_ONCE, topic=messages.topic)
                records = decode_records(call(master, request).body)
                pulled |= {(record.queue_id, record.queue_offset): record for record in records}
            record = pulled.get(place)
            if record is None or (record.keys, record.body) != ([_key(number, item)], body):
                raise BenchmarkError(
                    f"{master} acknowledged send {number} at offset {place[1]} of queue {queue}, but a pull "
                    f"there gives {f'another message, with the keys {record.keys}' if record else 'nothing'}"
                )


def _key(number: int, item: int) -> str:
    return f"order-{number}-{item}"


def _properties(item: int) -> bytes:
    unique_key = f"7F000001ABCDEF0123{_PLACEHOLDER}{item:04X}"
    return encode_properties(
        {KEYS: _key(_PLACEHOLDER, item), UNIQUE_KEY: unique_key, "WAIT": "true", TAGS: "paid"}
    )


@lru_cache(4)
def _pieces(messages: Messages) -> list[list[bytes]]:
    return [_send(queue, messages).encode().split(b"%d" % _PLACEHOLDER) for queue in range(messages.queues)]


def _send(queue: int, messages: Messages) -> Command:
    fields = {
        "a": "bench",
        "b": messages.topic,
        "c": "TBW102",
        "d": str(QUEUES),
        "e": str(queue),
        "f": "0",
        "g": str(time.time_ns() // 1_000_000),
        "h": "0",
        "i": _properties(0).decode(),
        "j": "0",
        "k": "false",
        "m": "false",
    }
    if messages.batch == 1:
        return Command(RequestCode.SEND_MESSAGE_V2, fields, messages.body, _PLACEHOLDER)
    fields |= {"i": encode_properties({"WAIT": "true"}).decode(), "m": "true"}
    body = encode_batch((0, messages.body, _properties(item)) for item in range(messages.batch))
    return Command(RequestCode.SEND_BATCH_MESSAGE, fields, body, _PLACEHOLDER)
