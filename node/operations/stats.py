"""A master's last ten minutes, as one sample a second. While the log stands still, no lag is counted."""

import asyncio
from collections import deque
from contextlib import suppress

from kerolox.node.broker.counters import Counters
from kerolox.node.broker.errors import Refusal
from kerolox.node.broker.pace import Pace
from kerolox.node.operations.context import Context
from kerolox.node.operations.lag import backlogs
from kerolox.node.operations.requests import ListSamples
from kerolox.node.operations.results import Sample, Samples

SAMPLE_S = 1.0
MAX_SAMPLES = 600
QUEUES_COUNTED_PER_S = 2000  # With more queues than this in all groups, lag is counted less often.


class Stats:
    def __init__(self, context: Context, counters: Counters) -> None:
        self._context = context
        self._known = context.known_groups
        self._counters = counters
        self._loop = asyncio.get_running_loop()
        self.recent: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._sampled_at, self._totals = self._loop.time(), self._read_totals()
        self._lag_messages = 0
        self._counted_to = -1  # The log's end at the last count of lag.

    async def samples(self, request: ListSamples, pace: Pace) -> Samples:
        return Samples([sample for sample in self.recent if sample.time_ms > request.since_ms])

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_counting_lag())
            while True:
                await asyncio.sleep(SAMPLE_S)
                self._sample()

    def _sample(self) -> None:
        if self._counted_to < 0:  # A new master must not show a lag of 0 for want of a count.
            return
        now, totals = self._loop.time(), self._read_totals()
        sent, delivered, size = (
            round((new - old) / (now - self._sampled_at), 1)
            for new, old in zip(totals, self._totals, strict=True)
        )
        self._sampled_at, self._totals = now, totals
        latencies_s = sorted(self._counters.recent_latencies_s)
        self._counters.recent_latencies_s.clear()
        p50, p99 = (
            round(1000 * latencies_s[int(share * len(latencies_s))], 1) if latencies_s else None
            for share in (0.5, 0.99)
        )
        time_ms = self._context.host.wall_ms()
        self.recent.append(Sample(time_ms, sent, delivered, size, p50, p99, self._lag_messages))

    async def _keep_counting_lag(self) -> None:
        queues = 0
        while True:
            await asyncio.sleep(max(SAMPLE_S, queues / QUEUES_COUNTED_PER_S))
            context, pace, log_end, total, queues = (
                self._context,
                Pace(),
                self._context.store.dispatched,
                0,
                0,
            )
            if log_end == self._counted_to:
                continue
            with suppress(Refusal):  # The tables are not known yet, or a topic has just gone.
                await self._known.load(pace)
                for group in self._known.names():
                    for topic in () if self._known.broadcasts(group) else self._known.topics(group):
                        queues += context.topic(topic)["readQueueNums"]
                        total += sum(each.messages for each in await backlogs(context, group, topic, pace))
                    queues += 4
                    await pace.step(10)
                self._lag_messages, self._counted_to = total, log_end

    def _read_totals(self) -> tuple[int, int, int]:
        return self._counters.sent_messages, self._counters.delivered_messages, self._counters.sent_bytes
