"""A sync that the kernel runs in the background is held to the same account as fdatasync."""

import asyncio
import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from kerolox.store import Store, StoreFailed, StoreSettings
from kerolox.store.aio import AioSync
from kerolox.store.host import Host
from tests.chaos.support import mounted, need_mounts
from tests.node.wire import eventually
from tests.store.helpers import lead, stage

DATA = b"durable?" * 2**17


@pytest.fixture
def disk(tmp_path):
    """ext4 on a sparse image, which lies on a small tmpfs."""
    need_mounts("mkfs.ext4")
    with ExitStack() as mounts:
        mounts.enter_context(mounted(tmp_path / "device", "-t", "tmpfs", "-o", "size=16m", "tmpfs"))
        image = tmp_path / "device" / "image"
        subprocess.run(["mkfs.ext4", "-q", "-b", "4096", image, "64M"], check=True, capture_output=True)
        mounts.enter_context(mounted(tmp_path / "disk", "-o", "loop,commit=300", image))
        yield tmp_path / "disk", image


async def write_and_sync(path):
    """Return the sync's error."""
    ended = asyncio.get_running_loop().create_future()
    aio = AioSync(ended.set_result)
    with path.open("wb", buffering=0) as file:
        file.write(DATA)
        assert aio.start(file.fileno())
        error = await ended
    aio.close()()
    return error


async def test_the_bytes_are_on_the_device_when_it_ends(disk):
    folder, image = disk
    assert await write_and_sync(folder / "log") is None
    assert DATA[:4096] * 64 in image.read_bytes()


async def test_a_device_that_cannot_take_the_bytes_gives_an_error(disk):
    folder, image = disk
    (image.parent / "ballast").write_bytes(bytes(shutil.disk_usage(image.parent).free - 2**16))
    assert isinstance(await write_and_sync(folder / "log"), OSError)


async def test_what_the_kernel_does_not_take_is_left_to_the_caller():
    ended = []
    aio, (reading, writing) = AioSync(ended.append), os.pipe()
    assert not aio.start(writing)
    aio.close()()
    assert not aio.start(writing)
    os.close(reading)
    os.close(writing)
    assert not ended


async def test_a_store_whose_background_sync_fails_calls_nothing_more_durable(disk):
    folder, image = disk
    store = await Store.open(folder / "data", StoreSettings(allocation_step_bytes=2**21), Host())
    writer = await lead(store)
    stage(writer)  # The first sync of a segment also syncs its name, on a thread.
    await eventually(lambda: store.durable_end == writer.end)
    durable = store.durable_end
    (image.parent / "ballast").write_bytes(bytes(shutil.disk_usage(image.parent).free - 2**16))
    stage(writer, body=DATA * 2)
    await asyncio.sleep(0)
    with pytest.raises(StoreFailed, match="syncing the log"):
        await store.sync()
    assert store.durable_end == durable
    await store.close()
