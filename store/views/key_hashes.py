"""Find and hash the keys of many records at once, with no Python code run for each. No I/O.

Invariant: the result is that of `chunks.index_keys` and `protocol.hashing.key_hash`, record by record.

Java's hash of a span is the sum of unit[i] * 31**(last - i), modulo 2**32. Since 31 has an inverse,
that is 31**last times a difference of two running sums of unit[i] / 31**i. One pass serves every span.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from kerolox.protocol.properties import KEYS, UNIQUE_KEY

MAX_TEXT_UNITS = 2**18  # Hashed in one pass. The largest properties fit four times.

_END_OF_PAIR, _SPACE = 2, 32
_PADDING = b"\x02" + bytes(len(UNIQUE_KEY) + 1)  # So that a name can be compared at any place.

Numbers = NDArray[np.int64]
_Words = NDArray[np.uint32]


def key_hashes(topics: Sequence[bytes], properties: Sequence[bytes]) -> tuple[Numbers, Numbers]:
    """The hash of every `topic#key` in the index's order, and the number of the record that each is from."""
    size = max(sum(map(len, topics)), sum(map(len, properties))) + len(topics) + len(_PADDING)
    if size > MAX_TEXT_UNITS:
        half = len(topics) // 2
        hashes, owners = key_hashes(topics[:half], properties[:half])
        later_hashes, later_owners = key_hashes(topics[half:], properties[half:])
        return np.append(hashes, later_hashes), np.append(owners, later_owners + half)

    text = _Text(properties)
    unique, keys = text.values_of(UNIQUE_KEY), text.words_in(*text.values_of(KEYS))
    starts, ends = np.append(unique[0], keys[0]), np.append(unique[1], keys[1])
    owners = text.owners_of(starts)
    order = owners.argsort(kind="stable")
    starts, ends, owners = starts[order], ends[order], owners[order]

    names = _Text(topics)
    prefixes = names.hashes(names.starts, names.ends) * np.uint32(31) + np.uint32(ord("#"))
    sums = prefixes[owners] * _powers_of(31)[ends - starts] + text.hashes(starts, ends)
    return np.abs(sums.view(np.int32).astype(np.int64)) & 0x7FFFFFFF, owners


class _Text:
    """One piece from each record, as UTF-16 code units, with the end of a pair before and after each."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        joined, width = b"\x02%b%b" % (b"\x02".join(pieces), _PADDING), 1
        if not joined.isascii():
            pieces = [_wide(piece) for piece in pieces]
            joined, width = _wide(joined), 2
        self._units = np.frombuffer(joined, f"<u{width}")
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces)) // width
        self.ends = (lengths + 1).cumsum()
        self.starts = self.ends - lengths
        self._pair_ends = np.flatnonzero(self._units == _END_OF_PAIR)

    def owners_of(self, positions: Numbers) -> Numbers:
        return self.ends.searchsorted(positions)

    def values_of(self, name: str) -> tuple[Numbers, Numbers]:
        """Where each piece's last value of this property starts and ends. Empty ones do not count."""
        marker = np.frombuffer(f"{name}\x01".encode(), np.uint8)
        starts, ends = self._pair_ends[:-1] + 1, self._pair_ends[1:]
        likely = np.flatnonzero((self._units[starts] == marker[0]) & (ends - starts > len(marker)))
        named = likely[(self._units[starts[likely, None] + np.arange(len(marker))] == marker).all(axis=1)]
        last = named[np.diff(self.owners_of(starts[named]), append=-1) != 0]
        return starts[last] + len(marker), ends[last]

    def words_in(self, starts: Numbers, ends: Numbers) -> tuple[Numbers, Numbers]:
        spaces = np.flatnonzero(self._units == _SPACE)
        inside = spaces[starts.searchsorted(spaces, "right") > ends.searchsorted(spaces, "right")]
        starts, ends = np.sort(np.append(starts, inside + 1)), np.sort(np.append(ends, inside))
        return starts[starts < ends], ends[starts < ends]

    def hashes(self, starts: Numbers, ends: Numbers) -> _Words:
        sums = (_powers_of(pow(31, -1, 2**32))[: len(self._units)] * self._units).cumsum(dtype=np.uint32)
        hashes: _Words = (sums[ends - 1] - sums[starts - 1]) * _powers_of(31)[ends - 1]
        return hashes


def _wide(text: bytes) -> bytes:
    return text.decode(errors="replace").encode("utf-16-le")


@cache
def _powers_of(base: int) -> _Words:
    factors = np.full(MAX_TEXT_UNITS, base, np.uint32)
    factors[0] = 1
    return factors.cumprod(dtype=np.uint32)
