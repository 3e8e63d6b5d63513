import asyncio
from contextlib import suppress

import pytest

from kerolox.store import STATE_TOPIC, Delete, DiskFull, DropQueues, Expired, Put, StoreError
from kerolox.store.upkeep import retention
from kerolox.store.views.queue_files import BLANK_ENTRY
from tests.store.helpers import copy_log, fill, find, lead, read_queue, settle, snapshot, stage, tiny, until
from tests.store.simulated import DATA, Machine, simulated

HOUR_MS = 3600_000
BY_AGE = tiny(retention_ms=HOUR_MS, retention_interval_ms=100)


async def let_retention_run(store):
    writer = await lead(store)
    for _ in range(3):
        await asyncio.sleep(1)
        await settle(store, writer)
    writer.close()


async def with_expired_history():
    """A master that has trimmed away all of `Quiet`, the state's own records, and part of `T`."""
    machine = Machine(BY_AGE)
    store = await machine.open()
    writer = await lead(store)
    writer.stage_changes([Put("topics", "kept", 1), Put("topics", "gone", 2)])
    writer.close()
    await fill(store, 5, "Quiet", size=200)
    await fill(store, 62)
    machine.clock_shift_ms += 2 * HOUR_MS
    await fill(store, 20)
    writer = await lead(store)
    writer.stage_changes([Delete("topics", "gone")])
    writer.close()
    await let_retention_run(store)
    return machine


def view(store):
    return (
        store.log_start,
        store.queue_range("T", 0),
        store.queue_range("Quiet", 0),
        store.state.table("topics"),
    )


@simulated
async def test_retention_by_age_deletes_all_three_kinds_of_file():
    machine = await with_expired_history()
    store = machine.store
    low, high = store.queue_range("T", 0)
    records = await read_queue(store)
    assert (store.log_start, records[0].log_offset, high) == (12288, 12288, 82)
    assert await find(store, "all") == records[::-1]
    assert machine.disk.files(DATA / "commitlog")[0] == machine.segment(12288)
    assert int(machine.disk.files(DATA / "consumequeue" / "T")[0].name) == low // 8 * 160 > 0
    assert len(machine.disk.files(DATA / "index")) <= 2 * len(records) // 15 + 2
    kept = {path.name for folder in ("consumequeue/T", "index") for path in machine.disk.files(DATA / folder)}
    folders = [DATA / "checksums" / folder for folder in ("consumequeue/T", "index")]
    assert {
        path.stem for folder in folders if machine.disk.exists(folder) for path in machine.disk.files(folder)
    } <= kept
    assert (await store.find_by_offset(0), await store.offset_at_time("T", 0, 0)) == (None, low)
    for read in (store.pull("T", 0, low - 1, 1, 1, None), store.read_chunk(0, 100)):
        with pytest.raises(Expired):
            await read


@simulated
async def test_nothing_is_deleted_before_its_time():
    machine = Machine(BY_AGE)
    await fill(await machine.open(), 60)
    machine.clock_shift_ms += HOUR_MS - 10_000
    await let_retention_run(machine.store)
    assert (machine.store.log_start, machine.store.queue_range(STATE_TOPIC, 0)) == (0, (0, 0))


@simulated
async def test_retention_by_size_keeps_the_log_under_its_limit():
    store = await Machine(tiny(retention_bytes=3 * 4096, retention_interval_ms=100)).open()
    await fill(store, 150)
    await let_retention_run(store)
    assert 2 * 4096 <= store.log_end - store.log_start <= 3 * 4096 + 500  # And the snapshot.


@simulated
async def test_a_snapshot_larger_than_the_limit_does_not_repeat_for_ever():
    store = await Machine(tiny(retention_bytes=4096, retention_interval_ms=100)).open()
    writer = await lead(store)
    writer.stage_changes([Put("t", str(number), "v" * 100) for number in range(100)])
    ends = []
    for _ in range(4):
        await asyncio.sleep(1)
        await settle(store, writer)
        ends.append(store.log_end)
    assert ends[0] < ends[1] == ends[2] == ends[3]
    assert len(store.state.table("t")) == 100


@simulated
async def test_a_snapshot_holds_the_tables_and_every_queue_s_next_offset():
    machine = await with_expired_history()
    before = view(machine.store)
    assert before[2:] == ((5, 5), {"kept": 1})
    await machine.store.close()
    machine.disk.remove_tree(DATA / "consumequeue")
    store = await machine.open()
    assert view(store) == before
    assert stage(await lead(store), topic="Quiet")[1] == 5


@simulated
async def test_reseeding_begins_from_a_snapshot_and_queues_start_late_behind_blanks():
    master, slave = (await with_expired_history()).store, Machine(BY_AGE)
    await fill(await slave.open(), 10, "Stale")
    await slave.store.reset(master.log_start)
    await copy_log(master, slave.store)
    store = await slave.restart()
    assert view(store) == view(master)
    assert await read_queue(store) == await read_queue(master)
    blanks = store.queue_range("T", 0)[0] % 8
    entries = slave.disk.contents(slave.disk.files(DATA / "consumequeue" / "T")[0])
    assert entries.startswith(BLANK_ENTRY * blanks + store.log_start.to_bytes(8))
    assert blanks > 0


@simulated
async def test_only_the_master_advances_the_log_s_start():
    master, slave = Machine(BY_AGE), Machine(BY_AGE)
    await fill(await master.open(), 60)
    await copy_log(master.store, await slave.open())
    master.clock_shift_ms = slave.clock_shift_ms = 2 * HOUR_MS
    await asyncio.sleep(60)
    assert master.store.log_start == slave.store.log_start == 0
    await lead(master.store, slave.store.append_copy)
    await asyncio.sleep(1)
    await settle(slave.store)
    await settle(master.store)
    await asyncio.sleep(2)
    assert master.store.log_start == slave.store.log_start > 0
    assert master.log_bytes() == slave.log_bytes()


@simulated
async def test_the_log_s_start_never_passes_the_newest_confirmed_snapshot():
    machine = Machine(BY_AGE)
    store = await machine.open()
    await fill(store, 60)
    machine.clock_shift_ms = 2 * HOUR_MS
    writer = await lead(store)
    await asyncio.sleep(60)
    assert (store.log_start, writer.end > store.confirmed) == (0, True)
    with pytest.raises(StoreError, match="would pass its snapshot"):
        await snapshot(machine.store, writer, writer.end // 4096 * 4096 + 4096)
    writer.close()
    await store.truncate(store.confirmed)
    assert len(await read_queue(await machine.restart())) == 60


@simulated
async def test_a_full_node_can_still_write_a_snapshot_and_free_its_disk():
    machine = Machine(tiny(retention_ms=HOUR_MS, retention_interval_ms=100, disk_reserve_bytes=4096))
    store = await machine.open()
    await fill(store, 100)
    writer = await lead(store)
    await asyncio.sleep(5)
    machine.disk.fill()
    stage(writer)
    await until(lambda: store.nearly_full)
    with pytest.raises(DiskFull):
        stage(writer)
    machine.listen(on_durable=lambda: store.confirm(store.durable_end))
    machine.clock_shift_ms = 2 * HOUR_MS
    await until(lambda: not store.nearly_full)
    assert (stage(writer)[1], machine.failures) == (101, [])


@simulated
async def test_expired_queue_and_index_entries_cannot_fill_a_small_disk_for_good():
    sizes = {"queue_file_entries": 10**5, "index_entries": 10**5, "disk_reserve_bytes": 8192}
    machine = Machine(tiny(retention_bytes=8192, retention_interval_ms=100, **sizes))
    store = await machine.open()
    machine.disk.fill(leave_bytes=50_000)
    machine.listen(on_durable=lambda: store.confirm(store.durable_end))
    writer = await lead(store)
    while writer.next_queue_offset("T", 0) < 3000:  # Their queue entries alone outgrow the disk.
        await until(lambda: not store.nearly_full, timeout_s=60)
        with suppress(DiskFull):
            for _ in range(20):
                stage(writer, KEYS="all")
        await asyncio.sleep(0.3)
    store = await machine.restart()
    assert await find(store, "all") == (await read_queue(store))[::-1] != []
    assert machine.failures == []


@simulated
async def test_a_snapshot_in_slices_undoes_nothing_that_was_staged_between_them(monkeypatch):
    monkeypatch.setattr(retention, "SLICE_OPERATIONS", 2)
    store = await Machine().open()
    await fill(store, 6, "Dropped", queues=6)
    writer = await lead(store)
    writer.stage_changes([Put("t", str(number), 0) for number in range(6)])
    writer.close()
    await fill(store, 60, queues=3)
    writer, log_start = await lead(store), store.log_end // 4096 * 4096
    restating = asyncio.create_task(snapshot(store, writer, log_start))
    await asyncio.sleep(0)
    writer.stage_changes([DropQueues("Dropped"), Delete("t", "5"), Put("t", "4", 1)])
    while not restating.done():
        stage(writer, queue=2)
        await asyncio.sleep(0)
    await settle(store, writer)
    await until(lambda: store.log_start == log_start)
    slave = await Machine().open()
    await slave.reset(log_start)
    await copy_log(store, slave)
    for replica in (store, slave):
        assert replica.state.table("t") == {"0": 0, "1": 0, "2": 0, "3": 0, "4": 1}
        assert [replica.queue_range("T", queue)[1] for queue in range(3)] == [
            20,
            20,
            writer.next_queue_offset("T", 2),
        ]
        assert "Dropped" not in {queue.key[0] for queue in replica._components.dispatcher.queues}
