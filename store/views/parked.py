"""Parked messages as a view. Its file has all rows as of some checkpoint, and then the changes since.

Invariant: the bytes that a checkpoint names are synced before it is written, and never change.
So a checkpoint costs about as much as what has changed, however many messages wait.
A replica that starts in mid-history holds a subset, until it reaches the copies that came before the
trim. Those copies restate this view: see `Parking.carry_forward`.
"""

from array import array
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from kerolox.store.disk import Disk
from kerolox.store.host import Worker
from kerolox.store.log.segments import file_name, numbered_files, read_or_nothing, remove_folder
from kerolox.store.log.tables import DropQueues
from kerolox.store.views.parked_rows import COLUMNS, NEVER, ROW_BYTES, ParkedRows
from kerolox.store.views.scan import Scan
from kerolox.store.views.view import Save, View

PARKED_FOLDER = "parked"
READ_BYTES = 16_384 * ROW_BYTES
MIN_KEPT_CHANGES = 4096
KEPT_CHANGES_SHARE = 8  # With more changes than this part of the rows, the table is saved whole.


class ParkedTable(ParkedRows):
    """The rows, and what has changed in them since they were last saved."""

    def __init__(self) -> None:
        super().__init__()
        self.changes: array[int] | None = array("q")  # None: the table must be saved whole.
        self.saved_changes = 0

    def apply(self, scan: Scan) -> None:
        if scan.parked_rows:
            self.merge(rows := array("q", scan.parked_rows))
            if self.changes is not None:
                self.changes += rows
                most = max(MIN_KEPT_CHANGES, len(self) // KEPT_CHANGES_SHARE)
                if self.saved_changes + len(self.changes) // COLUMNS > most:
                    self.changes = None
        for operation in scan.operations:
            # What waited for a topic goes with it, and never reaches a new one of the same name.
            if isinstance(operation, DropQueues) and self.count_for(operation.topic):
                self.remove_topic(operation.topic)
                self.changes = None

    def tickets(self, below_offset: int = NEVER) -> Iterator[list[int]]:
        """Of the records before a log offset, a page at a time. The table may change in between."""
        return filter(None, (self.tickets_below(number, below_offset) for number in self.page_numbers()))


class Extent(NamedTuple):
    """What a checkpoint says of the file."""

    generation: int = 0  # Its name. Saving the table whole makes a new file.
    rows_bytes: int = 0
    size_bytes: int = 0
    crc: int = 0


def is_sound(disk: Disk, data_folder: Path, saved: Any) -> bool:
    extent, crc = Extent(*saved or ()), 0
    for piece in _pieces(disk, data_folder / PARKED_FOLDER, extent):
        crc = crc32(piece, crc)
    return crc == extent.crc


class ParkedView(View):
    name = "parked"

    def __init__(self, disk: Disk, data_folder: Path, worker: Worker) -> None:
        self.table = ParkedTable()
        self._disk = disk
        self._folder = data_folder / PARKED_FOLDER
        self._worker = worker
        self._extent = Extent()
        self._is_behind = False  # Changes were taken from the table, and may not have been saved.
        self._has_old_files = True

    def fault_in(self, saved: Any) -> str | None:
        fits = is_sound(self._disk, self._folder.parent, saved)
        return None if fits else f"the file in {PARKED_FOLDER}/ was missing or damaged"

    def load(self, saved: Any) -> None:
        self._extent = extent = Extent(*saved or ())
        for piece in _pieces(self._disk, self._folder, extent):
            self.table.merge(array("q", piece))
        self.table.saved_changes = (extent.size_bytes - extent.rows_bytes) // ROW_BYTES

    def reset(self) -> None:
        remove_folder(self._disk, self._folder)

    def apply(self, scan: Scan) -> None:
        self.table.apply(scan)

    def checkpoint(self, *, complete: bool) -> Save:
        table, was_behind, self._is_behind = self.table, self._is_behind, True
        changes, table.changes = table.changes, array("q")
        if changes is None or was_behind:
            table.saved_changes = 0
            return partial(self._worker.run, partial(self._save, table.lend(), is_whole=True))
        table.saved_changes += len(changes) // COLUMNS
        return partial(self._worker.run, partial(self._save, [changes] if changes else [], is_whole=False))

    async def prune(self) -> None:
        if self._has_old_files:
            await self._worker.run(self._remove_old_files)

    def _save(self, runs: list["array[int]"], *, is_whole: bool) -> list[int]:
        if is_whole:
            size = sum(len(run) * run.itemsize for run in runs)
            self._extent, self._has_old_files = Extent(self._extent.generation + 1, size), True
        if runs:
            self._append(runs)
        self._is_behind = False
        return list(self._extent)

    def _remove_old_files(self) -> None:
        for generation in numbered_files(self._disk, self._folder):
            if generation != self._extent.generation:
                self._disk.remove(self._folder / file_name(generation))
        self._has_old_files = False

    def _append(self, runs: list["array[int]"]) -> None:
        generation, rows_bytes, size, crc = self._extent
        if is_new := size == 0:
            self._disk.make_directory(self._folder)
        with closing(self._disk.open(self._folder / file_name(generation), create=True)) as file:
            for data in map(bytes, runs):
                file.write(size, data)
                size, crc = size + len(data), crc32(data, crc)
            file.sync()
        if is_new:
            self._disk.sync_directory(self._folder)
            self._disk.sync_directory(self._folder.parent)
        self._extent = Extent(generation, rows_bytes, size, crc)


def _pieces(disk: Disk, folder: Path, extent: Extent) -> Iterator[bytes]:
    for at in range(0, extent.size_bytes, READ_BYTES):
        size = min(READ_BYTES, extent.size_bytes - at)
        yield read_or_nothing(disk, folder / file_name(extent.generation), at, size)
