"""What every node tells every other at each tick, and what a node concludes from it. No I/O.

Gossip states how things stand, never what changed, so any of it may be lost. Each frame carries
a serial number and echoes the reader's latest, which proves a round trip without a request.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from kerolox.protocol.errors import ProtocolError
from kerolox.replication.controller import timing
from kerolox.replication.controller.etcd.gossip import Beacon
from kerolox.replication.controller.state import Report
from kerolox.replication.peer.fields import Fields

_HEAD = struct.Struct(">QQ")


class Standing(NamedTuple):
    """A node's relation to the controller's value."""

    voter_id: str
    cluster_id: str | None
    has_value: bool
    segment_size_bytes: int
    tip: tuple[int, ...] = ()  # Of two values, the newer has the greater.
    has_leader: bool = False
    beacon: Beacon | None = None  # Only on etcd.


class Gossip(NamedTuple):
    report: Report
    standing: Standing

    def says_the_same_as(self, other: "Gossip | None") -> bool:
        """But for what changes with every message stored, and never calls for a decision."""
        if other is None or self.standing != other.standing:
            return False
        busy = {"log_end": 0, "status": None}
        return vars(self.report) | busy == vars(other.report) | busy

    def encode(self) -> bytes:
        beacon = self.standing.beacon and self.standing.beacon.to_json()
        return orjson.dumps({"report": self.report.to_json(), **self.standing._asdict(), "beacon": beacon})

    @classmethod
    def decode(cls, body: bytes) -> "Gossip":
        fields = Fields.parse(body)
        beacon = fields.optional("beacon", dict)
        standing = Standing(
            fields.take("voter_id", str),
            fields.optional("cluster_id", str),
            fields.take("has_value", bool),
            fields.take("segment_size_bytes", int),
            fields.sequence("tip", int),
            fields.take("has_leader", bool),
            None if beacon is None else Beacon.from_json(beacon),
        )
        return cls(Report.from_json(fields.take("report", dict)), standing)


def pack_head(serial: int, echo: int) -> bytes:
    return _HEAD.pack(serial, echo)


def unpack(payload: bytes) -> tuple[int, int, bytes]:
    """The serial number, the echo, and the body for `Gossip.decode`."""
    if len(payload) < _HEAD.size:
        raise ProtocolError(f"gossip has at least {_HEAD.size} bytes, not {len(payload)}")
    serial, echo = _HEAD.unpack_from(payload)
    return serial, echo, payload[_HEAD.size :]


@dataclass
class Sighting:
    """One node as another sees it."""

    gossip: Gossip | None = None  # None while it has no link to us.
    closed: bool = False  # Both links are closed or refused, as when its process has ended.
    silent_ticks: int = 0  # Since its last gossip.
    deaf_ticks: int = 0  # Since the last round trip.
    known_ticks: int = 0  # Since this incarnation of it was first heard.
    last_report: Report | None = None  # It outlasts the link.

    @property
    def answer(self) -> Gossip | None:
        """Its gossip, if it answers now."""
        return self.gossip if self.deaf_ticks < timing.ANSWER_TICKS else None

    def tick(self) -> None:
        self.silent_ticks += 1
        self.deaf_ticks += 1
        self.known_ticks += 1

    def hear(self, gossip: Gossip) -> None:
        if self.gossip is None or self.gossip.report.incarnation != gossip.report.incarnation:
            self.known_ticks = 0
        self.gossip, self.last_report = gossip, gossip.report


def listing(names: list[str]) -> str:
    """For people: "a", "a and b", "a, b and c"."""
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
