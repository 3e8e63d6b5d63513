"""The gate that every write passes, and the answers that wait for their records.

Invariant: a write is either refused before it is staged, or answered with success once its record
is safe, or answered with *unknown*. Nothing that was staged is ever called *not stored*.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from kerolox.node.broker.call import ANSWER_WITHIN_S, Call
from kerolox.node.broker.counters import Figures
from kerolox.node.broker.errors import NotYet, Refusal, unknown_outcome
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.frames import ONE_WAY
from kerolox.replication.ha.master import Master, Obstacle
from kerolox.store import Change, DiskFull, State, Writer

MAX_UNCONFIRMED_BYTES = 32 * 1024 * 1024
MAX_WAITING_ANSWERS = 65_536


class Waiter(Protocol):
    """A call, or a run of them."""

    deadline: float

    def answer(self, fields: dict[str, str] | None = None, body: bytes = b"") -> None: ...

    def refuse(self, refusal: Refusal) -> None: ...


class WaitingAnswers:
    """In log order, so that releasing them costs nothing but the answers."""

    def __init__(self) -> None:
        self.entries: deque[tuple[int, Waiter, dict[str, str] | None, bytes]] = deque()
        self.unlisted = 0  # Messages with no entry of their own: one-way ones, and all but one of a batch.

    def add(self, end: int, call: Call, fields: dict[str, str] | None = None, body: bytes = b"") -> None:
        if not call.request.flag & ONE_WAY:
            call.shed()
            self.entries.append((end, call, fields, body))
        else:
            self.unlisted += 1

    def add_run(self, end: int, run: Waiter, messages: int) -> None:
        self.entries.append((end, run, None, b""))
        self.unlisted += messages - 1

    def release(self, safe_offset: int) -> None:
        entries = self.entries
        while entries and entries[0][0] <= safe_offset:
            _, call, fields, body = entries.popleft()
            call.answer(fields, body)

    def abandon(self, due: float, refusal: Refusal) -> None:
        overdue = [call for _, call, _, _ in self.entries if call.deadline <= due]
        if overdue:
            self.entries = deque(entry for entry in self.entries if entry[1].deadline > due)
        for call in overdue:
            call.refuse(refusal)


class Appender:
    def __init__(self, master: Master, figures: Figures) -> None:
        self._master = master
        self._figures = figures
        self._counted_to = master.store.log_end
        self._loop = asyncio.get_running_loop()
        self.sends = WaitingAnswers()  # An async setting answers these early.
        self._changes = WaitingAnswers()  # These always wait for confirmation.

    def state(self) -> State:
        """The tables at the log's end, which a new master knows only once it has confirmed its log."""
        return (self._master.writer or self.writer()).state

    def known_state(self) -> State:
        """The same, or while the master takes over, the tables that it knows to be confirmed."""
        return (self._master.writer or self._master.store).state

    def writer(self) -> Writer:
        master = self._master
        if master.obstacle or master.writer is None:
            raise refusal_for(master.obstacle)
        if master.writer.closed:
            raise NotYet("no_master", "this node is no longer the master", "Retry in a moment")
        backlog_bytes = master.writer.end - master.store.dispatched
        if backlog_bytes > MAX_UNCONFIRMED_BYTES or len(self.sends.entries) >= MAX_WAITING_ANSWERS:
            raise NotYet(
                "overloaded", "messages arrive faster than the disks can take them", "Send more slowly"
            )
        return master.writer

    def change(self, changes: Sequence[Change], call: Call | None = None, body: bytes = b"") -> None:
        """Stage changes to the tables, and answer the call once they are confirmed."""
        writer = self.writer()
        self.check_room()
        try:
            writer.stage_changes(changes)
        except DiskFull:
            raise disk_full("the master") from None
        if call:
            self._changes.add(writer.end, call, body=body)

    def check_room(self) -> None:
        """Before a write that `when_confirmed` is to answer."""
        if len(self._changes.entries) >= MAX_WAITING_ANSWERS:
            raise NotYet("overloaded", "changes arrive faster than the disks can take them", "Send fewer")

    def when_confirmed(self, call: Call, fields: dict[str, str] | None = None, body: bytes = b"") -> None:
        """Answer once all that has been staged is confirmed, whatever the async settings."""
        if writer := self._master.writer:
            self._changes.add(writer.end, call, fields, body)

    def release(self) -> None:
        self._release_sends(self._master.answerable())
        self._changes.release(self._master.store.dispatched)

    def expire(self, now: float) -> None:
        if self.sends.entries or self._changes.entries:
            why = self._master.tracker.shortfall() or "a disk or a replica is slow"
            self._abandon(
                now, unknown_outcome("not_confirmed", f"the write was not confirmed in time: {why}")
            )

    def close(self) -> None:
        cause = "the master changed before the write was confirmed"
        self._abandon(float("inf"), unknown_outcome("master_changed", cause))

    def _release_sends(self, safe_offset: int) -> None:
        sends, figures = self.sends, self._figures
        waiting = len(sends.entries)
        if waiting and sends.entries[0][0] <= safe_offset:
            figures.note_latency(self._loop.time() - sends.entries[0][1].deadline + ANSWER_WITHIN_S)
            sends.release(safe_offset)
        if safe_offset > self._counted_to:
            figures.sent_bytes += safe_offset - self._counted_to
            self._counted_to = safe_offset
        figures.sent_messages += waiting - len(sends.entries) + sends.unlisted
        sends.unlisted = 0

    def _abandon(self, due: float, refusal: Refusal) -> None:
        self.sends.abandon(due, refusal)
        self._changes.abandon(due, refusal)


def refusal_for(obstacle: Obstacle | None) -> Refusal:
    if obstacle is None:
        raise RuntimeError("a master without a writer must name an obstacle")
    if obstacle.passing:
        return NotYet(obstacle.error, obstacle.cause, obstacle.remedy)
    return Refusal(ResponseCode.SERVICE_NOT_AVAILABLE, obstacle.error, obstacle.cause, obstacle.remedy)


def disk_full(whose: str) -> Refusal:
    remedy = "Free some space or shorten the retention; sends then resume by themselves"
    return Refusal(
        ResponseCode.SERVICE_NOT_AVAILABLE, "disk_full", f"the disk of {whose} is nearly full", remedy
    )
