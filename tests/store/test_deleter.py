"""On real files, since the kernel decides who else holds one."""

import asyncio
import os
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from kerolox.store import Store
from kerolox.store.disk import File
from kerolox.store.host import Host
from kerolox.store.log import deleter
from tests.store.helpers import TINY, fill, lead, read_queue, settle, snapshot, until

SIZE = TINY.segment_size_bytes


@pytest.fixture
def sizes(monkeypatch):
    """Those that deleted files are cut down to."""
    seen, resize = [], File.resize

    def note(file, size):
        if os.fstat(file._descriptor).st_nlink == 0:
            seen.append(size)
        resize(file, size)

    monkeypatch.setattr(File, "resize", note)
    monkeypatch.setattr(deleter, "STEP_BYTES", SIZE // 4)
    return seen


@asynccontextmanager
async def filled(path):
    store = await Store.open(path, replace(TINY, retention_interval_ms=10**9), Host())
    try:
        await fill(store, 250)
        yield store
    finally:
        await store.close()


async def trim(store, segments):
    writer = await lead(store)
    await snapshot(store, writer, segments * SIZE)
    writer.close()
    await settle(store)
    await until(lambda: int(min((store.path / "commitlog").iterdir()).name) == segments * SIZE)


def held(store):
    return store._components.log.deleter._held


async def test_a_bounded_number_of_deleted_segments_are_freed_in_steps(tmp_path, sizes):
    async with filled(tmp_path) as store:
        await trim(store, deleter.MAX_HELD_SEGMENTS + 2)
        await until(lambda: not held(store))
        assert sizes == [SIZE * 3 // 4, SIZE // 2, SIZE // 4] * deleter.MAX_HELD_SEGMENTS
        assert (await read_queue(store))[-1].queue_offset == 249


async def test_a_segment_that_a_backup_has_linked_or_is_reading_stays_whole(tmp_path, sizes):
    async with filled(tmp_path / "data") as store:
        linked, read = sorted((store.path / "commitlog").iterdir())[:2]
        before = linked.read_bytes(), read.read_bytes()
        (tmp_path / "link").hardlink_to(linked)
        with read.open("rb") as copying:
            await trim(store, 3)
            await until(lambda: not held(store))
            assert ((tmp_path / "link").read_bytes(), copying.read()) == before
        assert len(sizes) == 3  # The third segment's steps.


async def test_closing_the_store_frees_the_rest(tmp_path, sizes, monkeypatch):
    monkeypatch.setattr(deleter, "PAUSE_S", 3600)
    async with asyncio.timeout(30), filled(tmp_path) as store:
        await trim(store, 2)
        await until(lambda: sizes)
    assert (sizes, list(held(store))) == ([SIZE * 3 // 4], [])
