"""Check the index: its entries against the records, in log order, and then its chains against its entries."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from kerolox.store.components import Progress
from kerolox.store.directory import INDEX_FOLDER
from kerolox.store.log.segments import read_or_nothing, size_of
from kerolox.store.tools.faults import Fault
from kerolox.store.tools.stopped import Stopped
from kerolox.store.views.index_file import (
    BLOCK_ENTRIES,
    ENTRIES,
    ENTRY,
    HEADER,
    SLOT,
    Summary,
    file_bytes,
    link,
)
from kerolox.store.views.index_files import Keyed, hash_records


class IndexCheck:
    def __init__(self, store: Stopped) -> None:
        self._store = store
        self._slots = store.settings.index_slots
        saved = store.checkpoint["index"] if store.checkpoint else None
        self._is_off = saved is None
        self._files = [Summary(**summary) for summary in saved or ()]
        self._file, self._number = 0, 1  # The next entry to compare.
        self._from_offset = store.start  # Entries for records before it are passed over.
        self.checked = 0

    def skip_to(self, offset: int) -> None:
        self._from_offset = offset

    def check(self, records: Sequence[Keyed]) -> Iterator[Fault]:
        if self._is_off:
            return
        hashes, offsets, times_ms = hash_records(records)
        while len(hashes):
            while self._file < len(self._files) and self._number >= self._files[self._file].count:
                self._file, self._number = self._file + 1, 1
            if self._file == len(self._files):
                self._is_off = True
                text = f"it lacks the keys of the records from log offset {offsets[0]:,} on"
                yield Fault(self._store.path / INDEX_FOLDER, 0, "index", text)
                return
            summary, first = self._files[self._file], self._number
            if self._from_offset:
                self._pass_over(summary)
                continue
            found = self._read(summary, first, len(hashes))
            count = len(found)
            wrong = (found["hash"] != hashes[:count]) | (found["offset"] != offsets[:count])
            # An entry's time may be later than an imported record's, and a file's first counts otherwise.
            early_ms = times_ms[:count] - summary.begin_ms - found["seconds"].astype(np.int64) * 1000
            is_off = (early_ms >= 1000) | (
                (early_ms < 0) & (offsets[:count] >= self._store.segments.imported_end)
            )
            is_off[0] &= first > 1
            for at in np.flatnonzero(wrong | is_off).tolist() if self._is_whole(summary) else ():
                text = f"entry {first + at:,} does not fit the record at log offset {offsets[at]:,}"
                yield self._fault(summary, first + at, text)
            self._number += count
            self.checked += count
            hashes, offsets, times_ms = hashes[count:], offsets[count:], times_ms[count:]

    def finish(self, progress: Progress) -> Iterator[Fault]:
        total, done = sum(summary.count for summary in self._files) * ENTRY.size, 0
        for summary in self._files:
            if self._is_whole(summary):
                yield from self._chain_faults(summary)
            else:
                yield Fault(self._path(summary), 0, "index", "the file is missing or has the wrong size")
            done += summary.count * ENTRY.size
            progress("Verifying the index's chains", done, total)

    def _pass_over(self, summary: Summary) -> None:
        """Take one step towards the first entry for a record that has neither expired nor been lost."""
        later = np.flatnonzero(
            self._read(summary, self._number, BLOCK_ENTRIES)["offset"] >= self._from_offset
        )
        if len(later):
            self._number, self._from_offset = self._number + int(later[0]), 0
        else:
            self._number += BLOCK_ENTRIES

    def _chain_faults(self, summary: Summary) -> Iterator[Fault]:
        """The entries' hashes decide every link and every slot."""
        slots, crc, is_sound = np.zeros(self._slots, SLOT), 0, True
        for begin, end in ((1, summary.slots_count), (summary.slots_count, summary.count)):
            for first in range(begin, end, BLOCK_ENTRIES):
                entries = self._read(summary, first, min(BLOCK_ENTRIES, end - first))
                crc = crc32(entries.tobytes(), crc)
                previous = link(slots, entries["hash"].astype(np.int64), first)
                for at in np.flatnonzero(previous != entries["previous"]).tolist():
                    text = (
                        f"entry {first + at:,} leads on to {entries['previous'][at]:,}, not {previous[at]:,}"
                    )
                    is_sound = False
                    yield self._fault(summary, first + at, text)
            # After a crash the open file's slots may be half saved. The node then makes them again.
            if begin == 1 < end and (self._store.clean or end == self._store.settings.index_entries):
                yield from self._slot_faults(summary, slots)
        if crc != summary.entries_crc and is_sound:
            yield self._fault(summary, 1, "the entries from here on fail their checksum")

    def _slot_faults(self, summary: Summary, slots: NDArray[np.uint32]) -> Iterator[Fault]:
        path = self._path(summary)
        data = self._bytes(summary, 0, HEADER.size + slots.nbytes)
        found = np.frombuffer(data, SLOT, offset=HEADER.size)
        for slot in np.flatnonzero(found != slots):
            text = f"slot {slot:,} leads to entry {found[slot]:,}, not {slots[slot]:,}"
            yield Fault(path, HEADER.size + int(slot) * SLOT.itemsize, "index", text)
        span = (summary.begin_ms, summary.end_ms, summary.begin_offset, summary.end_offset)
        header = HEADER.pack(*span, np.count_nonzero(slots), summary.count)
        if summary.slots_count == summary.count and not data.startswith(header):
            yield Fault(path, 0, "index", "the header does not fit the entries")

    def _read(self, summary: Summary, first: int, most: int) -> NDArray[np.void]:
        size = min(most, summary.count - first) * ENTRY.size
        return np.frombuffer(self._bytes(summary, file_bytes(self._slots, first), size), ENTRIES)

    def _bytes(self, summary: Summary, position: int, size: int) -> bytes:
        return read_or_nothing(self._store.segments.disk, self._path(summary), position, size).ljust(
            size, b"\0"
        )

    def _is_whole(self, summary: Summary) -> bool:
        size = size_of(self._store.segments.disk, self._path(summary))
        return size == file_bytes(self._slots, self._store.settings.index_entries)

    def _path(self, summary: Summary) -> Path:
        return self._store.path / INDEX_FOLDER / summary.name

    def _fault(self, summary: Summary, number: int, text: str) -> Fault:
        return Fault(self._path(summary), file_bytes(self._slots, number), "index", text)
