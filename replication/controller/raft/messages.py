"""What Raft nodes keep and say to each other, and its encoding. No I/O.

Invariant: `decode` returns a well-typed message or raises ProtocolError. Only a message that
carries an entry holds JSON, so a heartbeat costs a few fixed-width fields.
"""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from kerolox.protocol.errors import ProtocolError
from kerolox.replication.controller.state import ClusterState
from kerolox.replication.peer.fields import MAX_NUMBER, Fields


class Tip(NamedTuple):
    """An entry's place. Raft's "more up to date" is this tuple's order."""

    term: int
    number: int


NO_TIP = Tip(0, 0)


class Entry(NamedTuple):
    tip: Tip
    state: ClusterState

    def to_json(self) -> dict[str, Any]:
        return {"term": self.tip.term, "number": self.tip.number, "state": self.state.to_json()}

    @classmethod
    def from_json(cls, value: Any) -> "Entry":
        fields = Fields(value)
        tip = Tip(fields.take("term", int), fields.take("number", int))
        return cls(tip, ClusterState.from_json(fields.take("state", dict)))


class HardState(NamedTuple):
    """All that a voter must remember across a crash."""

    term: int = 0
    voted_for: str | None = None  # A voter id.
    entry: Entry | None = None

    @property
    def tip(self) -> Tip:
        return self.entry.tip if self.entry else NO_TIP


@dataclass(frozen=True, slots=True)
class PreVote:
    """Would you vote for me in the term after this one? It binds nobody, and moves no term."""

    term: int
    tip: Tip
    committed: Tip


@dataclass(frozen=True, slots=True)
class PreVoteReply:
    term: int
    asked_term: int
    granted: bool


@dataclass(frozen=True, slots=True)
class Vote:
    term: int
    tip: Tip


@dataclass(frozen=True, slots=True)
class VoteReply:
    term: int
    granted: bool


@dataclass(frozen=True, slots=True)
class Append:
    """The leader's heartbeat. It carries the entry only for a follower that lacks it."""

    term: int
    tip: Tip  # NO_TIP until the leader has saved an entry of its own term.
    committed: bool
    entry: Entry | None = None


@dataclass(frozen=True, slots=True)
class AppendReply:
    term: int
    held: Tip
    saved: Tip


@dataclass(frozen=True, slots=True)
class Resign:
    """The leader has given up, so nobody need wait out its silence."""

    term: int


@dataclass(frozen=True, slots=True)
class Relay:
    """A committed entry, for a node that can reach the sender but not the leader."""

    term: int
    entry: Entry


Message = PreVote | PreVoteReply | Vote | VoteReply | Append | AppendReply | Resign | Relay

# Type, flag, term, and two tips. A type leaves at zero what it does not use.
_HEAD = struct.Struct(">B?5Q")


def encode(message: Message) -> bytes:
    match message:
        case Append(term, tip, committed, entry):
            return _HEAD.pack(1, committed, term, *tip, *NO_TIP) + _encode_entry(entry)
        case AppendReply(term, held, saved):
            return _HEAD.pack(2, False, term, *held, *saved)
        case PreVote(term, tip, known):
            return _HEAD.pack(3, False, term, *tip, *known)
        case PreVoteReply(term, asked_term, granted):
            return _HEAD.pack(4, granted, term, asked_term, 0, *NO_TIP)
        case Vote(term, tip):
            return _HEAD.pack(5, False, term, *tip, *NO_TIP)
        case VoteReply(term, granted):
            return _HEAD.pack(6, granted, term, *NO_TIP, *NO_TIP)
        case Resign(term):
            return _HEAD.pack(7, False, term, *NO_TIP, *NO_TIP)
        case Relay(term, relayed):
            return _HEAD.pack(8, False, term, *relayed.tip, *NO_TIP) + _encode_entry(relayed)


def decode(payload: bytes) -> Message:
    if len(payload) < _HEAD.size:
        raise ProtocolError(f"a Raft message has at least {_HEAD.size} bytes, not {len(payload)}")
    kind, flag, term, *numbers = _HEAD.unpack_from(payload)
    if max(term, *numbers) > MAX_NUMBER:
        raise ProtocolError("a Raft message holds a number that is out of range")
    first, second = Tip(*numbers[:2]), Tip(*numbers[2:])
    if kind != 4 and first.term > term:
        raise ProtocolError(f"a Raft message of term {term} names an entry of term {first.term}")
    body = payload[_HEAD.size :]
    match kind:
        case 1:
            return Append(term, first, flag, _decode_entry(first, body) if body else None)
        case 2:
            return AppendReply(term, first, second)
        case 3:
            return PreVote(term, first, second)
        case 4:
            return PreVoteReply(term, first.term, flag)
        case 5:
            return Vote(term, first)
        case 6:
            return VoteReply(term, flag)
        case 7:
            return Resign(term)
        case 8:
            return Relay(term, _decode_entry(first, body))
    raise ProtocolError(f"{kind} is not a type of Raft message")


def _encode_entry(entry: Entry | None) -> bytes:
    return orjson.dumps(entry.state.to_json()) if entry else b""


def _decode_entry(tip: Tip, body: bytes) -> Entry:
    entry = Entry(tip, ClusterState.from_json(Fields.parse(body).rest))
    try:
        orjson.dumps({"entry": entry.to_json()})
    except orjson.JSONEncodeError as error:  # The parser allows deeper nesting than the writer.
        raise ProtocolError(f"a Raft entry could not be saved: {error}") from None
    return entry
