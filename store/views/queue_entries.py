"""A queue entry, and the hash that it keeps of a tag. Compiled. No I/O.

An entry is a record's log offset (8), its size (4) and the hash of its tag (8). It has no checksum,
so whoever follows one checks it against the record.
"""

from struct import Struct
from typing import Any

import cython

from kerolox.protocol.buffers import Builder, Bytes

ENTRY = Struct(">qiq")  # For code that looks at a few.
KNOWN_TAG_SLOTS = 16_384

# The .pxd makes these C values.
_ENTRY_BYTES, _SLOT_MASK, _WORD_MASK = ENTRY.size, KNOWN_TAG_SLOTS - 1, 0xFFFFFFFF


class EntryCursor:
    """Looks at one entry of a buffer at a time."""

    def __init__(self, entries: bytes) -> None:
        self._data = Bytes(entries)
        self.count = self._data.size // _ENTRY_BYTES

    def move_to(self, number: int) -> None:
        at = number * _ENTRY_BYTES
        self.log_offset = self._data.read_int(at, 8)
        self.size = self._data.read_int(at + 8, 4)
        self.tag_hash = self._data.read_int(at + 12, 8)


class KnownTags:
    """Hashes that real tags have had. Any other in an entry may be damage, so a filter must not skip by it.

    A hash takes the place of another in its slot, which only costs the other's reader a look at a record.
    """

    _slots: Any

    def __init__(self) -> None:
        if not cython.compiled:
            self._slots = [0] * KNOWN_TAG_SLOTS
        self._slots[0] = 1  # A slot is empty while it holds a hash that belongs elsewhere.

    def hash_of(self, tag: bytes) -> int:
        """No tag hashes to 0."""
        tag_hash = as_signed(extend_hash(0, tag))
        self._slots[tag_hash & _SLOT_MASK] = tag_hash
        return tag_hash

    def has(self, tag_hash: int) -> bool:
        return bool(self._slots[tag_hash & _SLOT_MASK] == tag_hash)


def add_entry(output: Builder, log_offset: int, size: int, tag_hash: int) -> None:
    output.add_number(log_offset, 8)
    output.add_number(size, 4)
    output.add_number(tag_hash, 8)


def encode_entry(log_offset: int, size: int, tag_hash: int) -> bytes:
    output = Builder()
    add_entry(output, log_offset, size, tag_hash)
    return output.take()


def extend_hash(start: int, text: bytes) -> int:
    """Go on with Java's string hash, as an unsigned number, over some UTF-8."""
    value, all_bits = start, 0
    for unit in text:
        value = (value * 31 + unit) & _WORD_MASK
        all_bits |= unit
    if all_bits < 128:
        return value
    wide = text.decode("utf-8", "replace").encode("utf-16-be")
    for at in range(0, len(wide), 2):
        start = (start * 31 + wide[at] * 256 + wide[at + 1]) & _WORD_MASK
    return start


def as_signed(word: int) -> int:
    return word - (word >> 31 << 32)
