"""How old the log is, by a clock that nobody can set: the time for which its masters have been running.

Invariant: no age is ever overstated. The clock and its marks are tables, so the next master goes on from
the last reading that was confirmed. What has no mark, as after an import or an upgrade, gets one now.
"""

import asyncio
from collections.abc import Sequence

from kerolox.store.log.tables import Change, Clear, Delete, Put
from kerolox.store.log.writer import Writer
from kerolox.store.upkeep.expiry import aged_end

CLOCK, CLOCK_KEY = "age_clock", "reading"  # The reading, and the origin of the log that it was taken for.
MARKS = "age_marks"
MARKS_PER_RETENTION = 1024
STEPS_PER_RETENTION = 64
SAVES_PER_RETENTION = 8
MAX_STEP_MS = 60_000  # The most running time that a failover or a restart forgets.


class Ages:
    def __init__(self, writer: Writer, origin_id: str | None, retention_ms: int) -> None:
        self._writer = writer
        self._origin_id = origin_id
        self._retention_ms = retention_ms
        self._loop = asyncio.get_running_loop()
        self._began_at = self._loop.time()
        self._began_ms: int
        self._began_ms, marked_origin = writer.state.table(CLOCK).get(CLOCK_KEY, (0, origin_id))
        self._is_foreign = marked_origin != origin_id  # A salvaged or restored log starts ageing afresh.
        self._stepped_ms: int = self._began_ms
        self._saved_ms: int = self._began_ms

    def now_ms(self) -> int:
        return self._began_ms + int((self._loop.time() - self._began_at) * 1000)

    @property
    def step_is_due(self) -> bool:
        return self.now_ms() - self._stepped_ms >= min(MAX_STEP_MS, self._retention_ms / STEPS_PER_RETENTION)

    def aged_end(self, retention_ms: int) -> int:
        """The log offset before which every message is older than this."""
        return aged_end(self._marks().values(), self.now_ms() - retention_ms)

    def step(self, messages_end: int, *, is_awaited: bool, has_room: bool) -> None:
        """Mark new messages, and now and then save the reading, unless nothing waits for time to pass."""
        now_ms, marks, aged = self.now_ms(), self._marks(), self.aged_end(self._retention_ms)
        spent = [Delete(MARKS, key) for key, (offset, _) in marks.items() if offset < aged]
        is_ageing = aged < messages_end
        save_ms = min(MAX_STEP_MS, self._retention_ms / SAVES_PER_RETENTION) if is_ageing else MAX_STEP_MS
        if messages_end > max((offset for offset, _ in marks.values()), default=0):
            span_ms = max(1, self._retention_ms // MARKS_PER_RETENTION)
            self.stage([*spent, Put(MARKS, str(now_ms - now_ms % span_ms), [messages_end, now_ms])])
        elif has_room and (is_ageing or is_awaited) and now_ms - self._saved_ms >= save_ms:
            self.stage(spent)
        self._stepped_ms = now_ms

    def stage(self, changes: Sequence[Change]) -> None:
        """Behind the present reading, so that no table has a time which the next master has yet to reach."""
        now_ms = self.now_ms()
        reading = Put(CLOCK, CLOCK_KEY, [now_ms, self._origin_id])
        self._writer.stage_changes([*([Clear(MARKS)] if self._is_foreign else []), reading, *changes])
        self._is_foreign, self._saved_ms = False, now_ms

    def _marks(self) -> dict[str, list[int]]:
        return {} if self._is_foreign else dict(self._writer.state.table(MARKS))
