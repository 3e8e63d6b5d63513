"""The table of parked messages on disk: all its rows as of some checkpoint, then the changes since.

Invariant: the bytes that a checkpoint names are synced before it is written, and never change.
So a checkpoint costs about as much as what has changed, however many messages wait.
"""

from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from kerolox.store.disk import Disk
from kerolox.store.log.segments import file_name, numbered_files, read_or_nothing
from kerolox.store.views.parked_table import ROW_BYTES, ParkedTable, UnsavedRows

PARKED_FOLDER = "parked"
READ_BYTES = 16_384 * ROW_BYTES


class Extent(NamedTuple):
    """What a checkpoint says of the file."""

    generation: int = 0  # Its name. Saving the table whole makes a new file.
    rows_bytes: int = 0
    size_bytes: int = 0
    crc: int = 0

    @classmethod
    def of(cls, checkpoint: dict[str, Any] | None) -> "Extent":
        return cls(*checkpoint.get("parked", ())) if checkpoint else cls()


def load_table(disk: Disk, data_folder: Path, extent: Extent) -> ParkedTable | None:
    """None if the file is missing or damaged. It blocks."""
    path = data_folder / PARKED_FOLDER / file_name(extent.generation)

    def pieces(start: int, end: int) -> list[tuple[int, int]]:
        return [(at, min(READ_BYTES, end - at)) for at in range(start, end, READ_BYTES)]

    crc = 0
    for piece in pieces(0, extent.size_bytes):  # First, so that only sound rows are ever taken apart.
        crc = crc32(read_or_nothing(disk, path, *piece), crc)
    if crc != extent.crc:
        return None
    table = ParkedTable()
    for piece in pieces(0, extent.rows_bytes):
        table.load_rows(read_or_nothing(disk, path, *piece))
    for piece in pieces(extent.rows_bytes, extent.size_bytes):
        table.load_changes(read_or_nothing(disk, path, *piece))
    return table


class ParkedFile:
    def __init__(self, disk: Disk, data_folder: Path, extent: Extent) -> None:
        self._disk = disk
        self._folder = data_folder / PARKED_FOLDER
        self._extent = extent
        self._is_behind = False  # Changes were taken from the table, and may not have been saved.
        self._has_old_files = True

    def take_unsaved(self, table: ParkedTable) -> UnsavedRows:
        unsaved = table.take_unsaved(whole=self._is_behind)
        self._is_behind = True
        return unsaved

    def save(self, unsaved: UnsavedRows) -> list[int]:
        """Return the extent, for the checkpoint. It blocks."""
        if unsaved.is_whole:
            size = sum(len(run) * run.itemsize for run in unsaved.runs)
            self._extent, self._has_old_files = Extent(self._extent.generation + 1, size), True
        if unsaved.runs:
            self._append(unsaved)
        self._is_behind = False
        return list(self._extent)

    def remove_old_files(self) -> None:
        """Once the checkpoint no longer names them. It blocks."""
        if self._has_old_files:
            for generation in numbered_files(self._disk, self._folder):
                if generation != self._extent.generation:
                    self._disk.remove(self._folder / file_name(generation))
            self._has_old_files = False

    def _append(self, unsaved: UnsavedRows) -> None:
        generation, rows_bytes, size, crc = self._extent
        if is_new := size == 0:
            self._disk.make_directory(self._folder)
        with closing(self._disk.open(self._folder / file_name(generation), create=True)) as file:
            for data in map(bytes, unsaved.runs):
                file.write(size, data)
                size, crc = size + len(data), crc32(data, crc)
            file.sync()
        if is_new:
            self._disk.sync_directory(self._folder)
            self._disk.sync_directory(self._folder.parent)
        self._extent = Extent(generation, rows_bytes, size, crc)
