"""The backlog that pulls read: a topic of its own, stored the same way on any broker."""

import math
import os
from collections.abc import Sequence

from benchmarks.broker import Broker, create_topic, queue_ends
from benchmarks.load import BATCHES, PULLS, LoadGenerator, Pulls, Sends, Shape
from benchmarks.report import MIB, progress

TOPIC = "backlog"
MESSAGES = PULLS.messages._replace(topics=(TOPIC,))
RECORD_BYTES = 1230  # About what either broker stores for a message of 1 KiB.
SMALL_SHARE = 1 / 8  # Of the comparison's backlog, for sections that store a new one for each row.

_FILLING = Shape("fill", "", 4, 8)
_MAX_TURN_MESSAGES = 1_000_000
_MAX_PASSES = 3


def fill(generator: LoadGenerator, broker: Broker, topic: str, count: int) -> None:
    """Send batches until the topic holds about this many messages."""
    progress(f"storing {count:,} messages on {broker.name}")
    messages = BATCHES.messages._replace(topics=(topic,))
    create_topic(broker.master, topic, access=broker.access)
    while (missing := count - sum(queue_ends(broker.master, topic, access=broker.access))) > 0:
        requests = math.ceil(min(missing, _MAX_TURN_MESSAGES) / messages.batch)
        generator.run_requests(broker, _FILLING, Sends(broker, messages), requests)


def store(generator: LoadGenerator, broker: Broker, gib: float) -> None:
    fill(generator, broker, TOPIC, math.ceil(gib * 2**30 / RECORD_BYTES))


def bring_into_cache(generator: LoadGenerator, brokers: Sequence[Broker]) -> list[Pulls]:
    """Pull every backlog until that takes nothing from the disk. Returns their readers, at offset 0.

    The slaves' copies were written as lately as the masters', and may have pushed those out.
    """
    os.sync()
    readers = [Pulls(broker, MESSAGES) for broker in brokers]
    for _ in range(_MAX_PASSES):
        progress("reading the backlog through")
        before = sum(broker.bytes_read_from_disk() for broker in brokers)
        for broker, pulls in zip(brokers, readers, strict=True):
            generator.run_requests(broker, PULLS, pulls, len(pulls))
        if sum(broker.bytes_read_from_disk() for broker in brokers) - before < MIB:
            break
    return [Pulls(broker, MESSAGES) for broker in brokers]
