"""The store's threads. They are apart so that a group commit never waits behind other work."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from kerolox.store.host import Host

READER_THREADS = 4

T = TypeVar("T")


class Workers:
    def __init__(self, host: Host) -> None:
        self.sync = host.new_worker("store-sync")  # The group commit alone.
        self.log = host.new_worker("store-log")  # Allocation, marks, cuts and repairs, which need one order.
        self.queues = host.new_worker("store-queues")  # Queue files and checkpoints.
        self.index = host.new_worker("store-index")
        self.stream = host.new_worker("store-stream")  # Reads for replicas and reput, behind no client's.
        self._readers = [host.new_worker(f"store-read-{number}") for number in range(READER_THREADS)]
        # For each reader. Each count has one thread that changes it.
        self._given, self._finished = [0] * READER_THREADS, [0] * READER_THREADS
        self._all = (self.sync, self.log, self.queues, self.index, self.stream, *self._readers)

    def read(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """Run a cold read on the reader that has the least to do."""
        number = min(range(READER_THREADS), key=lambda each: self._given[each] - self._finished[each])
        self._given[number] += 1

        def counted() -> T:
            try:
                return job()
            finally:
                self._finished[number] += 1

        return self._readers[number].run(counted)

    async def drain(self) -> None:
        """Wait for every job given so far, those of cancelled callers too."""
        for job in [worker.run(lambda: None) for worker in self._all]:
            await job

    def close(self) -> None:
        for worker in self._all:
            worker.close()
