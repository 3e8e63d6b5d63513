"""What Raft nodes say to each other, and its encoding. No I/O.

Invariant: `decode` returns a well-typed message or raises ProtocolError. Only a message that
carries an entry holds JSON, so a heartbeat costs a few fixed-width fields.
"""

import struct
from typing import Any

import orjson
from msgspec import Struct

from kerolox.protocol.errors import ProtocolError
from kerolox.replication.controller.state import NO_TIP, Entry, Tip, dump_state, load_state
from kerolox.replication.peer import codec


class PreVote(Struct, frozen=True):
    """Would you vote for me in the term after this one? It binds nobody, and moves no term."""

    term: int
    tip: Tip
    committed: Tip


class PreVoteReply(Struct, frozen=True):
    term: int
    asked_term: int
    granted: bool


class Vote(Struct, frozen=True):
    term: int
    tip: Tip


class VoteReply(Struct, frozen=True):
    term: int
    granted: bool


class Append(Struct, frozen=True):
    """The leader's heartbeat. It carries the entry only for a follower that lacks it."""

    term: int
    tip: Tip  # NO_TIP until the leader has saved an entry of its own term.
    committed: bool
    entry: Entry | None = None


class AppendReply(Struct, frozen=True):
    term: int
    held: Tip
    saved: Tip


class Resign(Struct, frozen=True):
    """The leader has given up, so nobody need wait out its silence."""

    term: int


class Relay(Struct, frozen=True):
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
    if max(term, *numbers) > codec.MAX_NUMBER:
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
    return orjson.dumps(dump_state(entry.state)) if entry else b""


def _decode_entry(tip: Tip, body: bytes) -> Entry:
    value = codec.decode(body, dict[str, Any])
    try:
        orjson.dumps({"entry": {"state": value}})
    except orjson.JSONEncodeError as error:  # The vote file allows less than the parser does.
        raise ProtocolError(f"a Raft entry could not be saved: {error}") from None
    return Entry(tip, load_state(value))
