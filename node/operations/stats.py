"""A master's last ten minutes, as one sample a second. While the log stands still, no lag is counted."""

import asyncio
from collections import deque

from kerolox.node.broker.counters import Figures
from kerolox.node.operations.context import Context
from kerolox.node.operations.known_groups import Roster
from kerolox.node.operations.lag import backlogs
from kerolox.node.operations.paging import Pace
from kerolox.node.operations.requests import ListSamples
from kerolox.node.operations.results import Sample, Samples

MAX_SAMPLES = 600
QUEUES_COUNTED_PER_S = 2000  # With more queues than this in all groups, lag is counted less often.


class Stats:
    def __init__(self, context: Context, roster: Roster, figures: Figures) -> None:
        self._context = context
        self._roster = roster
        self._figures = figures
        self._loop = asyncio.get_running_loop()
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._sampled_at, self._totals = self._loop.time(), self._read_totals()
        self._lag_messages = 0
        self._counted_to = -1  # The log's end at the last count of lag.
        self._count_at = 0.0

    async def samples(self, question: ListSamples, pace: Pace) -> Samples:
        return Samples([sample for sample in self._samples if sample.time_ms > question.since_ms])

    def sample(self) -> None:
        if self._counted_to < 0:  # A new master must not show a lag of 0 for want of a count.
            return
        now, totals = self._loop.time(), self._read_totals()
        sent, delivered, size = (
            round((new - old) / (now - self._sampled_at), 1)
            for new, old in zip(totals, self._totals, strict=True)
        )
        self._sampled_at, self._totals = now, totals
        latencies_s = sorted(self._figures.recent_latencies_s)
        self._figures.recent_latencies_s.clear()
        p50, p99 = (
            round(1000 * latencies_s[int(share * len(latencies_s))], 1) if latencies_s else None
            for share in (0.5, 0.99)
        )
        time_ms = self._context.host.wall_ms()
        self._samples.append(Sample(time_ms, sent, delivered, size, p50, p99, self._lag_messages))

    @property
    def lag_is_stale(self) -> bool:
        return self._context.store.dispatched != self._counted_to and self._loop.time() >= self._count_at

    async def count_lag(self) -> None:
        context, roster, pace = self._context, self._roster, Pace()
        log_end, total, queues = context.store.dispatched, 0, 0
        self._count_at = float("inf")
        try:
            await roster.load(pace)
            for group in roster.names():
                habit = roster.habit(group)
                for topic in () if habit and habit["broadcasting"] else roster.topics(group):
                    queues += context.topic(topic)["readQueueNums"]
                    total += sum(each.messages for each in await backlogs(context, group, topic, pace))
                queues += 4
                await pace.step(10)
            self._lag_messages, self._counted_to = total, log_end
        finally:
            self._count_at = self._loop.time() + queues / QUEUES_COUNTED_PER_S

    def _read_totals(self) -> tuple[int, int, int]:
        return self._figures.sent_messages, self._figures.delivered_messages, self._figures.sent_bytes
