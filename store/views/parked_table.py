"""Which parked messages are still pending, where their newest records lie, and when they are due. No I/O.

Invariant: the table reflects exactly the dispatched records. A replica that starts in mid-history
holds a subset, until it reaches the copies that came before the trim.

A message costs one row of 40 bytes and no Python object. Rows lie in pages, by ticket. There is no
order by time to keep up: each page knows its earliest row, and the few that matter are scanned in bulk.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerolox.store.log.chunks import property_value
from kerolox.store.log.parked_records import PARKED, REAL_TOPIC, SOURCE, Kind, read_mark

PAGE_TICKETS = 4096
COLUMNS = 5
ROW_BYTES = 8 * COLUMNS
MIN_KEPT_CHANGES = 4096
KEPT_CHANGES_SHARE = 8  # With more changes than this part of the rows, the table is saved whole.

_TICKET, _DUE, _OFFSET, _SHAPE, _TOPIC = range(COLUMNS)
_KINDS = tuple(Kind)
_KIND_BITS = 8  # A shape is the record's size, and below it the kind. Of a row that has gone, it is 0.
_KIND_MASK = 2**_KIND_BITS - 1
_NEVER = 2**63 - 1
_PARKED, _SOURCE = (b"%b\x01" % name.encode() for name in (PARKED, SOURCE))
_REAL_TOPIC_MARKER = b"\x02%b\x01" % REAL_TOPIC.encode()

Cells = NDArray[np.int64]


class Row(NamedTuple):
    ticket: int
    due_ms: int
    log_offset: int
    size: int
    kind: Kind
    topic_code: int


class UnsavedRows(NamedTuple):
    is_whole: bool  # Or else the rows are changes, which follow those that were saved before.
    runs: list["array[int]"]


@lru_cache(maxsize=1024)
def topic_code(topic: bytes) -> int:
    """Wide enough to stand for the name."""
    return int.from_bytes(blake2b(topic, digest_size=8).digest(), signed=True)


class _Page:
    __slots__ = ("cells", "earliest_ms", "lent")

    def __init__(self) -> None:
        self.cells = array("q")
        self.earliest_ms = _NEVER  # No row is due before this.
        self.lent = False  # A checkpoint may be reading `cells`.

    def find(self, ticket: int) -> tuple[int, bool]:
        """Where the ticket's row belongs, and whether it is there."""
        cells = self.cells
        at = COLUMNS * bisect_left(range(0, len(cells), COLUMNS), ticket, key=cells.__getitem__)
        return at, at < len(cells) and cells[at] == ticket

    def own_cells(self) -> "array[int]":
        if self.lent:
            self.cells, self.lent = self.cells[:], False
        return self.cells

    def rows(self) -> Cells:
        """A view, which must be gone before the page changes."""
        return np.frombuffer(self.cells, np.int64).reshape(-1, COLUMNS)


class ParkedTable:
    def __init__(self) -> None:
        self._pages: dict[int, _Page] = {}
        self._by_topic: Counter[int] = Counter()
        self._changes: array[int] | None = array("q")  # Since the last save. None: too many to keep.
        self._saved_changes = 0
        self._count = 0
        self.counts = [0] * len(Kind)
        self.size_bytes = 0  # Of the pending records.
        self.on_parked: Callable[[int, int], None] = lambda due_ms, ticket: None

    def __len__(self) -> int:
        return self._count

    def count_for(self, topic: str) -> int:
        return self._by_topic[topic_code(topic.encode())]

    def get(self, ticket: int) -> Row | None:
        if page := self._pages.get(ticket // PAGE_TICKETS):
            at, found = page.find(ticket)
            if found:
                _, due_ms, log_offset, shape, topic = page.cells[at : at + COLUMNS]
                return Row(ticket, due_ms, log_offset, shape >> _KIND_BITS, _KINDS[shape & _KIND_MASK], topic)
        return None

    # What reput does

    def apply(self, properties: bytes, log_offset: int, size: int) -> None:
        """Take a record that `is_marked`."""
        first = properties[: properties.find(b"\x02")]
        if first.startswith(_PARKED):
            ticket, kind, due_ms = read_mark(first[len(_PARKED) :].decode())
            topic = topic_code(property_value(properties, _REAL_TOPIC_MARKER))
            self._change(array("q", (ticket, due_ms, log_offset, size << _KIND_BITS | kind, topic)))
            self.on_parked(due_ms, ticket)
        elif first.startswith(_SOURCE):
            self._change(array("q", (int(first[len(_SOURCE) :]), 0, 0, 0, 0)))

    def drop_topic(self, topic: str) -> None:
        """What waited for a topic goes with it, and never reaches a new one of the same name."""
        if not self.count_for(topic):
            return
        code = topic_code(topic.encode())
        for number, page in list(self._pages.items()):
            rows = page.rows()
            if (goes := rows[:, _TOPIC] == code).any():
                self._tally_rows(rows[goes], -1)
                page.cells = array("q", rows[~goes].tobytes())
                if not page.cells:
                    del self._pages[number]
        self._changes = None

    # What a master asks

    def due_by(self, time_ms: int, limit: int) -> list[tuple[int, int]]:
        """The due times and tickets of the earliest rows up to that time, in order."""
        found: list[Cells] = []
        count = 0
        for number in sorted(n for n, page in self._pages.items() if page.earliest_ms <= time_ms):
            page = self._pages[number]
            if page.earliest_ms > time_ms:
                continue
            rows = page.rows()
            page.earliest_ms = int(rows[:, _DUE].min())
            found.append(rows[rows[:, _DUE] <= time_ms, : _DUE + 1])
            if (count := count + len(found[-1])) >= 2 * limit:
                found, count = [_earliest(found, limit)], limit
                time_ms = int(found[0][-1, _DUE]) - 1  # Later tickets lose a tie.
        if not found:
            return []
        rows = _earliest(found, limit)
        return list(zip(rows[:, _DUE].tolist(), rows[:, _TICKET].tolist(), strict=True))

    def postpone(self, ticket: int, due_ms: int) -> None:
        """Look at it again later. This is one replica's hint, and the record keeps the true time."""
        if page := self._pages.get(ticket // PAGE_TICKETS):
            at, found = page.find(ticket)
            if found and due_ms > page.cells[at + _DUE]:
                page.own_cells()[at + _DUE] = due_ms
                self.on_parked(due_ms, ticket)

    def tickets(self, below_offset: int = _NEVER) -> Iterator[list[int]]:
        """Of the records before a log offset, a page at a time. The table may change in between."""
        for number in sorted(self._pages):
            if (page := self._pages.get(number)) and (tickets := _tickets_below(page.rows(), below_offset)):
                yield tickets

    def bytes_by_segment(self, segment_size_bytes: int, below_offset: int) -> Counter[int]:
        """How much is pending in each segment before a log offset, by the segment's end."""
        found: Counter[int] = Counter()
        for page in self._pages.values():
            rows = page.rows()
            if (is_below := rows[:, _OFFSET] < below_offset).any():
                segments = rows[:, _OFFSET][is_below] // segment_size_bytes
                first = int(segments.min())
                sizes = np.bincount(segments - first, rows[:, _SHAPE][is_below] >> _KIND_BITS)
                for number in np.flatnonzero(sizes).tolist():
                    found[(first + number + 1) * segment_size_bytes] += int(sizes[number])
        return found

    # What a checkpoint keeps

    def take_unsaved(self, *, whole: bool) -> UnsavedRows:
        """Nothing changes the runs afterwards, so a worker may write them."""
        changes, self._changes = self._changes, array("q")
        if changes is not None and not whole:
            self._saved_changes += len(changes) // COLUMNS
            return UnsavedRows(False, [changes] if changes else [])
        self._saved_changes = 0
        for page in self._pages.values():
            page.lent = True
        return UnsavedRows(True, [self._pages[number].cells for number in sorted(self._pages)])

    def load_rows(self, data: bytes) -> None:
        """Rows in the order of their tickets, behind those that are loaded."""
        rows = np.frombuffer(data, np.int64).reshape(-1, COLUMNS)
        for run in np.split(rows, np.flatnonzero(np.diff(rows[:, _TICKET] // PAGE_TICKETS)) + 1):
            page = self._pages.setdefault(int(run[0, _TICKET]) // PAGE_TICKETS, _Page())
            page.cells.frombytes(run.tobytes())
            page.earliest_ms = min(page.earliest_ms, int(run[:, _DUE].min()))
        self._tally_rows(rows, 1)

    def load_changes(self, data: bytes) -> None:
        cells = array("q", data)
        for at in range(0, len(cells), COLUMNS):
            self._set(cells[at : at + COLUMNS])
        self._saved_changes += len(cells) // COLUMNS

    def _change(self, row: "array[int]") -> None:
        self._set(row)
        if (changes := self._changes) is not None:
            changes += row
            most = max(MIN_KEPT_CHANGES, self._count // KEPT_CHANGES_SHARE)
            if self._saved_changes + len(changes) // COLUMNS > most:
                self._changes = None

    def _set(self, row: "array[int]") -> None:
        """Add, replace or remove. A replica in mid-history meets the end of waits that it never saw begin."""
        number = row[_TICKET] // PAGE_TICKETS
        page = self._pages.get(number) or self._pages.setdefault(number, _Page())
        at, found = page.find(row[_TICKET])
        cells = page.own_cells()
        if found:
            self._tally(cells[at + _SHAPE], cells[at + _TOPIC], -1)
        if row[_SHAPE]:
            cells[at : at + COLUMNS * found] = row
            page.earliest_ms = min(page.earliest_ms, row[_DUE])
            self._tally(row[_SHAPE], row[_TOPIC], 1)
        else:
            del cells[at : at + COLUMNS * found]
            if not cells:
                del self._pages[number]

    def _tally(self, shape: int, topic: int, step: int) -> None:
        self._count += step
        self.counts[shape & _KIND_MASK] += step
        self.size_bytes += step * (shape >> _KIND_BITS)
        self._tally_topic(topic, step)

    def _tally_rows(self, rows: Cells, step: int) -> None:
        self._count += step * len(rows)
        for kind, count in enumerate(np.bincount(rows[:, _SHAPE] & _KIND_MASK).tolist()):
            self.counts[kind] += step * count
        self.size_bytes += step * int((rows[:, _SHAPE] >> _KIND_BITS).sum())
        topics, counts = np.unique(rows[:, _TOPIC], return_counts=True)
        for topic, count in zip(topics.tolist(), counts.tolist(), strict=True):
            self._tally_topic(topic, step * count)

    def _tally_topic(self, topic: int, step: int) -> None:
        self._by_topic[topic] += step
        if not self._by_topic[topic]:
            del self._by_topic[topic]


def _earliest(found: list[Cells], limit: int) -> Cells:
    """Rows of one due time come in the order of their tickets, and stay so."""
    rows = np.concatenate(found)
    return rows[np.argsort(rows[:, _DUE], kind="stable")[:limit]]


def _tickets_below(rows: Cells, log_offset: int) -> list[int]:
    tickets: list[int] = rows[rows[:, _OFFSET] < log_offset, _TICKET].tolist()
    return tickets
