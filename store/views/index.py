"""The key index as the event loop sees it: a buffer in front of a worker that hashes and chains in bulk.

Invariant: unless `damage` is set, every dispatched record is in the buffer or was given to the
worker. Jobs run in order, so a search or a checkpoint that empties the buffer first sees them all.
"""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from kerolox.store.errors import StoreError
from kerolox.store.health import Health
from kerolox.store.host import Worker
from kerolox.store.views.index_file import DamagedIndex
from kerolox.store.views.index_files import Cursor, IndexFiles, Keyed, Query

MAX_BUFFERED_BYTES = 192 * 2**10  # Of properties. No one step of such a batch holds the GIL for long.
MAX_WAITING_BATCHES = 64  # Past this, reput waits.

T = TypeVar("T")


class Index:
    def __init__(self, files: IndexFiles, worker: Worker, health: Health) -> None:
        self._files = files
        self._worker = worker
        self._health = health
        self._buffer: list[Keyed] = []
        self._buffered_bytes = 0
        self._waiting_batches = 0
        self._broken: DamagedIndex | None = None  # The worker's own: once set, its jobs do nothing.
        self.damage: str | None = None  # Set from the finding of damage until the rebuild has caught up.
        self.life = 0  # Counts rebuilds, each of which voids the cursors.

    @property
    def congested(self) -> bool:
        return self._waiting_batches >= MAX_WAITING_BATCHES

    def add(self, records: list[Keyed], properties_bytes: int) -> None:
        if self.damage is None:
            self._buffer += records
            self._buffered_bytes += properties_bytes
            if self._buffered_bytes >= MAX_BUFFERED_BYTES:
                self._hand_over()

    async def drain(self) -> None:
        await self._worker.run(lambda: None)

    async def search(self, query: Query, cursor: Cursor | None) -> tuple[list[int], Cursor | None]:
        self._hand_over()
        try:
            return await self._run(lambda: self._files.search(query, cursor))
        except OSError as error:
            raise StoreError(f"cannot read the key index: {error}") from error

    def save(self, *, complete: bool) -> asyncio.Future[list[dict[str, Any]] | None]:
        """Sync all that is dispatched as of this call. Gives None while the index is damaged."""
        self._hand_over()
        usable = self.damage is None

        def save() -> list[dict[str, Any]] | None:
            try:
                return self._unless_broken(lambda: self._files.save(complete=complete)) if usable else None
            except DamagedIndex:
                return None

        return self._worker.run(save)

    async def begin_offset(self) -> int | None:
        """The log offset of the oldest entry, expired or not."""
        return await self._worker.run(self._files.begin_offset)

    async def expire(self, log_start: int) -> None:
        self._hand_over()
        await self._worker.run(lambda: self._files.expire(log_start))

    async def delete_expired(self) -> None:
        await self._worker.run(self._files.delete_expired)

    async def scrub(self) -> None:
        await self._run(self._files.scrub)

    async def begin_rebuild(self, damage: str) -> None:
        self.damage = damage
        self.life += 1
        self._buffer, self._buffered_bytes = [], 0

        def clear() -> None:
            self._files.clear()
            self._broken = None

        await self._worker.run(clear)

    def refill(self, records: list[Keyed]) -> asyncio.Future[None]:
        return self._run(lambda: self._files.add(records))

    def _hand_over(self) -> None:
        if records := self._buffer:
            self._buffer, self._buffered_bytes = [], 0
            self._waiting_batches += 1
            self._run(lambda: self._files.add(records)).add_done_callback(self._finish_batch)

    def _finish_batch(self, job: asyncio.Future[None]) -> None:
        self._waiting_batches -= 1
        error = job.exception()
        if error and not isinstance(error, DamagedIndex):  # The next search or scrub meets the damage too.
            self._health.fail("writing the index", error)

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
