"""The records of messages that wait in the log: timers, delays, retries and half messages. No I/O.

A message is parked once, and the queue offset of that record is its *ticket* for ever. Later copies
repeat the ticket. One record ends the wait by naming it: the delivered message, or a note that
there will be none. Each of these has its mark as the first property, so reput needs only a glance.
"""

from collections.abc import Mapping
from enum import IntEnum, StrEnum
from typing import NamedTuple

from kerolox.protocol.flags import TRANSACTION_MASK
from kerolox.protocol.properties import UNIQUE_KEY
from kerolox.protocol.record import Record

PARKED_TOPIC = "KEROLOX_PARKED"
FIRST_QUEUE, COPIES_QUEUE, NOTES_QUEUE = range(3)

PARKED = "KEROLOX_PARKED"  # The mark of a waiting message: its ticket, kind and due time.
SOURCE = "KEROLOX_SOURCE"  # The mark of the record that ends a wait: the ticket.
MARK_PREFIX = b"KEROLOX_"
REAL_TOPIC = "REAL_TOPIC"
REAL_QUEUE = "REAL_QID"


class Kind(IntEnum):
    TIMER = 0
    DELAY = 1
    RETRY = 2
    HALF = 3  # Its due time is that of its next check.


class Outcome(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    # The rest are the bodies of notes.
    RECALLED = "recalled"
    ROLLED_BACK = "rolled_back"
    NO_TOPIC = "no_topic"


class Message(NamedTuple):
    """All of a record but its place in the log."""

    topic: str
    queue_id: int
    flag: int
    sys_flag: int
    born_ms: int
    born_host: bytes
    reconsume_times: int
    body: bytes
    properties: Mapping[str, str]

    @classmethod
    def of(cls, record: Record) -> "Message":
        """Without the marks: a copy that kept one would end somebody's wait."""
        return cls(
            record.topic,
            record.queue_id,
            record.flag,
            record.sys_flag & ~TRANSACTION_MASK,
            record.born_ms,
            record.born_host,
            record.reconsume_times,
            record.body,
            record.properties,
        ).without(PARKED, SOURCE)

    @property
    def unique_key(self) -> str:
        return self.properties.get(UNIQUE_KEY, "")

    def having(self, properties: Mapping[str, str]) -> "Message":
        return Message(*self[:-1], {**self.properties, **properties})

    def without(self, *names: str) -> "Message":
        return self._replace(properties={k: v for k, v in self.properties.items() if k not in names})


class Parked(NamedTuple):
    ticket: int
    kind: Kind
    due_ms: int
    message: Message  # With the topic and queue that it is bound for.
    record: Record

    @classmethod
    def of(cls, record: Record) -> "Parked | None":
        properties = record.properties
        if record.topic != PARKED_TOPIC or PARKED not in properties:
            return None
        bound = Message.of(record)._replace(
            topic=properties[REAL_TOPIC], queue_id=int(properties[REAL_QUEUE])
        )
        ticket, kind, due_ms = properties[PARKED].split()
        return cls(int(ticket), Kind[kind.upper()], int(due_ms), bound, record)


def as_parked(message: Message, queue_id: int, ticket: int, kind: Kind, due_ms: int) -> Message:
    properties = {
        PARKED: f"{ticket} {kind.name.lower()} {due_ms}",
        **message.properties,
        REAL_TOPIC: message.topic,
        REAL_QUEUE: str(message.queue_id),
    }
    sys_flag = message.sys_flag & ~TRANSACTION_MASK
    return Message(PARKED_TOPIC, queue_id, message.flag, sys_flag, *message[4:-1], properties)


def as_delivered(message: Message, ticket: int) -> Message:
    return message._replace(properties={SOURCE: str(ticket), **message.properties})


def as_note(parked: Parked, outcome: Outcome) -> Message:
    message = parked.message
    properties = {SOURCE: str(parked.ticket), UNIQUE_KEY: message.unique_key, REAL_TOPIC: message.topic}
    return Message(
        PARKED_TOPIC, NOTES_QUEUE, 0, 0, message.born_ms, message.born_host, 0, outcome.encode(), properties
    )
