"""Decide, on the master alone, which segments have expired.

Invariant: only whole, closed, dispatched segments go, only behind a snapshot, and only once no pending
message lies in them. The files are deleted when reput reaches the trim, so at the same place in the
log on every replica.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from math import inf

from kerolox.store.errors import DiskFull, RecordTooLarge, StoreError
from kerolox.store.log.space import Space
from kerolox.store.log.writer import Writer
from kerolox.store.parking import Parking
from kerolox.store.settings import StoreSettings
from kerolox.store.views.dispatch import Dispatcher
from kerolox.store.views.view import View

SLICE_OPERATIONS = 1024  # Of a snapshot, in one turn of the loop.

logger = logging.getLogger("kerolox.store")


def expired_end(closed_segments: Mapping[int, int], keep_from_offset: int, keep_from_ms: int) -> int:
    """The end of the last segment that must go. Each is given by its end and its last store time."""
    expired = 0
    for end, last_store_ms in closed_segments.items():
        if end > keep_from_offset and last_store_ms >= keep_from_ms:
            break
        expired = end
    return expired


def worth_clearing(pending_bytes: Mapping[int, int], ends: range, budget_bytes: float) -> int:
    """The last of these segment ends before which at most half of the log is pending, or 0.

    So copying never costs more than it frees, and a log that is mostly timers is not rewritten for ever.
    """
    best = total_bytes = 0
    for count, end in enumerate(ends, 1):
        total_bytes += pending_bytes.get(end, 0)
        if total_bytes <= min(count * ends.step / 2, budget_bytes):
            best = end
    return best


async def retain(
    writer: Writer,
    parking: Parking,
    dispatcher: Dispatcher,
    space: Space,
    settings: StoreSettings,
    wall_ms: Callable[[], int],
) -> None:
    """Runs until the writer is closed."""
    snapshot_end = -1
    while True:
        await asyncio.sleep(settings.retention_interval_ms / 1000)
        if writer.closed:
            return
        if dispatcher.offset < snapshot_end:
            continue
        keep_from_offset = 0
        # A snapshot alone must not set off the next, or a large one would repeat for ever.
        if settings.retention_bytes is not None and writer.end != snapshot_end:
            keep_from_offset = writer.end - settings.retention_bytes + settings.segment_size_bytes - 1
        log_start = expired_end(
            dispatcher.closed_segments, keep_from_offset, wall_ms() - settings.retention_ms
        )
        if log_start > dispatcher.trim_to and dispatcher.parked:
            log_start = await _clear(parking, dispatcher, space, settings.segment_size_bytes, log_start)
        if log_start > dispatcher.trim_to and not writer.closed:
            try:
                await stage_snapshot(writer, dispatcher.views, log_start, space)
                snapshot_end = writer.end
            except (DiskFull, RecordTooLarge) as error:
                logger.warning("Retention cannot write its snapshot yet: %s", error)


async def stage_snapshot(writer: Writer, views: Iterable[View], log_start: int, space: Space) -> None:
    """Restate every view, and then stage the trim. A snapshot that is cut short harms nothing.

    On a nearly full disk the rest goes at once or not at all, lest vain attempts use up the reserve.
    """
    operations = (operation for view in views for operation in view.restate(writer))
    while not writer.closed:
        batch = list(islice(operations, None if space.nearly_full else SLICE_OPERATIONS))
        if space.nearly_full or len(batch) < SLICE_OPERATIONS:
            writer.stage_snapshot(batch, log_start)
            return
        writer.stage_snapshot(batch, None)
        await asyncio.sleep(0)


async def _clear(parking: Parking, dispatcher: Dispatcher, space: Space, segment_bytes: int, end: int) -> int:
    """Carry pending messages out of the expired segments, and return how far those are now free of them."""
    table = dispatcher.parked
    ends = range(dispatcher.trim_to + segment_bytes, end + 1, segment_bytes)
    is_full = space.nearly_full  # The other half of the reserve is the snapshot's.
    budget_bytes = space.reserve_bytes / 2 if is_full else inf
    pending_bytes = table.bytes_by_segment(segment_bytes, end)
    if (target := worth_clearing(pending_bytes, ends, budget_bytes)) >= min(pending_bytes, default=inf):
        try:
            await parking.carry_forward(target, use_reserve=is_full)
        except StoreError as error:
            if not parking.closed:
                logger.warning("Retention cannot carry pending messages forward yet: %s", error)
        pending_bytes = table.bytes_by_segment(segment_bytes, end)
    return min(pending_bytes, default=end + segment_bytes) - segment_bytes
