"""One IndexFile: a header, a table of slots, and entries chained from newest to oldest. It blocks.

Invariant: the slots are a function of the entries. The open file's slots live in memory, and
are saved now and then. A checkpoint holds the CRC of the saved ones, which makes the copy
atomic: recovery either takes it and replays the few later entries, or replays them all.

A search checks each block that it reads against chained CRCs, of which the checkpoint has the last.
Where one does not match, those last ones decide whether the file is damaged, or the CRC.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from struct import Struct

from zlib_ng.zlib_ng import crc32

from kerolox.protocol.buffers import Bytes
from kerolox.store.disk import Disk, File
from kerolox.store.errors import StoreError
from kerolox.store.log.segments import read_or_nothing
from kerolox.store.views.checksums import BLOCK_BYTES, block_crcs, checksums_folder, read_crcs, write_crcs
from kerolox.store.views.index_links import count_used, empty_slots, fill_entries, link, linked, words_of
from kerolox.store.views.scan import KEY

HEADER = Struct(">qqqqii")  # Begin and end time, begin and end log offset, used slots, next entry number.
ENTRY = Struct(">IqiI")  # Key hash, log offset, seconds since the begin time, previous entry in the slot.
SLOT_BYTES = 4

MAX_REPLAYED_ENTRIES = 2**20  # The slots are saved when they lag by this many.
BATCH_ENTRIES = 2**16
BLOCK_ENTRIES, BLOCK_SLOTS = BLOCK_BYTES // ENTRY.size, BLOCK_BYTES // SLOT_BYTES
PAGE_BYTES = 4096
BATCH_BYTES = 256 * PAGE_BYTES


class DamagedIndex(StoreError):
    """Never leaves the store, which rebuilds the index instead."""


class BlockInDoubt(Exception):
    """It does not match its CRC. See `IndexFile.settle_doubt`."""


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
        # Each holds the CRC before every block.
        self._entry_crcs = checksums_folder(folder) / f"{summary.name}.entries"
        self._slot_crcs = self._entry_crcs.with_suffix(".slots")
        self.paths = (self._entry_crcs, self._slot_crcs, self.path)
        self._is_exempt = False  # It was verified whole, but the disk has not taken its CRCs.
        self._settling: Iterator[None] | None = None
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
        position = (summary.count - 1) * ENTRY.size
        crcs, summary.entries_crc = block_crcs(
            entries, position, summary.entries_crc, BLOCK_BYTES, chained=True
        )
        summary.count += len(entries) // ENTRY.size
        summary.end_ms, summary.end_offset = end_ms, KEY.unpack(keys[-KEY.size :])[1]
        write_crcs(self._disk, self._entry_crcs, position // BLOCK_BYTES + 1, crcs)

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
            crcs, _ = block_crcs(slots.cast("B"), 0, 0, BLOCK_BYTES, chained=True)
            write_crcs(self._disk, self._slot_crcs, 1, crcs)
            self._slots = None

    def chain(self, key_hash: int, number: int | None) -> Iterator[tuple[int, int, int, int]]:
        """Walk the hash's slot from its newest entry, or from `number`.

        Yield (previous entry's number, hash, log offset, store time rounded down by under a second).
        """
        summary, slot = self.summary, key_hash % self._slot_count
        number = self._newest_in(slot) if number is None else number
        newer, newer_offset, newer_ms = summary.count, summary.end_offset, summary.end_ms
        first, block = summary.count, b""
        while number:
            if number >= newer:
                raise DamagedIndex(f"a chain in {self.path} leads forward, to entry {number:,}")
            if number < first:
                first, block = self._block_of(number)
            found_hash, offset, seconds, previous = ENTRY.unpack_from(block, (number - first) * ENTRY.size)
            time_ms = summary.begin_ms + (seconds * 1000 if number > 1 else 0)
            in_order = (
                summary.begin_offset <= offset <= newer_offset and summary.begin_ms <= time_ms <= newer_ms
            )
            if found_hash % self._slot_count != slot or not in_order or previous >= number:
                raise DamagedIndex(f"entry {number:,} of {self.path} does not fit its chain")
            yield previous, found_hash, offset, time_ms
            number, newer, newer_offset, newer_ms = previous, number, offset, time_ms

    def verify(self) -> Iterator[None]:
        """Check the file against the checkpoint's CRCs, a batch for each step, and put its blocks' right."""
        expected, crcs, crc = self.summary.entries_crc, [0], 0
        for first, entries in self._batches(1):
            more, crc = block_crcs(entries, (first - 1) * ENTRY.size, crc, BLOCK_BYTES, chained=True)
            crcs += more
            yield
        if crc != expected:
            raise DamagedIndex(f"the entries of {self.path} fail their checksum")
        are_kept = self._keep_crcs(self._entry_crcs, crcs)
        if self._is_closed:
            crcs, crc = block_crcs(self._read_slots(), 0, 0, BLOCK_BYTES, chained=True)
            if crc != self.summary.slots_crc:
                raise DamagedIndex(f"the slots of {self.path} fail their checksum")
            are_kept &= self._keep_crcs(self._slot_crcs, [0, *crcs])
        self._is_exempt = not are_kept

    def settle_doubt(self) -> None:
        """Take one step of `verify`. After the last, no block is in doubt."""
        steps, self._settling = self._settling or self.verify(), None
        if next(steps, "done") != "done":
            self._settling = steps

    @property
    def _is_closed(self) -> bool:
        return not self.room and self.summary.slots_count == self.summary.count

    def _keep_crcs(self, path: Path, crcs: list[int]) -> bool:
        if read_crcs(self._disk, path, 0, len(crcs)) != tuple(crcs):
            with suppress(OSError):
                write_crcs(self._disk, path, 0, crcs)
        return read_crcs(self._disk, path, 0, len(crcs)) == tuple(crcs)

    def _check(self, block: bytes, path: Path, number: int, last_crc: int) -> None:
        """A short block is the last."""
        before, after = read_crcs(self._disk, path, number, 2)
        if crc32(block, before) != (after if len(block) == BLOCK_BYTES else last_crc) and not self._is_exempt:
            raise BlockInDoubt

    def _block_of(self, number: int) -> tuple[int, bytes]:
        """The number of its first entry, and its entries."""
        first = number - (number - 1) % BLOCK_ENTRIES
        block = self._read_entries(first, min(BLOCK_ENTRIES, self.summary.count - first))
        self._check(block, self._entry_crcs, (number - 1) // BLOCK_ENTRIES, self.summary.entries_crc)
        return first, block

    def _batches(self, start: int) -> Iterator[tuple[int, bytes]]:
        end = self.summary.count
        for first in range(start, end, BATCH_ENTRIES):
            yield first, self._read_entries(first, min(BATCH_ENTRIES, end - first))

    def _check_from(self, number: int) -> None:
        """Check this entry and all later ones. A doubt is settled at once."""
        block = (number - 1) // BLOCK_ENTRIES
        (crc,) = read_crcs(self._disk, self._entry_crcs, block, 1)
        for _, entries in self._batches(block * BLOCK_ENTRIES + 1):
            crc = crc32(entries, crc)
        if crc != self.summary.entries_crc:
            list(self.verify())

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
        if not self._is_closed:
            return int.from_bytes(self._open_slots()[slot : slot + 1])
        number, within = divmod(slot, BLOCK_SLOTS)
        size = min(BLOCK_BYTES, self._slot_count * SLOT_BYTES - number * BLOCK_BYTES)
        block = self._read(HEADER.size + number * BLOCK_BYTES, size)
        self._check(block, self._slot_crcs, number, self.summary.slots_crc)
        return int.from_bytes(block[within * SLOT_BYTES : (within + 1) * SLOT_BYTES])

    def _open_slots(self) -> memoryview:
        if self._slots is None:
            summary = self.summary
            saved = self._read_slots() if summary.slots_count > 1 else None
            if saved and crc32(saved) == summary.slots_crc:
                slots = words_of(bytearray(saved))
            else:
                slots, summary.slots_count = empty_slots(self._slot_count), 1
            if summary.slots_count < summary.count:  # Slots made from a damaged hash would get a good CRC.
                self._check_from(summary.slots_count)
            for first, entries in self._batches(summary.slots_count):
                if linked(entries, slots, first) != entries:
                    raise DamagedIndex(f"the entries of {self.path} do not form chains")
            self._slots = slots
        return self._slots

    def _write_slots(self, file: File, slots: memoryview) -> None:
        """Pages that are and were empty are left out, so a nearly empty table stays sparse."""
        summary, table, empty, used_slots = self.summary, slots.cast("B"), bytes(PAGE_BYTES), 0
        for block in range(0, len(table), BATCH_BYTES):
            new = bytes(table[block : block + BATCH_BYTES])
            old = file.read(HEADER.size + block, len(new))
            pages = [slice(at, at + PAGE_BYTES) for at in range(0, len(new), PAGE_BYTES)]
            used = [page for page in pages if not new[page] == old[page] == empty]
            for page in [slice(0, None)] if len(used) > len(pages) // 2 else used:
                file.write(HEADER.size + block + page.start, new[page])
                used_slots += count_used(words_of(new[page]))
        span = (summary.begin_ms, summary.end_ms, summary.begin_offset, summary.end_offset)
        file.write(0, HEADER.pack(*span, used_slots, summary.count))
        summary.slots_count, summary.slots_crc = summary.count, crc32(table)
