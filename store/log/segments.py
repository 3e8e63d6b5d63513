"""The CommitLog's files. Every method blocks and opens what it needs, so any thread may call it.

Invariant: bytes past the log's end are zeros, so that nothing stale can pass for a record.
"""

import errno
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from kerolox.protocol.record_layout import PLACE_BYTES
from kerolox.store.disk import Disk, File
from kerolox.store.log.chunks import Chunk, claimed_size, intact_prefix

SCAN_BYTES = 2**20  # What one step of a walk through the log reads.
MAX_GAP_BYTES = 32 * 2**10  # Spans this close are cheaper to read as one.


def file_name(start: int) -> str:
    return f"{start:020d}"


def numbered_files(disk: Disk, folder: Path) -> list[int]:
    """The starts of a folder's segments or queue files, in order."""
    names = disk.list(folder) if disk.exists(folder) else []
    return [int(name) for name in names if len(name) == 20 and name.isascii() and name.isdigit()]


def read_or_nothing(disk: Disk, path: Path, position: int, size: int) -> bytes:
    """A missing file or an unreadable sector gives no bytes, which callers treat as the damage it is."""
    try:
        with closing(disk.open(path)) as file:
            return file.read(position, size)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EIO):
            return b""
        raise


def size_of(disk: Disk, path: Path) -> int:
    """0 for a missing file."""
    try:
        with closing(disk.open(path)) as file:
            return file.size()
    except FileNotFoundError:
        return 0


def make_folder(disk: Disk, folder: Path) -> None:
    disk.make_directory(folder)
    disk.sync_directory(folder.parent)


def remove_folder(disk: Disk, folder: Path) -> None:
    if disk.exists(folder):
        disk.remove_tree(folder)
        disk.sync_directory(folder.parent)


class Segments:
    def __init__(self, disk: Disk, folder: Path, size_bytes: int) -> None:
        self.disk = disk
        self.folder = folder
        self.size_bytes = size_bytes
        self.imported_end = 0  # See `Origin`.

    def start_of(self, offset: int) -> int:
        return offset - offset % self.size_bytes

    def end_of(self, offset: int) -> int:
        return self.start_of(offset) + self.size_bytes

    def path_of(self, offset: int) -> Path:
        return self.folder / file_name(self.start_of(offset))

    def starts(self) -> list[int]:
        return numbered_files(self.disk, self.folder)

    def open(self, offset: int) -> File:
        """Open the segment that holds this offset, making it if need be."""
        file = self.disk.open(self.path_of(offset), create=True)
        try:
            if file.size() != self.size_bytes:
                file.resize(self.size_bytes)
        except OSError:
            file.close()
            raise
        return file

    def pieces(self, offset: int, end: int) -> Iterator[tuple[int, int]]:
        """Split a range at segment boundaries, into (offset, size)."""
        while offset < end:
            size = min(end, self.end_of(offset)) - offset
            yield offset, size
            offset += size

    def allocate(self, offset: int, end: int) -> None:
        for start, size in self.pieces(offset, end):
            with closing(self.open(start)) as file:
                file.allocate(start % self.size_bytes, size)

    def read(self, offset: int, size: int) -> bytes:
        """Stops at the segment's end."""
        position = offset % self.size_bytes
        size = min(size, self.size_bytes - position)
        return read_or_nothing(self.disk, self.path_of(offset), position, size)

    def read_spans(self, spans: Sequence[tuple[int, int]]) -> dict[int, bytes]:
        """Read each (offset, size), in few calls, since each must win the GIL back."""
        found, start, data = {}, 0, b""
        for offset, size in sorted(spans):
            if offset + size > start + len(data):
                start, data = offset, self.read(offset, size + MAX_GAP_BYTES)
            found[offset] = data[offset - start : offset - start + size]
        return found

    def intact_prefix(self, data: bytes, offset: int) -> Chunk:
        return intact_prefix(data, offset, self.size_bytes, self.imported_end)

    def read_chunk(self, offset: int, max_bytes: int, limit: int) -> Chunk:
        """Intact records from `offset`, at least one, and none past `limit`. Empty at damage."""
        data = self.read(offset, min(max(max_bytes, PLACE_BYTES), limit - offset))
        size = claimed_size(data, offset)
        if len(data) < size <= limit - offset:
            data = self.read(offset, size)
        return self.intact_prefix(data, offset)

    def overwrite(self, offset: int, data: bytes) -> None:
        with closing(self.open(offset)) as file:
            file.write(offset % self.size_bytes, data)
            file.sync()
        self.disk.sync_directory(self.folder)

    def erase_from(self, offset: int) -> None:
        """Durably leave nothing but zeros from this offset on."""
        for start in reversed(self.starts()):
            if start > offset:
                self.disk.remove(self.path_of(start))
        with closing(self.open(offset)) as file:
            file.resize(offset % self.size_bytes)
            file.resize(self.size_bytes)
            file.sync()
        self.disk.sync_directory(self.folder)

    def remove_below(self, offset: int) -> None:
        for start in self.starts():
            if start < offset:
                self.disk.remove(self.path_of(start))
        self.disk.sync_directory(self.folder)

    def copy_out(self, offset: int, end: int, target: Path) -> None:
        """Save a range's records, one after another and without blanks. Damaged bytes go as they are."""
        make_folder(self.disk, target.parent)
        with closing(self.disk.open(target, create=True)) as file:
            written = 0
            while offset < end:
                chunk = self.read_chunk(offset, SCAN_BYTES, end)
                if chunk.data:
                    data, offset = chunk.data[: chunk.records_bytes(self.size_bytes)], chunk.end
                else:
                    size = min(SCAN_BYTES, end - offset, self.end_of(offset) - offset)
                    data, offset = self.read(offset, size), offset + size
                file.write(written, data)
                written += len(data)
            file.sync()
        self.disk.sync_directory(target.parent)
