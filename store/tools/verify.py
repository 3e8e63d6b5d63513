"""Check every record, queue entry and index chain of a stopped node, and compare two replicas."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kerolox.protocol.record_layout import BLANK_BYTES
from kerolox.store.components import Progress
from kerolox.store.log.segments import SCAN_BYTES, size_of
from kerolox.store.small_file import SmallFile
from kerolox.store.tools.entries import Entries
from kerolox.store.tools.inspect import record_row
from kerolox.store.tools.stopped import Fault, Stopped
from kerolox.store.tools.verify_index import IndexCheck
from kerolox.store.tools.walk import Ending, Gap, walk_store
from kerolox.store.views.parked import PARKED_FOLDER, is_sound
from kerolox.store.views.queue_entries import ENTRY
from kerolox.store.views.queue_files import Run
from kerolox.store.views.scan import Scanner


class Verifier:
    """The counts and the notes are complete when `faults` has ended."""

    def __init__(self, store: Stopped, progress: Progress) -> None:
        store.require_ours("verified")
        self._store = store
        self._progress = progress
        self._files = store.queue_files
        self._has_gaps = False
        self.end = store.start
        self.records = self.queue_entries = self.index_entries = 0
        self.notes: list[str] = []

    def faults(self) -> Iterator[Fault]:
        store = self._store
        yield from self._small_file_faults()
        ending = Ending(store, self._progress)
        entries, index = Entries(ending.dropped_at), IndexCheck(store)
        scanner = Scanner(store.segments.size_bytes, with_keys=True)
        for piece in walk_store(store, "Verifying", self._progress):
            if isinstance(piece, Gap):
                self._has_gaps = True
                yield self._log_fault(piece.offset, self._describe(piece))
                index.skip_to(piece.end)
            else:
                entries.add(scans := scanner.scan_all(piece))
                self.records += sum(scan.count for scan in scans)
                if piece.offset < store.derived_end:
                    yield from index.check(b"".join(scan.keys for scan in scans))
            yield from self._break_faults(entries)
            if entries.is_full or self.end < store.derived_end <= piece.end:
                runs = entries.take_runs()
                for run in runs if self.end < store.derived_end else ():
                    yield from self._entry_faults(run)
            if self.end < store.derived_end <= piece.end:
                yield from self._range_faults(entries, ending)
            self.end = piece.end
        yield from index.finish(self._progress)
        self.index_entries = index.checked
        self._note_the_rest()

    def _small_file_faults(self) -> Iterator[Fault]:
        path, disk = self._store.path, self._store.segments.disk
        names = {"identity", "derived", *(copy.stem for copy in path.glob("*.copy"))}
        for name in sorted(names):
            for copy in SmallFile(disk, path / name).damaged_copies():
                yield Fault(copy, 0, "file", "it fails its checksum")
        if not is_sound(disk, path, (self._store.checkpoint or {}).get("parked")):
            yield Fault(path / PARKED_FOLDER, 0, "queue", "its file is missing, or fails its checksum")
        if self._store.marks is None:
            yield Fault(
                path / "marks", 0, "file", "it is missing, or both of its copies fail their checksums"
            )

    def _log_fault(self, offset: int, text: str) -> Fault:
        path, position = self._store.segments.path_of(offset), offset % self._store.segments.size_bytes
        return Fault(path, position, "log", f"log offset {offset:,}: {text}")

    def _describe(self, gap: Gap) -> str:
        if len(self._store.segments.read(gap.offset, BLANK_BYTES)) < BLANK_BYTES:
            cause = "the file is missing, unreadable or too short"
        else:
            cause = (
                record_row(self._store, gap.offset)["fault"] or "the record is damaged: it does not fit here"
            )
        return f"{cause}; nothing is intact for {gap.end - gap.offset:,} bytes"

    def _break_faults(self, entries: Entries) -> Iterator[Fault]:
        breaks, entries.breaks = entries.breaks, []
        for offset, (topic, queue_id), expected, found in breaks:
            if not self._has_gaps:  # Otherwise damage explains it, and has been reported.
                text = (
                    f"the record has queue {queue_id} of {topic!r} at {found:,}, but {expected:,} comes next"
                )
                yield self._log_fault(offset, text)

    def _entry_faults(self, run: Run) -> Iterator[Fault]:
        files = self._files
        self.queue_entries += run.end - run.first
        if files.holds(run):
            return
        first = run.first
        while first < run.end:
            path, found = files.path_of(run.key, first), files.read(run.key, first, run.end - first)
            size = size_of(self._store.segments.disk, path)
            if size != files.file_entries * ENTRY.size:
                yield Fault(path, size, "queue", "the file is missing or has the wrong size")
            else:
                wanted = run.entries[(first - run.first) * ENTRY.size :]
                pairs = zip(ENTRY.iter_unpack(found), ENTRY.iter_unpack(wanted), strict=False)
                for number, (theirs, ours) in enumerate(pairs, first):
                    if theirs != ours:
                        text = (
                            f"entry {number:,} has log offset, size and tag hash {theirs}; the log says "
                            f"{ours}"
                        )
                        yield Fault(path, number % files.file_entries * ENTRY.size, "queue", text)
            first += len(found) // ENTRY.size

    def _range_faults(self, entries: Entries, ending: Ending) -> Iterator[Fault]:
        """At the checkpoint's offset: it must not promise entries that the log has no records for."""
        store, found = self._store, entries.next_offsets
        ranges = store.checkpoint["queues"]["ranges"] if store.checkpoint and not self._has_gaps else ()
        for topic, queue_id, _, end in ranges:
            in_log = found.get((topic, queue_id), end)
            if in_log != end and ending.dropped_at.get(topic, -1) < store.derived_end:
                text = f"queue {queue_id} of {topic!r} ends at {end:,} here, and at {in_log:,} in the log"
                yield Fault(store.path / "derived", 0, "queue", text)

    def _note_the_rest(self) -> None:
        store = self._store
        if self.end > store.derived_end:
            self.notes.append(
                f"The last {self.end - store.derived_end:,} bytes lie behind the checkpoint. Their records "
                "were checked; the node makes their queue and index entries when it starts."
            )
        if store.checkpoint and store.checkpoint["index"] is None:
            self.notes.append("There is no index: it is switched off, or was being rebuilt.")
        if store.segments.read(self.end, SCAN_BYTES).strip(b"\0"):
            self.notes.append(
                f"A torn write follows log offset {self.end:,}. The node cuts it when it starts."
            )


class Comparison(NamedTuple):
    start: int  # Of the range that both logs hold.
    end: int
    parts_at: int | None
    files: tuple[Path, Path]  # Those that hold the byte where they part.
    is_confirmed: bool  # Both know that byte to be confirmed.


def compare(one: Stopped, other: Stopped, end: int, progress: Progress) -> Comparison:
    """`end` is where the shorter log ends."""
    offset = start = max(one.start, other.start)
    while offset < end:
        size = min(
            SCAN_BYTES, end - offset, *(store.segments.end_of(offset) - offset for store in (one, other))
        )
        ours, theirs = (store.segments.read(offset, size).ljust(size, b"\0") for store in (one, other))
        if ours != theirs:
            offset += next(at for at in range(size) if ours[at] != theirs[at])
            break
        offset += size
        progress("Comparing", offset - start, end - start)
    files = one.segments.path_of(offset), other.segments.path_of(offset)
    is_confirmed = offset < min(one.confirmed, other.confirmed)
    return Comparison(start, max(start, end), offset if offset < end else None, files, is_confirmed)
