"""One IndexFile: a header, a table of slots, and entries chained from newest to oldest. It blocks.

Invariant: the slots are a function of the entries. The open file's slots live in memory, and
are saved now and then. A checkpoint holds the CRC of the saved ones, which makes the copy
atomic: recovery either takes it and replays the few later entries, or replays them all.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from struct import Struct

from zlib_ng.zlib_ng import crc32

from kerolox.protocol.buffers import Bytes
from kerolox.store.disk import Disk, File
from kerolox.store.errors import StoreError
from kerolox.store.log.segments import read_or_nothing
from kerolox.store.views.index_links import count_used, empty_slots, fill_entries, link, linked, words_of
from kerolox.store.views.scan import KEY

HEADER = Struct(">qqqqii")  # Begin and end time, begin and end log offset, used slots, next entry number.
ENTRY = Struct(">IqiI")  # Key hash, log offset, seconds since the begin time, previous entry in the slot.
SLOT_BYTES = 4

MAX_REPLAYED_ENTRIES = 2**20  # The slots are saved when they lag by this many.
BLOCK_ENTRIES = 2**16
PAGE_BYTES = 4096
BLOCK_BYTES = 256 * PAGE_BYTES


class DamagedIndex(StoreError):
    """Never leaves the store, which rebuilds the index instead."""


@dataclass
class Summary:
    """What a checkpoint keeps of a file. Unlike the header, it is under a checksum."""

    name: str
    begin_ms: int
    begin_offset: int
    end_ms: int = 0
    end_offset: int = 0
    count: int = 1  # The next entry's number. Entry 0 is never used.
    entries_crc: int = 0
    slots_count: int = 1  # The slots on disk cover the entries before this one.
    slots_crc: int = 0


def file_bytes(slots: int, entries: int) -> int:
    return HEADER.size + slots * SLOT_BYTES + entries * ENTRY.size


class IndexFile:
    def __init__(self, disk: Disk, folder: Path, slots: int, entries: int, summary: Summary) -> None:
        self._disk = disk
        self.path = folder / summary.name
        self.summary = summary
        self._slot_count = slots
        self._entry_count = entries
        self._slots: memoryview | None = None
        self._unwritten = bytearray()  # The newest entries. They stay here while the disk is full.
        self.unsynced = False

    @property
    def room(self) -> int:
        return self._entry_count - self.summary.count

    def add(self, keys: bytes, since_ms: int) -> None:
        """`since_ms` is the newest time so far. A follow-on file's first entry counts its seconds from it."""
        summary, entries = self.summary, bytearray(len(keys) // KEY.size * ENTRY.size)
        end_ms = fill_entries(
            words_of(entries), Bytes(keys), summary.begin_ms, max(since_ms, summary.begin_ms)
        )
        if summary.count == 1:
            fill_entries(words_of(entries)[: ENTRY.size // 4], Bytes(keys), since_ms, summary.begin_ms)
        link(words_of(entries), self._open_slots(), summary.count)
        self._unwritten += entries
        self.unsynced = True
        summary.entries_crc = crc32(entries, summary.entries_crc)
        summary.count += len(entries) // ENTRY.size
        summary.end_ms, summary.end_offset = end_ms, KEY.unpack(keys[-KEY.size :])[1]

    def write(self, *, complete: bool = False) -> None:
        """Write the new entries, and the slots too if they lag far, or the file is full or closing."""
        summary = self.summary
        lag = summary.count - summary.slots_count
        save_slots = lag >= (1 if complete or not self.room else MAX_REPLAYED_ENTRIES)
        if not self._unwritten and not save_slots:
            return
        slots = self._open_slots()
        self.unsynced = True
        with closing(self._disk.open(self.path, create=True)) as file:
            if file.size() != (size := file_bytes(self._slot_count, self._entry_count)):
                file.resize(size)
            file.write(self._position(summary.count) - len(self._unwritten), bytes(self._unwritten))
            self._unwritten.clear()
            if save_slots:
                self._write_slots(file, slots)
        if save_slots and not self.room:
            self._slots = None

    def chain(self, key_hash: int, number: int | None) -> Iterator[tuple[int, int, int, int]]:
        """Walk the hash's slot from its newest entry, or from `number`.

        Yield (previous entry's number, hash, log offset, store time rounded down by under a second).
        """
        summary, slot = self.summary, key_hash % self._slot_count
        number = self._newest_in(slot) if number is None else number
        newer, newer_offset, newer_ms = summary.count, summary.end_offset, summary.end_ms
        while number:
            if number >= newer:
                raise DamagedIndex(f"a chain in {self.path} leads forward, to entry {number:,}")
            found_hash, offset, seconds, previous = ENTRY.unpack(self._read_entries(number, 1))
            time_ms = summary.begin_ms + (seconds * 1000 if number > 1 else 0)
            in_order = (
                summary.begin_offset <= offset <= newer_offset and summary.begin_ms <= time_ms <= newer_ms
            )
            if found_hash % self._slot_count != slot or not in_order or previous >= number:
                raise DamagedIndex(f"entry {number:,} of {self.path} does not fit its chain")
            yield previous, found_hash, offset, time_ms
            number, newer, newer_offset, newer_ms = previous, number, offset, time_ms

    def verify(self) -> Iterator[None]:
        """Check the file against its checksums, one block for each step taken."""
        count, expected, crc = self.summary.count, self.summary.entries_crc, 0
        for first in range(1, count, BLOCK_ENTRIES):
            crc = crc32(self._read_entries(first, min(BLOCK_ENTRIES, count - first)), crc)
            yield
        if crc != expected:
            raise DamagedIndex(f"the entries of {self.path} fail their checksum")
        if not self.room and self._slots is None and crc32(self._read_slots()) != self.summary.slots_crc:
            raise DamagedIndex(f"the slots of {self.path} fail their checksum")

    def _position(self, number: int) -> int:
        return file_bytes(self._slot_count, number)

    def _read(self, position: int, size: int) -> bytes:
        data = read_or_nothing(self._disk, self.path, position, size) if size else b""
        if len(data) != size:
            raise DamagedIndex(f"{self.path} is missing, unreadable or too short")
        return data

    def _read_entries(self, first: int, count: int) -> bytes:
        written = self.summary.count - len(self._unwritten) // ENTRY.size
        on_disk = max(0, min(count, written - first))
        start, stop = (max(0, number - written) * ENTRY.size for number in (first, first + count))
        return self._read(self._position(first), on_disk * ENTRY.size) + self._unwritten[start:stop]

    def _read_slots(self) -> bytes:
        return self._read(HEADER.size, self._slot_count * SLOT_BYTES)

    def _newest_in(self, slot: int) -> int:
        if self.room or self.summary.slots_count < self.summary.count:
            return int.from_bytes(self._open_slots()[slot : slot + 1])
        return int.from_bytes(self._read(HEADER.size + slot * SLOT_BYTES, SLOT_BYTES))

    def _open_slots(self) -> memoryview:
        if self._slots is None:
            summary = self.summary
            saved = self._read_slots() if summary.slots_count > 1 else None
            if saved and crc32(saved) == summary.slots_crc:
                slots = words_of(bytearray(saved))
            else:
                slots, summary.slots_count = empty_slots(self._slot_count), 1
            for first in range(summary.slots_count, summary.count, BLOCK_ENTRIES):
                entries = self._read_entries(first, min(BLOCK_ENTRIES, summary.count - first))
                if linked(entries, slots, first) != entries:
                    raise DamagedIndex(f"the entries of {self.path} do not form chains")
            self._slots = slots
        return self._slots

    def _write_slots(self, file: File, slots: memoryview) -> None:
        """Pages that are and were empty are left out, so a nearly empty table stays sparse."""
        summary, table, empty, used_slots = self.summary, slots.cast("B"), bytes(PAGE_BYTES), 0
        for block in range(0, len(table), BLOCK_BYTES):
            new = bytes(table[block : block + BLOCK_BYTES])
            old = file.read(HEADER.size + block, len(new))
            pages = [slice(at, at + PAGE_BYTES) for at in range(0, len(new), PAGE_BYTES)]
            used = [page for page in pages if not new[page] == old[page] == empty]
            for page in [slice(0, None)] if len(used) > len(pages) // 2 else used:
                file.write(HEADER.size + block + page.start, new[page])
                used_slots += count_used(words_of(new[page]))
        span = (summary.begin_ms, summary.end_ms, summary.begin_offset, summary.end_offset)
        file.write(0, HEADER.pack(*span, used_slots, summary.count))
        summary.slots_count, summary.slots_crc = summary.count, crc32(table)
