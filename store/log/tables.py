"""Replicated tables, and the changes to them that travel as records of one internal topic. No I/O.

Invariant: applying a log's changes in order gives the same tables on every replica. A replica
that starts in mid-history holds a subset of them, until a snapshot's upserts complete it.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import orjson

from kerolox.store.errors import RecordTooLarge, StoreError

STATE_TOPIC = "KEROLOX_STATE"
EXPIRED = "expired"  # No table: see `expiry_of`.
# The log offsets at which store times go back. Each has the latest store time so far, and the time by
# which, on the corrected clock, all before it had been stored.
CLOCK_STEPS = "clock_steps"

Tables = dict[str, dict[str, Any]]


class Put(NamedTuple):
    table: str
    key: str
    value: Any


class Delete(NamedTuple):
    table: str
    key: str


class Clear(NamedTuple):
    table: str


class DropQueues(NamedTuple):
    """The topic's queues restart empty at 0, and its old messages cannot be found."""

    topic: str


class NextOffset(NamedTuple):
    """Part of a snapshot, so that a queue keeps its count when all its records have expired."""

    topic: str
    queue_id: int
    queue_offset: int


class Trim(NamedTuple):
    """Closes a snapshot, and lets every replica delete the segments before `log_start`."""

    log_start: int


Change = Put | Delete | Clear | DropQueues
Operation = Change | NextOffset | Trim

_NAMES: Mapping[type[Operation], str] = {
    Put: "put",
    Delete: "delete",
    Clear: "clear",
    DropQueues: "drop_queues",
    NextOffset: "next_offset",
    Trim: "trim",
}
_KINDS = {name: kind for kind, name in _NAMES.items()}
_NO_TABLE: Mapping[str, Any] = MappingProxyType({})


class State:
    """Plain JSON values, which nobody mutates in place. So a shallow copy is a snapshot."""

    def __init__(self, tables: Tables | None = None) -> None:
        self._tables = tables or {}

    def table(self, name: str) -> Mapping[str, Any]:
        return self._tables.get(name, _NO_TABLE)

    def table_names(self) -> Collection[str]:
        return self._tables.keys()

    def copy_tables(self) -> Tables:
        return {name: dict(table) for name, table in self._tables.items()}

    def upserts(self) -> Iterator[Put]:
        for name, table in self._tables.items():
            for key, value in table.items():
                yield Put(name, key, value)

    def apply(self, operation: Operation) -> None:
        match operation:
            case Put(name, key, value):
                self._tables.setdefault(name, {})[key] = value
            case Delete(name, key) if name in self._tables:
                self._tables[name].pop(key, None)
                if not self._tables[name]:
                    del self._tables[name]
            case Clear(name):
                self._tables.pop(name, None)


def expiry_of(topic: str, queue_id: int, first: int, as_of: int) -> Delete:
    """A queue's messages before `first` expire, unless it has been dropped since the log offset `as_of`.

    It has the form of an ordinary change, which format 1 passes over. No snapshot need restate it, since
    the messages lie before it in the log.
    """
    return Delete(EXPIRED, f"{queue_id}/{first}/{as_of}/{topic}")


def read_expiry(key: str) -> tuple[str, int, int, int]:
    queue_id, first, as_of, topic = key.split("/", 3)
    return topic, int(queue_id), int(first), int(as_of)


def encode_operations(operations: Iterable[Operation], max_body_bytes: int) -> list[bytes]:
    """The bodies of as few records as will hold the operations. Each is a JSON array."""
    bodies: list[list[bytes]] = []
    room = 0
    for operation in operations:
        encoded = orjson.dumps([_NAMES[type(operation)], *operation])
        if len(encoded) + 2 > max_body_bytes:
            raise RecordTooLarge(
                f"a change of {len(encoded):,} bytes is over the limit of {max_body_bytes - 2:,}. "
                "Nothing was stored. Make it smaller, or use larger segments."
            )
        if len(encoded) + 1 > room:
            bodies.append([])
            room = max_body_bytes - 1
        bodies[-1].append(encoded)
        room -= len(encoded) + 1
    return [b"[%b]" % b",".join(body) for body in bodies]


def decode_operations(body: bytes) -> list[Operation]:
    try:
        return [_KINDS[name](*fields) for name, *fields in orjson.loads(body)]
    except (KeyError, TypeError, ValueError) as error:
        raise StoreError(
            f"the log holds a state change that this version cannot read ({error!r}). Upgrade this node."
        ) from error
