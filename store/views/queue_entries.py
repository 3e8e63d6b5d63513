"""A queue entry, and the hash that it keeps of a tag. Compiled. No I/O.

An entry is a record's log offset (8), its size (4) and the hash of its tag (8). Whoever follows one
checks it against the record.
"""

from struct import Struct

from kerolox.protocol.buffers import Builder, Bytes

ENTRY = Struct(">qiq")  # For code that looks at a few.

# The .pxd makes these C values.
_ENTRY_BYTES, _WORD_MASK = ENTRY.size, 0xFFFFFFFF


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


def hash_tag(tag: bytes) -> int:
    """No tag hashes to 0."""
    return as_signed(extend_hash(0, tag))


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
