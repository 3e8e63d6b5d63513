"""Decode a stopped store's files, ours or RocketMQ's, as plain rows. Damage is shown, not refused."""

from base64 import b64encode
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from kerolox.protocol.address import Address
from kerolox.protocol.compression import expand_body
from kerolox.protocol.errors import KeroloxError
from kerolox.protocol.hashing import key_hash
from kerolox.protocol.light_queues import LIGHT_PREFIX
from kerolox.protocol.record import Damaged, Record, decode_record
from kerolox.protocol.record_layout import BLANK_BYTES, PLACE_BYTES, encode_blank
from kerolox.store.directory import INDEX_FOLDER, QUEUES_FOLDER
from kerolox.store.errors import StoreError
from kerolox.store.log.chunks import VOID, claimed_size, is_stand_in
from kerolox.store.log.segments import file_name, numbered_files
from kerolox.store.tools.stopped import Stopped, peek, read_padded
from kerolox.store.tools.walk import walk
from kerolox.store.views.index_file import BATCH_ENTRIES, HEADER, SLOT_BYTES, file_bytes
from kerolox.store.views.index_file import ENTRY as INDEX_ENTRY
from kerolox.store.views.queue_entries import ENTRY
from kerolox.store.views.queue_files import BLANK_ENTRY
from kerolox.store.views.scan import QueueKey

Row = dict[str, Any]

_ENTRIES_PER_SLOT = 4  # In RocketMQ's defaults. An index file's size does not tell its two sizes apart.


def summary(store: Stopped) -> Row:
    segments, ranges = store.segments, queue_ranges(store)
    used = [start for start in segments.starts() if any(segments.read(start, BLANK_BYTES))]
    first = store.durable if store.marks else max(used, default=store.start)
    end = max((piece.end for piece in walk(segments, first, 0)), default=first)
    topics: dict[str, Row] = {}
    for (topic, _), (low, high) in sorted(ranges.items()):
        row = topics.setdefault(topic, {"topic": topic, "queues": 0, "messages": 0})
        row["queues"] += 1
        row["messages"] += high - low
    return {
        "written_by": "Kerolox" if store.is_ours else "RocketMQ",
        "directory_id": (peek(store.path / "identity") or {}).get("directory_id"),
        "clean_stop": store.clean,
        "segment_size_bytes": segments.size_bytes,
        "segments": len(used),
        "log_start": store.start,
        "log_end": end,
        "confirmed": store.confirmed if store.is_ours else None,
        "checkpoint": store.derived_end if store.checkpoint else None,
        "imported_end": store.origin.imported_end if store.origin else None,
        "first_store_ms": record_row(store, store.start).get("store_ms") if end > store.start else None,
        "index_files": len(_index_paths(store)),
        "epochs": [{"epoch": number, "start": start} for number, start in _epochs(store)],
        "topics": list(topics.values()),
    }


def queue_ranges(store: Stopped, topic: str | None = None) -> dict[QueueKey, tuple[int, int]]:
    """Each queue's first and next offset, as the derived files have them."""
    if store.checkpoint:
        saved = store.checkpoint["queues"]["ranges"]
        return {(name, queue_id): (low, high) for name, queue_id, low, high in saved if topic in (None, name)}
    return {
        (folder.parent.name, int(folder.name)): _range_on_disk(store, folder)
        for folder in store.path.glob(f"{QUEUES_FOLDER}/*/*")
        if folder.name.isascii() and folder.name.isdigit() and topic in (None, folder.parent.name)
    }


def record_row(store: Stopped, offset: int) -> Row:
    """`fault` is None for an intact record. The other fields are there as far as they can be read."""
    segments = store.segments
    position = offset % segments.size_bytes
    row: Row = {"log_offset": offset, "file": str(segments.path_of(offset)), "position": position}
    head = segments.read(offset, PLACE_BYTES) if offset >= 0 else b""
    if not (size := claimed_size(head, offset)):
        if head.startswith(encode_blank(segments.size_bytes - position)):
            return row | {"fault": "a blank closes the segment here"}
        return row | {"fault": "no record starts here" if head else "no segment holds this offset"}
    data = segments.read(offset, size)
    found = decode_record(data, require_checksum=offset >= segments.imported_end)
    row["fault"] = f"the record is damaged: {found.reason}" if isinstance(found, Damaged) else None
    record = found if isinstance(found, Record) else decode_record(data, require_checksum=False)
    return row | _fields(record, data) if isinstance(record, Record) else row


def queue_rows(store: Stopped, key: QueueKey, first: int | None) -> Iterator[Row]:
    """A negative `first` counts back from the end."""
    ranges = queue_ranges(store, key[0])
    if key not in ranges:
        raise StoreError(
            f"{store.path} has no files for queue {key[1]} of {key[0]!r}. Leave out --queue to list them."
        )
    low, high = ranges[key]
    folder = store.path / QUEUES_FOLDER / key[0] / str(key[1])
    if store.checkpoint:  # We use another folder name for a topic that we could not have made.
        folder = store.queue_files.path_of(key, 0).parent
    for number in range(max(low, low if first is None else first if first >= 0 else high + first), high):
        offset, size, tag_hash = ENTRY.unpack(_entry(store, folder, number))
        row = record_row(store, offset)
        is_own = (row.get("topic"), row.get("queue"), row.get("queue_offset"), row.get("size")) == (
            *key,
            number,
            size,
        )
        if not (row["fault"] or is_own or key[0].startswith(LIGHT_PREFIX)):
            row["fault"] = "the entry leads to another record"
        yield {"entry": number, "entry_size": size, "tag_hash": tag_hash, **row}


def chain_rows(store: Stopped, topic: str, key: str) -> Iterator[Row]:
    """Every entry in the key's slot, newest first. Other keys share it."""
    wanted = key_hash(topic, key)
    for path in reversed(_index_paths(store)):
        slots, number = _chain_head(store, path, wanted)
        while number:
            found, offset, seconds, previous = INDEX_ENTRY.unpack(
                read_padded(path, file_bytes(slots, number), INDEX_ENTRY.size)
            )
            row = record_row(store, offset)
            matches = row.get("topic") == topic and key in (row["unique_id"], *row["keys"])
            if previous >= number:
                row["fault"], previous = f"the chain leads forward, to entry {previous:,}", 0
            yield {
                "index_file": path.name,
                "entry": number,
                "hash": found,
                "seconds": seconds,
                "matches": matches,
                **row,
            }
            number = previous


def _fields(record: Record, data: bytes) -> Row:
    body = record.body
    with suppress(KeroloxError):
        body = expand_body(record.body, record.sys_flag)
    role = "void" if record.queue_offset == VOID else "stand-in" if is_stand_in(data) else "message"
    return {
        "id": str(record.id),
        "role": role,
        "size": record.size,
        "topic": record.topic,
        "queue": record.queue_id,
        "queue_offset": record.queue_offset,
        "unique_id": record.unique_key,
        "tag": record.tag,
        "keys": record.keys,
        "flag": record.flag,
        "sys_flag": record.sys_flag,
        "born_ms": record.born_ms,
        "born_host": str(Address.unpack(record.born_host)),
        "store_ms": record.store_ms,
        "store_host": str(Address.unpack(record.store_host)),
        "reconsume_times": record.reconsume_times,
        "properties": record.properties,
        "body_base64": b64encode(body).decode(),
    }


def _entry(store: Stopped, folder: Path, number: int) -> bytes:
    position = number % store.settings.queue_file_entries * ENTRY.size
    return read_padded(folder / file_name(number * ENTRY.size - position), position, ENTRY.size)


def _range_on_disk(store: Stopped, folder: Path) -> tuple[int, int]:
    files, starts = store.queue_files, numbered_files(store.segments.disk, folder)
    if not starts:
        return 0, 0

    entry = partial(_entry, store, folder)

    def is_live(number: int) -> bool:
        found = entry(number)
        return found != BLANK_ENTRY and ENTRY.unpack(found)[0] >= store.start

    low, high = starts[0] // ENTRY.size, starts[-1] // ENTRY.size + files.file_entries
    high = bisect_left(range(high), True, low, key=lambda number: ENTRY.unpack(entry(number))[1] <= 0)
    return bisect_left(range(high), True, low, key=is_live), high


def _epochs(store: Stopped) -> list[list[int]]:
    if store.is_ours:
        return list(peek(store.path / "epochs") or ())
    for name in ("epochFileCheckpoint", "epochFileCheckpoint.bak"):
        with suppress(OSError, ValueError):
            lines = (store.path / name).read_text().split()[2:]
            return [[int(epoch), int(start)] for epoch, start in (line.split("-") for line in lines)]
    return []


def _index_paths(store: Stopped) -> list[Path]:
    return sorted(path for path in store.path.glob(f"{INDEX_FOLDER}/*") if path.name.isdigit())


def _chain_head(store: Stopped, path: Path, wanted: int) -> tuple[int, int]:
    """The file's number of slots, and the newest entry in this hash's."""
    slots = store.settings.index_slots
    if not store.is_ours:
        slots = max(
            1, (path.stat().st_size - HEADER.size) // (SLOT_BYTES + _ENTRIES_PER_SLOT * INDEX_ENTRY.size)
        )
    head = int.from_bytes(read_padded(path, HEADER.size + wanted % slots * SLOT_BYTES, SLOT_BYTES))
    for saved in (store.checkpoint or {}).get("index") or ():
        # After a crash the slots on disk lag behind the entries.
        for first in (
            range(saved["slots_count"], saved["count"], BATCH_ENTRIES) if saved["name"] == path.name else ()
        ):
            size = min(BATCH_ENTRIES, saved["count"] - first) * INDEX_ENTRY.size
            entries = INDEX_ENTRY.iter_unpack(read_padded(path, file_bytes(slots, first), size))
            sharing = (at for at, entry in enumerate(entries, first) if entry[0] % slots == wanted % slots)
            head = max(head, max(sharing, default=0))
    return slots, head
