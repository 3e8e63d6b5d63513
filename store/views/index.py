"""The key index as a view: a buffer of hashed keys, in front of a worker that chains and writes them.

Invariant: unless `damage` is set, every dispatched record is in the buffer or was given to the
worker. Jobs run in order, so a search or a checkpoint that empties the buffer first sees them all.
"""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from kerolox.store.disk import is_passing
from kerolox.store.errors import StoreError
from kerolox.store.health import Health
from kerolox.store.host import Worker
from kerolox.store.views.index_file import DamagedIndex
from kerolox.store.views.index_files import Cursor, IndexFiles, Query
from kerolox.store.views.scan import Scan
from kerolox.store.views.view import Save, View

MAX_BUFFERED_BYTES = 256 * 2**10
MAX_WAITING_BATCHES = 64  # Past this, reput waits.

T = TypeVar("T")


class Index(View):
    name = "index"

    def __init__(self, files: IndexFiles, is_on: bool, worker: Worker, health: Health) -> None:
        self._files = files
        self._worker = worker
        self._health = health
        self.is_on = is_on  # Otherwise scans bring no keys.
        self._buffer = bytearray()
        self._waiting_batches = 0
        self._has_lost_keys = False
        self._broken: DamagedIndex | None = None  # The worker's own: once set, its jobs do nothing.
        self.damage: str | None = None  # Set from the finding of damage until the rebuild has caught up.
        self.life = 0  # Counts rebuilds, each of which voids the cursors.

    @property
    def congested(self) -> bool:
        return self._waiting_batches >= MAX_WAITING_BATCHES

    def fault_in(self, saved: Any) -> str | None:
        if not self.is_on:
            return None
        return "the index was switched off or being rebuilt" if saved is None else self._files.fault_in(saved)

    def load(self, saved: Any) -> None:
        self._files.load(saved if self.is_on else ())

    def reset(self) -> None:
        self._files.load(())

    def apply(self, scan: Scan) -> None:
        if self.damage is None:
            self._buffer += scan.keys
            if len(self._buffer) >= MAX_BUFFERED_BYTES:
                self._hand_over()

    def checkpoint(self, *, complete: bool) -> Save:
        """The job is given at once, so that it covers no later key. It gives None for an unusable index."""
        self._hand_over()
        usable = self.is_on and self.damage is None

        def save() -> list[dict[str, Any]] | None:
            try:
                return self._unless_broken(lambda: self._files.save(complete=complete)) if usable else None
            except DamagedIndex:
                return None

        job = self._worker.run(save)
        job.add_done_callback(self._finish_save)
        return lambda: job

    async def trim(self, log_start: int) -> Callable[[], object]:
        self._hand_over()
        return lambda: self._worker.run(lambda: self._files.expire(log_start))

    async def prune(self) -> None:
        await self._worker.run(self._files.delete_expired)

    async def drain(self) -> None:
        await self._worker.run(lambda: None)

    async def search(self, query: Query, cursor: Cursor | None) -> tuple[list[int], Cursor | None]:
        self._hand_over()
        try:
            found = await self._run(lambda: self._files.search(query, cursor))
        except OSError as error:
            raise StoreError(f"cannot read the key index: {error}") from error
        if self._has_lost_keys:  # It would call a message missing.
            self._health.check()
        return found

    async def begin_offset(self) -> int | None:
        """The log offset of the oldest entry, expired or not."""
        return await self._worker.run(self._files.begin_offset)

    async def scrub(self) -> None:
        await self._run(self._files.scrub)

    async def begin_rebuild(self, damage: str) -> None:
        self.damage = damage
        self.life += 1
        self._buffer.clear()

        def clear() -> None:
            self._files.expire(2**63)
            self._files.delete_expired()
            self._broken = None

        await self._worker.run(clear)

    def refill(self, keys: bytes) -> asyncio.Future[None]:
        return self._run(lambda: self._files.add(keys))

    def _hand_over(self) -> None:
        if keys := bytes(self._buffer):
            self._buffer.clear()
            self._waiting_batches += 1
            self._run(lambda: self._files.add(keys)).add_done_callback(self._finish_batch)

    def _finish_batch(self, job: asyncio.Future[None]) -> None:
        self._waiting_batches -= 1
        error = job.exception()
        if error and not isinstance(error, DamagedIndex):  # The next search or scrub meets the damage too.
            self._has_lost_keys = True
            self._health.fail("writing the index", error)

    def _finish_save(self, job: asyncio.Future[Any]) -> None:
        """A failed fsync of the index counts even if the checkpoint gave up before it."""
        error = None if job.cancelled() else job.exception()
        if error and not is_passing(error):
            self._health.fail("saving the index", error)

    def _run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        return self._worker.run(lambda: self._unless_broken(job))

    def _unless_broken(self, job: Callable[[], T]) -> T:
        if self._broken:
            raise DamagedIndex(str(self._broken))
        try:
            return job()
        except DamagedIndex as error:
            self._broken = error
            raise
