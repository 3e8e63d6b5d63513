"""Where a log came from, if `store import` or `store salvage` made it.

Invariant: a replica saves its master's origin before it takes any byte of the log. So every replica
agrees on the import boundary, below which alone a record may lack the whole-record checksum.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kerolox.store.disk import Disk
from kerolox.store.small_file import GarbledFile, SmallFile

ORIGIN = "origin"  # The file, and the table in which the log repeats it.
ORIGIN_KEY = "log"
MAX_ADDRESSES = 256


class Origin(NamedTuple):
    id: str  # Two imports of one store are different logs.
    imported_end: int  # RocketMQ wrote the records below it.
    addresses: tuple[str, ...]  # The store hosts in the ids of the records that were taken over.

    def to_json(self) -> list[Any]:
        return [self.id, self.imported_end, list(self.addresses)]

    @classmethod
    def from_json(cls, value: Any) -> "Origin":
        match value:
            case [str(name), int(end), list(hosts)] if end >= 0 and all(type(each) is str for each in hosts):
                return cls(name, end, tuple(hosts))
        raise ValueError("this is not the origin of a log")


def read_origin(disk: Disk, folder: Path, tables: Mapping[str, Mapping[str, Any]]) -> Origin | None:
    """`tables` are the checkpoint's, which stand in if the file is lost."""
    value = None
    with suppress(GarbledFile):
        value = SmallFile(disk, folder / ORIGIN).read(heal=False)
    value = value or tables.get(ORIGIN, {}).get(ORIGIN_KEY)
    return Origin.from_json(value) if value else None


def write_origin(disk: Disk, folder: Path, origin: Origin) -> None:
    SmallFile(disk, folder / ORIGIN).write(origin.to_json())


def remove_origin(disk: Disk, folder: Path) -> None:
    SmallFile(disk, folder / ORIGIN).remove()
