"""Save what is derived from the log as of one offset, and carry out the trims that reput reaches.

Invariants, each kept by the order of the steps:
- The confirmed mark is saved before any queue file changes. So recovery replays at least as
  far as the files have got, and repeats any drop that spoiled the older checkpoint's files.
- A checkpoint is written after the queue, index and parked data that it covers.
- Expired files are deleted after a checkpoint that no longer needs them, or, on a disk too
  full for one, after the mark that makes recovery distrust the old checkpoint.
"""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from kerolox.store.disk import Disk, is_passing
from kerolox.store.health import Health
from kerolox.store.host import Worker
from kerolox.store.log.commit_log import Log
from kerolox.store.settings import StoreSettings
from kerolox.store.small_file import SmallFile
from kerolox.store.views.dispatch import Dispatcher
from kerolox.store.views.parked_file import ParkedFile
from kerolox.store.views.parked_table import UnsavedRows
from kerolox.store.views.queue_files import QueueFiles, QueueKey

RETRY_DELAY_S = 1.0
# A checkpoint writes to the file of every busy queue, so with many queues they lie further apart.
QUEUES_PER_STRETCH = 1024
MAX_STRETCH = 4

logger = logging.getLogger("kerolox.store")


def checkpoint_file(disk: Disk, folder: Path) -> SmallFile:
    return SmallFile(disk, folder / "derived")


def derived_sizes(settings: StoreSettings) -> list[int]:
    return [settings.queue_file_entries, settings.index_slots, settings.index_entries]


class Checkpointer:
    def __init__(
        self,
        log: Log,
        dispatcher: Dispatcher,
        queue_files: QueueFiles,
        parked_file: ParkedFile,
        settings: StoreSettings,
        worker: Worker,
        health: Health,
    ) -> None:
        self._log = log
        self._dispatcher = dispatcher
        self._queue_files = queue_files
        self._parked_file = parked_file
        self._settings = settings
        self._worker = worker
        self._health = health
        self._file = checkpoint_file(log.segments.disk, log.segments.folder.parent)
        self._offset = dispatcher.offset  # Of the newest checkpoint, saved or being saved.
        self._lock = asyncio.Lock()
        self._stale = asyncio.Event()
        self._urgent = asyncio.Event()

    def notice_progress(self) -> None:
        self._stale.set()
        dispatcher = self._dispatcher
        behind_bytes = dispatcher.offset - self._offset
        stretch = min(1 + len(dispatcher.queues.by_key) // QUEUES_PER_STRETCH, MAX_STRETCH)
        due_bytes = stretch * self._settings.checkpoint_interval_bytes
        if behind_bytes >= due_bytes or dispatcher.trim_to > self._log.start:
            self._urgent.set()

    async def run(self) -> None:
        while True:
            await self._stale.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.checkpoint_interval_ms / 1000):
                    await self._urgent.wait()
            self._stale.clear()
            self._urgent.clear()
            if not await self.save():
                self._stale.set()
                await asyncio.sleep(RETRY_DELAY_S)

    async def save(self, *, complete: bool = False) -> bool:
        """Return False for lack of space or descriptors. With `complete`, save the index slots too."""
        async with self._lock:
            self._log.check_open()
            if self._dispatcher.trim_to > self._log.start:
                return await self._trim(self._dispatcher.trim_to, complete)
            return await self._save(complete)

    async def free_expired_entries(self) -> None:
        """Under the lock, since in mid-trim the newest checkpoint still counts on them."""
        async with self._lock:
            limits = [(queue.key, min(queue.min, queue.saved)) for queue in self._dispatcher.queues]
            await self._worker.run(lambda: self._queue_files.deallocate_below(limits))

    async def _save(self, complete: bool) -> bool:
        self._health.check()
        dispatcher, log = self._dispatcher, self._log
        content = dispatcher.describe() | {"log_start": log.start, "sizes": derived_sizes(self._settings)}
        unsaved = dispatcher.queues.unsaved()
        parked = self._parked_file.take_unsaved(dispatcher.parked)
        index_saved = dispatcher.index.save(complete=complete) if dispatcher.index else None
        self._offset = dispatcher.offset
        try:
            await log.marks.save()
            runs = [run for _, run in unsaved.runs]
            await self._worker.run(lambda: self._queue_files.save(unsaved.dropped_topics, runs))
            dispatcher.queues.mark_saved(unsaved, log.hot_from)
            content["index"] = await index_saved if index_saved else None
            await self._worker.run(lambda: self._write(content, parked))
        except OSError as error:
            if not is_passing(error):
                raise self._health.fail("saving a checkpoint", error) from error
            logger.debug("A checkpoint must wait: %s.", error)
            log.space.check()
            return False
        finally:
            if index_saved:
                index_saved.add_done_callback(self._check_index_saved)
        return True

    def _write(self, content: dict[str, Any], parked: UnsavedRows) -> None:
        self._file.write(content | {"parked": self._parked_file.save(parked)})
        self._parked_file.remove_old_files()

    def _check_index_saved(self, job: asyncio.Future[Any]) -> None:
        """A failed fsync of the index counts even if the checkpoint gave up before it."""
        error = None if job.cancelled() else job.exception()
        if error and not is_passing(error):
            self._health.fail("saving the index", error)

    async def _trim(self, log_start: int, complete: bool) -> bool:
        index, file_entries = self._dispatcher.index, self._queue_files.file_entries
        queues = [queue for queue in self._dispatcher.queues if queue.min < queue.max]
        in_tail = [queue.search_tail(log_start) for queue in queues]
        spans = [(queue.key, queue.min, queue.saved) for queue in queues]
        in_files = await self._worker.run(lambda: [self._first_kept(*span, log_start) for span in spans])
        expired = []
        for queue, from_tail, from_files in zip(queues, in_tail, in_files, strict=True):
            new_min = max(queue.min, from_tail if from_tail > queue.saved else from_files)
            if new_min // file_entries > queue.min // file_entries:
                expired.append((queue, new_min))
            queue.min = new_min
        self._log.start = log_start
        self._dispatcher.forget_before(log_start)
        if index:
            await index.expire(log_start)
        saved = await self._save(complete)
        await self._log.delete_expired()
        limits = [(queue.key, new_min) for queue, new_min in expired if not queue.dropped]
        await self._worker.run(lambda: self._queue_files.remove_below(limits))
        if index:
            await index.delete_expired()
        logger.info("Retention has deleted the log before offset %d.", log_start)
        return saved

    def _first_kept(self, key: QueueKey, first: int, end: int, log_start: int) -> int:
        """A queue's new minimum. In doubt it stays low, which a read corrects. Too high would skip."""
        found = self._queue_files.search(key, first, end, log_start)
        if found <= first:
            return first
        offset = self._queue_files.verified_offset(self._log.segments, key, found - 1)
        return found if offset is not None and offset < log_start else first
