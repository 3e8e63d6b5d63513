"""Read and write the files in RocketMQ's config/ folder."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from struct import Struct
from typing import Any, TypeVar

import orjson

from kerolox.store import StoreError
from kerolox.store.disk import Disk

CONFIG_FOLDER = "config"
MAX_FILE_BYTES = 2**30

TRANSACTION_GROUP = "CID_RMQ_SYS_TRANS"

WHEEL_MS = 1000  # RocketMQ rounds a timer's TIMER_DUE down to this.
TIMER_CHECK = Struct(">qqqq")  # The time read up to, the timer log's end, and twice the queue offset reached.

# Strings come first, so that nothing inside one is taken for a key.
_STRING_OR_BARE_KEY = re.compile(r'"(?:[^"\\]|\\.)*+"|(?<=[{,])(\s*)(-?\d+)(?=\s*:)', re.DOTALL)

T = TypeVar("T")


class ConfigTable:
    """One member of a file. As in RocketMQ, the .bak stands in for a missing or broken file."""

    def __init__(self, store: Path, name: str, member: str, notes: list[str], optional: bool = False) -> None:
        self.path = main = store / CONFIG_FOLDER / name
        self.exists = False
        self.rows: dict[str, Any] = {}
        faults = []
        for path in (main, main.with_name(f"{name}.bak")):
            try:
                self.rows = _read_member(path, member, optional)
            except FileNotFoundError:
                continue
            except ValueError as error:
                faults.append(f"{path} {error}")
                continue
            self.path, self.exists = path, True
            if path != main:
                notes.append(
                    f"{faults[0] if faults else f'{main} is missing'}, so {path.name} was read instead."
                )
            return
        if faults:
            raise StoreError(f"{'; and '.join(faults)}. Restore or mend it, and import again.")

    def objects(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, value in self.rows.items():
            yield name, self.checked(name, value, dict)

    def checked(self, what: str, value: Any, kind: type[T]) -> T:
        if kind is int and isinstance(value, str) and value.isascii() and value.isdigit():
            value = int(value)  # RocketMQ's parser takes a number in quotes.
        if type(value) is not kind or (isinstance(value, int) and not -1 <= value < 2**63):
            wanted = {int: "a whole number", dict: "an object", bool: "true or false"}.get(kind, "text")
            raise self.fault(f"{what} must be {wanted}, and is {str(value)[:40]!r}")
        return value

    def fault(self, text: str) -> StoreError:
        return StoreError(f"{self.path}: {text}. Mend it, and import again.")


def _read_member(path: Path, member: str, optional: bool) -> dict[str, Any]:
    """Raises ValueError, with the end of a sentence."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"is over {MAX_FILE_BYTES:,} bytes")
    # Java wrote it in its host's charset, but all names are ASCII.
    text = path.read_text("utf-8-sig", errors="replace")
    if not text.strip("\0 \t\r\n"):
        raise ValueError("is empty")
    if "\0" in text:
        raise ValueError(
            "holds NUL bytes, so it is damaged or not UTF-8 (if it was edited, save it as UTF-8)"
        )
    try:
        value = json.loads(
            _STRING_OR_BARE_KEY.sub(lambda key: f'{key[1]}"{key[2]}"' if key[2] else key[0], text)
        )
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON (line {error.lineno}: {error.msg.lower()})") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    rows = value.get(member, {} if optional else None) if isinstance(value, dict) else None
    if not isinstance(rows, dict):
        raise ValueError(f"has no object {member!r}")
    return rows


def write_config(store: Path, name: str, content: Mapping[str, Any] | bytes) -> None:
    disk, folder = Disk(), store / CONFIG_FOLDER
    disk.make_directory(folder)
    with closing(disk.open(folder / name, create=True)) as file:
        file.write(
            0, content if isinstance(content, bytes) else orjson.dumps(content, option=orjson.OPT_INDENT_2)
        )
        file.sync()
    disk.sync_directory(folder)
