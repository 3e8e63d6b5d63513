"""Begin anew the wait of each retry that was set while the clock was ahead, once that is corrected.

No retry waits longer than the last delay level, so one that is due later than that is stranded.
"""

import asyncio
from contextlib import suppress

from kerolox.node.broker.due_times import Due
from kerolox.node.broker.errors import Refusal
from kerolox.node.broker.pace import Pace
from kerolox.node.broker.scheduler import Scheduler
from kerolox.protocol.limits import DELAY_LEVELS_S
from kerolox.store import StoreError
from kerolox.store.log.parked_records import Kind
from kerolox.store.log.tables import CLOCK_STEPS
from kerolox.store.log.writer import MAX_CLOCK_LAG_MS
from kerolox.store.parking import POLL_S

INTERVAL_S = 1.0
LONGEST_WAIT_MS = 1000 * DELAY_LEVELS_S[-1]


async def rescue_retries(scheduler: Scheduler) -> None:
    seen = scheduler.store.log_start
    while True:
        await asyncio.sleep(INTERVAL_S)
        step = max(map(int, scheduler.store.state.table(CLOCK_STEPS)), default=0)
        if step > seen:
            with suppress(Refusal, StoreError):  # The next round goes on.
                await _rescue(scheduler)
                seen = step


async def _rescue(scheduler: Scheduler) -> None:
    table, pace = scheduler.store.parked, Pace()
    for tickets in table.tickets():
        latest_ms = scheduler.now_ms() + LONGEST_WAIT_MS + MAX_CLOCK_LAG_MS
        for row in map(table.get, tickets):
            if row and row.kind is Kind.RETRY and row.due_ms > latest_ms:
                while scheduler.parking().is_paused:  # A hand-over waits for the log to stand still.
                    await asyncio.sleep(POLL_S)
                if parked := await scheduler.open(row.ticket):
                    wait_ms = min(parked.due_ms - parked.record.store_ms, LONGEST_WAIT_MS)
                    scheduler.park_again(parked, parked.message, Due(row.kind, scheduler.now_ms() + wait_ms))
        await pace.step(len(tickets))
