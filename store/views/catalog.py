"""The views that a store has, and how they are opened together."""

from pathlib import Path
from typing import Any, NamedTuple

from kerolox.store.directory import INDEX_FOLDER, QUEUES_FOLDER
from kerolox.store.disk import Disk
from kerolox.store.health import Health
from kerolox.store.log.recovery import checkpoint_file
from kerolox.store.log.segments import Segments
from kerolox.store.settings import StoreSettings
from kerolox.store.views.index import Index
from kerolox.store.views.index_files import IndexFiles
from kerolox.store.views.parked import ParkedView
from kerolox.store.views.queue_files import QueueFiles
from kerolox.store.views.queues import Queues
from kerolox.store.views.state import StateView
from kerolox.store.workers import Workers


class Views(NamedTuple):
    queues: Queues
    tables: StateView
    keys: Index
    parked: ParkedView


def make_views(segments: Segments, settings: StoreSettings, workers: Workers, health: Health) -> Views:
    disk, path = segments.disk, segments.folder.parent
    return Views(
        Queues(QueueFiles(disk, path / QUEUES_FOLDER, settings.queue_file_entries), segments, workers.queues),
        StateView(),
        Index(IndexFiles(disk, path / INDEX_FOLDER, settings), settings.index, workers.index, health),
        ParkedView(disk, path, workers.queues),
    )


def derived_sizes(settings: StoreSettings) -> list[int]:
    return [settings.queue_file_entries, settings.index_slots, settings.index_entries]


def open_views(
    views: Views,
    checkpoint: dict[str, Any] | None,
    log_start: int,
    settings: StoreSettings,
    disk: Disk,
    path: Path,
) -> str | None:
    """Load them all from the checkpoint, or reset them all and return why. It blocks."""
    if checkpoint is None:
        fault = "no checkpoint was found"
    elif checkpoint["log_start"] != log_start:
        fault = "the checkpoint was older than the log's start"
    elif checkpoint["sizes"] != derived_sizes(settings):
        fault = "the sizes of their files have changed"
    elif not (fault := next(filter(None, (view.fault_in(checkpoint.get(view.name)) for view in views)), "")):
        for view in views:
            view.load(checkpoint.get(view.name))
        return None
    checkpoint_file(disk, path).remove()  # First, so that it never describes files that are gone.
    for view in views:
        view.reset()
    return fault
