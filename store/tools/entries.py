"""Work out from records what the queue files should hold, for comparing or writing. No I/O."""

from collections.abc import Iterable, Mapping

from kerolox.store.views.queue_entries import ENTRY
from kerolox.store.views.queue_files import Run
from kerolox.store.views.scan import QueueKey, Scan

MAX_WAITING_ENTRIES = 2**19


class Entries:
    """Unlike reput it goes on past a break in a queue, and leaves out the earlier lives of a topic."""

    def __init__(self, dropped_at: Mapping[str, int]) -> None:
        self._dropped_at = dropped_at
        self._open: dict[QueueKey, bytearray] = {}
        self._begun: set[QueueKey] = set()
        self._runs: list[Run] = []
        self._waiting = 0
        self.next_offsets: dict[QueueKey, int] = {}
        self.breaks: list[tuple[int, QueueKey, int, int]] = []  # Log offset, queue, expected and found.

    @property
    def is_full(self) -> bool:
        return self._waiting >= MAX_WAITING_ENTRIES

    def add(self, scans: Iterable[Scan]) -> None:
        for new in (new for scan in scans for new in scan.queues):
            if new.log_offset >= self._dropped_at.get(new.key[0], 0):
                if (expected := self.next_offsets.get(new.key, new.first)) != new.first:
                    self.breaks.append((new.log_offset, new.key, expected, new.first))
                    self._close_run(new.key)
                self._open.setdefault(new.key, bytearray()).extend(new.entries)
                self.next_offsets[new.key] = new.end
                self._waiting += new.end - new.first

    def take_runs(self) -> list[Run]:
        for key in list(self._open):
            self._close_run(key)
        runs, self._runs, self._waiting = self._runs, [], 0
        return runs

    def _close_run(self, key: QueueKey) -> None:
        if entries := self._open.pop(key, None):
            first = self.next_offsets[key] - len(entries) // ENTRY.size
            self._runs.append(Run(key, first, bytes(entries), key not in self._begun))
            self._begun.add(key)
