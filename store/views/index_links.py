"""Make an index file's entries, and chain them. Compiled, and it lets go of the GIL. No I/O.

Entries and slots are 32-bit words in the file's byte order, so they are written as they are.
"""

import mmap

import cython

from kerolox.protocol.buffers import Bytes

if not cython.compiled:  # Otherwise the .pxd has C's.
    from socket import htonl


def words_of(data: bytes | bytearray) -> memoryview:
    return memoryview(data).cast("I")


def fill_entries(entries: memoryview, keys: Bytes, begin_ms: int, floor_ms: int) -> int:
    """Fill in all but the links, from a scan's keys. Return the last time.

    A chain's times never go back, though those of imported records may. So none is below `floor_ms`.
    """
    count = len(entries) // 5
    with cython.nogil:
        for number in range(count):
            at, word = 20 * number, 5 * number
            floor_ms = max(floor_ms, keys.read_int(at + 12, 8))
            entries[word] = htonl(keys.read_uint(at, 4))
            entries[word + 1] = htonl(keys.read_uint(at + 4, 4))
            entries[word + 2] = htonl(keys.read_uint(at + 8, 4))
            entries[word + 3] = htonl(min(max(floor_ms - begin_ms, 0) // 1000, 0x7FFFFFFF))
    return floor_ms


def link(entries: memoryview, slots: memoryview, first_number: int) -> None:
    """Put consecutive entries at the heads of their slots, each leading on to the one that was there."""
    count, slot_count = len(entries) // 5, len(slots)
    with cython.nogil:
        for number in range(count):
            slot = htonl(entries[5 * number]) % slot_count
            entries[5 * number + 4] = slots[slot]
            slots[slot] = htonl(first_number + number)


def count_used(slots: memoryview) -> int:
    used = 0
    for slot in range(len(slots)):
        used += slots[slot] != 0
    return used


def empty_slots(count: int) -> memoryview:
    """A page takes memory only once it is written."""
    return memoryview(mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE)).cast("I")


def linked(entries: bytes, slots: memoryview, first_number: int) -> bytearray:
    """Replay entries into the slots, and return them with the links that they should have."""
    copy = bytearray(entries)
    link(words_of(copy), slots, first_number)
    return copy
