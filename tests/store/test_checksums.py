"""Damage that looks plausible hides no message, though the scrub never runs."""

import asyncio
import errno

import pytest

from kerolox.store.log.recovery import checkpoint_file
from kerolox.store.views import index_file
from kerolox.store.views.index_file import ENTRY, HEADER, file_bytes
from tests.simulation.disk import error
from tests.store.helpers import find, lead, read_queue, settle, stage, tiny
from tests.store.simulated import DATA, Machine, simulated

COUNT, SLOTS = 650, 1500  # Each kind of file has whole blocks and a short one.
SETTINGS = tiny(
    segment_size_bytes=2**16,
    queue_file_entries=400,
    index_slots=SLOTS,
    index_entries=451,
    checkpoint_interval_bytes=2**14,
    scrub_interval_ms=10**9,
)
CHECKSUMS = DATA / "checksums"
histories = pytest.mark.parametrize("history", ["running", "restarted", "power cut", "release 1"])


async def send(store, numbers):
    writer = await lead(store)
    for number in numbers:
        stage(writer, TAGS="AB"[number % 2], KEYS=f"k{number}")
    writer.close()
    await settle(store)
    await asyncio.sleep(11)  # For a checkpoint.


async def machine_after(history):
    machine = Machine(SETTINGS)
    await send(await machine.open(), range(330))
    await send(await machine.restart(), range(330, COUNT))
    if history == "power cut":
        await machine.cut_power()
    elif history != "running":
        await machine.store.close()
    if history == "release 1":
        machine.disk.remove_tree(CHECKSUMS)
        file = checkpoint_file(machine.disk, DATA)
        content = file.read()
        del content["queues"]["open_crcs"]
        file.write(content)
    if history != "running":
        await settle(await machine.open())
    return machine


async def tagged(store, tag):
    return [record.queue_offset for record in await read_queue(store, tags=frozenset([tag]))]


async def found(store, number):
    return [record.queue_offset for record in await find(store, f"k{number}")]


def retag(machine, number):
    path = machine.disk.files(DATA / "consumequeue" / "T")[number // 400]
    machine.put(path, number % 400 * 20 + 19, b"B")


@histories
@pytest.mark.parametrize("number", [0, 398, 640])
@simulated
async def test_a_tag_hash_that_has_become_another_tag_s_hides_nothing(history, number):
    machine = await machine_after(history)
    retag(machine, number)
    assert len(await read_queue(machine.store)) == COUNT  # It reads ahead without a check.
    assert await tagged(machine.store, "A") == list(range(0, COUNT, 2))
    assert len(machine.mended) == 1


@histories
@pytest.mark.parametrize(
    ("number", "field"), [(5, "slot"), (5, "hash"), (440, "hash"), (440, "time"), (640, "hash")]
)
@simulated
async def test_a_plausible_change_in_the_index_hides_nothing(history, number, field):
    machine = await machine_after(history)
    path = machine.disk.files(DATA / "index")[number // 450]
    at = file_bytes(SLOTS, number % 450 + 1)
    key_hash, offset, seconds, previous = ENTRY.unpack_from(machine.disk.contents(path), at)
    record = (await machine.store.pull("T", 0, number, 1, 1, None)).data
    if field == "slot":
        machine.put(path, HEADER.size + key_hash % SLOTS * 4, bytes(4))
    elif field == "hash":
        machine.put(path, at, ENTRY.pack(key_hash + SLOTS, offset, seconds, previous))
    else:
        machine.put(path, at, ENTRY.pack(key_hash, offset, 0, previous))
    since_ms = int.from_bytes(record[56:64])
    assert await machine.store.find_by_key("T", f"k{number}", since_ms, 2**62, 9, 2**20) == [record]
    assert len(machine.mended) == 1


@simulated
async def test_a_link_that_leaves_an_entry_out_hides_nothing():
    machine = await machine_after("running")
    await send(machine.store, [640])
    machine.put(machine.disk.files(DATA / "index")[1], file_bytes(SLOTS, 202) - 4, bytes(4))
    assert await found(machine.store, 640) == [COUNT, 640]


@simulated
async def test_recovery_makes_no_slot_from_a_damaged_hash():
    machine = await machine_after("running")
    await machine.kill()
    machine.disk.flip(machine.disk.files(DATA / "index")[1], file_bytes(SLOTS, 200) + 2, 1)
    assert await found(await machine.open(), 649) == [649]


@pytest.mark.parametrize("history", ["restarted", "release 1"])
@simulated
async def test_sound_blocks_are_compared_with_the_log_at_most_once(history, monkeypatch):
    machine = await machine_after(history)
    if history == "release 1":
        monkeypatch.setattr(index_file, "BATCH_ENTRIES", 70)
        assert await tagged(machine.store, "C") == []
        assert (await found(machine.store, 5), await found(machine.store, 640)) == ([5], [640])
        await machine.restart()
    monkeypatch.delattr(index_file.IndexFile, "verify")
    assert [await found(machine.store, number) for number in range(0, COUNT, 9)] == [
        [number] for number in range(0, COUNT, 9)
    ]
    for path in machine.disk.files(DATA / "commitlog"):  # A filter that matches nothing now needs none of it.
        machine.put(path, 0, bytes(2**16))
    assert await tagged(machine.store, "C") == machine.mended == []


@pytest.mark.parametrize("harm", ["garbled", "disk full"])
@simulated
async def test_checksums_that_are_wrong_or_cannot_be_written_cause_no_rebuild(harm):
    machine = await machine_after("restarted" if harm == "garbled" else "release 1")

    def refuse(call, path):
        if CHECKSUMS in path.parents:
            raise error(errno.ENOSPC, path)

    if harm == "garbled":
        for path in machine.disk.files(CHECKSUMS):
            machine.put(path, 0, b"garbage!")
    else:
        machine.disk.before_call = lambda call, path: (
            call in ("write", "make_directory") and refuse(call, path)
        )
    assert await tagged(machine.store, "B") == list(range(1, COUNT, 2))
    assert (await found(machine.store, 5), await found(machine.store, 640)) == ([5], [640])
    assert machine.mended == machine.failures == []
