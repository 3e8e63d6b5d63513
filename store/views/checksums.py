"""CRCs of the blocks of queue and index files. RocketMQ's formats have no room for them, so they lie apart.

Invariant: a CRC is made only from bytes that came from the log, or were checked against something that did.
One that matches clears its block. One that does not proves nothing: it may be missing, or from before a
crash. The reader then makes a dearer check, and writes it again. So these files need no sync and no recovery.
"""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from struct import pack, unpack

from zlib_ng.zlib_ng import crc32

from kerolox.store.directory import CHECKSUMS_FOLDER
from kerolox.store.disk import Disk, is_passing
from kerolox.store.log.segments import read_or_nothing

BLOCK_BYTES = 4000  # 200 entries, of a queue or of the index.
CRC_BYTES = 4


def checksums_folder(folder: Path) -> Path:
    return folder.parent / CHECKSUMS_FOLDER / folder.name


def block_crcs(
    data: bytes | bytearray | memoryview, position: int, crc: int, block_bytes: int, *, chained: bool
) -> tuple[list[int], int]:
    """Go on from `crc` at `position`. Return the CRC at each block's end, and the one to go on from.

    A chained CRC covers all the blocks before its own too.
    """
    view, crcs, start = memoryview(data), [], 0
    for end in range(block_bytes - position % block_bytes, len(view) + 1, block_bytes):
        crcs.append(crc32(view[start:end], crc))
        start, crc = end, crcs[-1] if chained else 0
    return crcs, crc32(view[start:], crc)


def decode_crcs(data: bytes, count: int) -> tuple[int, ...]:
    """Those that are missing are 0."""
    return unpack(f">{count}I", data.ljust(count * CRC_BYTES, b"\0"))


def read_crcs(disk: Disk, path: Path, first: int, count: int) -> tuple[int, ...]:
    return decode_crcs(read_or_nothing(disk, path, first * CRC_BYTES, count * CRC_BYTES), count)


def write_crcs(disk: Disk, path: Path, first: int, crcs: Sequence[int]) -> None:
    """For lack of space or descriptors they are left out."""
    if not crcs:
        return
    try:
        if not disk.exists(path.parent):
            disk.make_directory(path.parent)
        with closing(disk.open(path, create=True)) as file:
            file.write(first * CRC_BYTES, pack(f">{len(crcs)}I", *crcs))
    except OSError as error:
        if not is_passing(error):
            raise
