"""Which mastership wrote which part of a log, and where two logs part.

Invariant: an epoch has one master, which only appends. So two logs that share an epoch
are identical up to the smaller of their ends in it.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Epoch(NamedTuple):
    number: int
    start: int  # It ends where the next one starts. Empty epochs are normal.


@dataclass(frozen=True)
class LogShape:
    start: int
    end: int
    # A slave copies its master's whole list before the data, so the last entries may lie ahead of its log.
    epochs: tuple[Epoch, ...]

    @property
    def last_epoch(self) -> int:
        """The newest epoch that this log has reached, or 0."""
        return self.epoch_at(self.end)

    def epoch_at(self, offset: int) -> int:
        return next((epoch.number for epoch in reversed(self.epochs) if epoch.start <= offset), 0)

    def epoch_ends(self) -> dict[Epoch, int]:
        reached = [epoch for epoch in self.epochs if epoch.start <= self.end]
        ends = [*(epoch.start for epoch in reached), self.end][1:]
        return dict(zip(reached, ends, strict=True))

    def with_new_epoch(self, number: int) -> tuple[Epoch, ...]:
        """The list that a new master writes. It forgets the epochs that retention has passed."""
        kept = [epoch for epoch, end in self.epoch_ends().items() if end >= self.start]
        return (*kept, Epoch(number, self.end if kept else self.start))


@dataclass(frozen=True)
class Resume:
    """Cut the log here, which may be its end, and copy from here on."""

    offset: int


@dataclass(frozen=True)
class Reseed:
    """Drop the log, and copy the master's from its start."""

    offset: int


@dataclass(frozen=True)
class Diverged:
    """Following this master would cut confirmed records, from this offset on."""

    offset: int


@dataclass(frozen=True)
class Discard:
    """A forced election gave up the records from this offset on. Set them aside, confirmed or not."""

    offset: int
    reseed: bool  # What lies before them is of no use either.


def plan_discard(own: LogShape, master: LogShape, forced_epoch: int) -> Discard | None:
    """Only a log that has not followed any master since the forced election may lose confirmed records."""
    if own.epochs:
        is_older = own.epochs[-1].number < forced_epoch
    else:  # Then nothing shows how much of it is shared.
        is_older = bool(forced_epoch) and any(epoch.number <= forced_epoch for epoch in master.epochs)
    cut = max(own.start, shared_end(own, master))
    if not is_older or cut >= own.end:
        return None
    # A log that retention has trimmed further than the master's may have its only snapshot past the cut.
    return Discard(cut, reseed=not own.start <= master.start < cut)


def shared_end(own: LogShape, master: LogShape) -> int:
    """The smaller end of the newest epoch that both logs share, or 0."""
    master_ends = master.epoch_ends()
    for epoch, own_end in reversed(own.epoch_ends().items()):
        if epoch in master_ends:
            return min(own_end, master_ends[epoch])
    return 0


def plan_alignment(own: LogShape, confirmed: int, master: LogShape) -> Resume | Reseed | Diverged:
    """Decide how a slave makes its log a prefix of its master's."""
    if own.start == own.end:
        return Resume(own.end) if own.start == master.start else Reseed(master.start)
    # The confirm offset that a slave knows trails the real one, so a cut there can drop acknowledged records.
    # Only a log that has lost its epochs must fall back on it, and it is not elected until it has caught up.
    cut = shared_end(own, master) if own.epochs else min(confirmed, master.end)
    if confirmed > max(cut, master.start):
        return Diverged(cut)
    if cut < max(own.start, master.start):
        return Reseed(master.start)
    return Resume(cut)
