"""What every node tells every other at each tick, and what a node concludes from it. No I/O.

Gossip states how things stand, never what changed, so any of it may be lost. Each frame carries
a serial number and echoes the reader's latest, which proves a round trip without a request.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field, json
from msgspec.structs import asdict, replace

from kerolox.protocol.errors import ProtocolError
from kerolox.replication.controller import timing
from kerolox.replication.controller.state import Report, Tip
from kerolox.replication.peer.codec import Number, decode

_HEAD = struct.Struct(">QQ")


class EtcdStatus(Struct, frozen=True):
    """What a node adds to its gossip when etcd keeps the value."""

    held: Tip  # Of the newest value that it has.
    found: Tip | None  # Of the one in etcd. None while it cannot read etcd.
    able: bool  # It could lead.
    term: Number  # While it leads, the revision at which it took the leader's key. Otherwise 0.
    content: bool  # It is or hears a leader that half of the nodes answer.


class Standing(Struct, frozen=True):
    """A node's relation to the controller's value."""

    voter_id: str
    cluster_id: str | None
    has_value: bool
    segment_size_bytes: Number
    tip: tuple[Number, ...] = ()  # Of two values, the newer has the greater.
    has_leader: bool = False
    etcd: EtcdStatus | None = field(default=None, name="beacon")


class _Body(Standing, frozen=True, kw_only=True):
    report: Report


class Gossip(NamedTuple):
    report: Report
    standing: Standing

    def says_the_same_as(self, other: "Gossip | None") -> bool:
        """But for what changes with every message stored, and never calls for a decision."""
        if other is None or self.standing != other.standing:
            return False
        return replace(self.report, log_end=other.report.log_end, status=other.report.status) == other.report

    def encode(self) -> bytes:
        return json.encode(_Body(report=self.report, **asdict(self.standing)))

    @classmethod
    def decode(cls, body: bytes) -> "Gossip":
        fields = asdict(decode(body, _Body))
        return cls(fields.pop("report"), Standing(**fields))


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
