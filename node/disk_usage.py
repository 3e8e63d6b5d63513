"""How full the data directory's disk is, for people. The store makes its own checks."""

import asyncio
from contextlib import closing, suppress
from pathlib import Path

from kerolox.node.broker.counters import Counters
from kerolox.store.host import Host

INTERVAL_S = 2.0


class DiskGauge:
    def __init__(self, path: Path, host: Host, counters: Counters) -> None:
        self._counters = counters
        self.free_bytes: int | None = None
        self.total_bytes: int | None = None
        self._path = path
        self._host = host

    async def run(self) -> None:
        disk, path = self._host.disk, self._path
        with closing(self._host.new_worker("disk-gauge")) as worker:
            while True:
                with suppress(OSError):
                    sizes = await worker.run(lambda: (disk.free_bytes(path), disk.total_bytes(path)))
                    self.free_bytes, self.total_bytes = sizes
                    self._counters.disk_used_share = 1 - sizes[0] / max(1, sizes[1])
                await asyncio.sleep(INTERVAL_S)
