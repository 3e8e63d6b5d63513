import asyncio
from random import Random

import pytest

from kerolox.store import DamagedLog
from kerolox.store.views.index_file import file_bytes
from kerolox.store.views.queue_files import Run
from tests.store.helpers import copy_log, fill, find, lead, read_queue, replicas, settle, stage, tiny, until
from tests.store.simulated import DATA, Machine, simulated

COUNT = 40
NO_SCRUB = tiny(scrub_interval_ms=10**9)
QUEUE_FILE = DATA / "consumequeue" / "T" / "0" / f"{160:020d}"


class Pair:
    """A store that is about to be damaged, and a sound replica."""

    async def start(self, settings=NO_SCRUB):
        self.machine, self.twin = Machine(settings), Machine(NO_SCRUB)
        self.offsets = await fill(await self.machine.open(), COUNT)
        await copy_log(self.machine.store, await self.twin.open())
        self.records = await read_queue(self.twin.store)
        await asyncio.sleep(0.5)
        self.connect()
        return self

    def connect(self):
        self.store = self.machine.store
        self.machine.fetch = replicas(self.twin.store)

    async def restart(self):
        await self.machine.restart()
        self.connect()
        return self

    async def check_mended(self):
        assert self.machine.mended
        await self.machine.cut_power(keep=0)
        await settle(await self.machine.open())
        assert self.machine.log_bytes() == self.twin.log_bytes()
        assert self.machine.failures == []


@pytest.mark.parametrize("position", [0, 3, 5, 15, 27, 35, 100, 229], ids=lambda at: f"byte {at}")
@pytest.mark.parametrize("cold", [False, True])
@simulated
async def test_a_pull_that_meets_damage_gets_the_right_bytes_and_mends_the_file(position, cold):
    pair = await Pair().start()
    if cold:
        await pair.restart()
        pair.machine.disk.cached_share = 0
    pair.machine.damage_log(pair.offsets[5] + position)
    assert await read_queue(pair.store) == pair.records
    await pair.check_mended()


@pytest.mark.parametrize("read", ["by offset", "by key", "for a slave"])
@simulated
async def test_every_other_read_mends_too(read):
    pair = await (await Pair().start()).restart()
    store, offset = pair.store, pair.offsets[5]
    pair.machine.damage_log(offset + 100)
    if read == "by offset":
        assert await store.find_by_offset(offset) == await pair.twin.store.find_by_offset(offset)
    elif read == "by key":
        assert await find(store, "k0-5") == [pair.records[5]]
    else:
        assert await store.read_chunk(offset, 500) == await pair.twin.store.read_chunk(offset, 500)
    await pair.check_mended()


@pytest.mark.parametrize("position", [3, 5, 15, 27, 35, 39, 87, 100])
@simulated
async def test_a_lone_node_never_serves_damage_and_says_where_it_is(position):
    machine = Machine(NO_SCRUB)
    offsets = await fill(await machine.open(), COUNT)
    store = await machine.restart()
    machine.damage_log(offsets[5] + position)
    assert (await store.pull("T", 0, 0, 32, 10**6, None)).count == 5
    reads = [store.pull("T", 0, 5, 1, 1, None), find(store, "k0-5"), store.read_chunk(offsets[5], 1)]
    for read in [*reads, store.find_by_offset(offsets[5])]:
        with pytest.raises(DamagedLog, match=rf"{machine.segment(0)} is damaged at byte {offsets[5]:,}"):
            await read
    assert (await store.pull("T", 0, 6, 1, 1, None)).count == len(await find(store, "k0-6")) == 1
    assert machine.failures == machine.mended == []


@simulated
async def test_a_replica_s_own_damage_is_not_copied():
    pair = await Pair().start()
    bad = Machine(NO_SCRUB)
    await copy_log(pair.store, await bad.open())
    for machine in (pair.machine, bad):
        machine.damage_log(pair.offsets[5] + machine.random.randint(90, 150))
    pair.machine.fetch = replicas(bad.store)
    with pytest.raises(DamagedLog, match="no replica that answers"):
        await read_queue(pair.store)
    pair.machine.fetch = replicas(bad.store, pair.twin.store)
    assert await read_queue(pair.store) == pair.records


@simulated
async def test_a_replica_that_lags_can_still_give_the_records_that_it_has():
    pair = await Pair().start()
    lagging = await Machine().open()
    lagging.append_copy(await pair.store.read_chunk(0, pair.offsets[6]))
    await settle(lagging)
    pair.machine.fetch = replicas(lagging)
    pair.machine.damage_log(pair.offsets[5] + 2)
    assert await read_queue(pair.store) == pair.records


@pytest.mark.parametrize("harm", ["record", "blank", "missing segment", "short segment", "no log at all"])
@simulated
async def test_damage_found_at_start_up_is_mended_once_a_replica_is_known(harm):
    pair = await Pair().start()
    machine = pair.machine
    await machine.store.close()
    machine.disk.remove_tree(DATA / "consumequeue")
    last = next(record for record in reversed(pair.records) if record.log_offset < 4096)
    match harm:
        case "record":
            machine.damage_log(pair.offsets[20] + 100)
        case "blank":
            machine.damage_log(last.log_offset + last.size + 2)
        case "missing segment":
            machine.disk.remove(machine.segment(4096))
        case "short segment":
            machine.resize(machine.segment(4096), 1000)
        case "no log at all":
            machine.disk.remove_tree(DATA / "commitlog")
    await machine.open()
    pair.connect()
    assert pair.store.dispatched < pair.store.confirmed
    await pair.store.mend_known_damage()
    assert await read_queue(pair.store) == pair.records
    await pair.check_mended()


async def with_damaged_unconfirmed_tail():
    pair = await Pair().start()
    writer = await lead(pair.store)
    offsets = [stage(writer, b"ours")[0] for _ in range(3)]
    writer.close()
    tail = await pair.store.read_chunk(offsets[0], 1000)
    await pair.store.close()
    pair.machine.damage_log(offsets[0] + 90)
    await pair.machine.open()
    pair.connect()
    return pair, tail


@simulated
async def test_an_unconfirmed_tail_is_mended_from_a_replica_with_the_same_history():
    pair, tail = await with_damaged_unconfirmed_tail()
    pair.twin.store.append_copy(tail)
    await settle(pair.twin.store)
    await pair.store.mend_known_damage()
    await pair.check_mended()


@simulated
async def test_an_unconfirmed_tail_is_not_mended_from_another_history_but_a_cut_removes_the_damage():
    pair, tail = await with_damaged_unconfirmed_tail()
    writer = await lead(pair.twin.store)
    for _ in range(3):
        stage(writer, b"else")
    writer.close()
    await settle(pair.twin.store)
    with pytest.raises(DamagedLog):
        await pair.store.mend_known_damage()
    await pair.store.truncate(tail.offset)
    await copy_log(pair.twin.store, pair.store)
    assert await read_queue(pair.store) == await read_queue(pair.twin.store)


@simulated
async def test_confirmed_damage_is_not_mended_from_a_replica_s_unconfirmed_records_of_another_history():
    twin, machine = await Machine().open(), Machine(NO_SCRUB)
    writer = await lead(twin)
    stage(writer, b"else")
    writer.close()
    await twin.sync()
    store = await machine.open()
    await fill(store, 3)
    machine.fetch = replicas(twin)
    machine.damage_log(100)
    with pytest.raises(DamagedLog):
        await store.read_chunk(0, 4096)


@simulated
async def test_mending_ends_although_the_tail_is_cut_and_replaced_meanwhile():
    twin, machine = await Machine().open(), Machine(NO_SCRUB)
    store = await machine.open()
    await fill(twin, 3)
    await copy_log(twin, store)
    shared_end = store.log_end
    writer = await lead(store)
    stage(writer, b"short")
    writer.close()
    await asyncio.sleep(1)
    await machine.kill()
    machine.damage_log(100)
    store = await machine.open()
    assert store.known_damage == [0]
    await fill(twin, 1)
    replaced = asyncio.Event()

    async def fetch(offset, size):
        await replaced.wait()
        yield await twin.read_raw(offset, size) or b""

    machine.fetch = fetch
    mending = asyncio.create_task(store.mend_known_damage())
    await asyncio.sleep(0.1)
    await store.truncate(shared_end)
    store.append_copy(await twin.read_chunk(shared_end, 4096))
    store.confirm(store.log_end)
    replaced.set()
    await asyncio.wait_for(mending, 5)
    await settle(store)
    assert await read_queue(store) == await read_queue(twin)


@pytest.mark.parametrize("has_replica", [True, False])
@simulated
async def test_reput_mends_damage_in_its_backlog_or_stops_the_store(has_replica):
    twin, machine = await Machine().open(), Machine(NO_SCRUB)
    offsets = await fill(twin, 10)
    (await machine.open()).append_copy(await twin.read_chunk(0, 4096))
    store = await machine.restart()
    machine.fetch = replicas(twin) if has_replica else None
    machine.damage_log(offsets[5] + 100)
    store.confirm(store.log_end)
    await asyncio.sleep(1)
    assert store.queue_range("T", 0) == (0, 10 if has_replica else 5)
    assert [type(error) for error in machine.failures] == ([] if has_replica else [DamagedLog])


@simulated
async def test_the_scrub_mends_what_nobody_reads():
    pair = await Pair().start(tiny())
    pair.machine.damage_log(pair.offsets[30] + 100)
    await until(lambda: pair.machine.mended, timeout_s=60)
    await pair.check_mended()


@pytest.mark.parametrize("harm", ["missing", "emptied", "zeroed", "folder missing", *range(40, 60)])
@simulated
async def test_a_damaged_queue_file_is_rebuilt_and_no_message_is_skipped(harm):
    machine = Machine(NO_SCRUB)
    writer = await lead(await machine.open())
    for _ in range(COUNT):
        stage(writer, TAGS="tag")
        stage(writer, topic="U", TAGS="tag")
    store = await machine.restart()
    await settle(store)
    store = await machine.restart()
    records, sound = await read_queue(store), machine.disk.contents(QUEUE_FILE)
    match harm:
        case "missing":
            machine.disk.remove(QUEUE_FILE)
        case "emptied":
            machine.resize(QUEUE_FILE, 0)
        case "zeroed":
            machine.put(QUEUE_FILE, 60, bytes(40))
        case "folder missing":
            machine.disk.remove_tree(QUEUE_FILE.parent.parent)
        case position:
            machine.disk.flip(QUEUE_FILE, position)
    reads = [read_queue(store, tags=frozenset(["tag"])) for _ in range(5)]
    assert await asyncio.gather(*reads) == [records] * 5
    assert machine.disk.contents(QUEUE_FILE) == sound
    assert len(machine.mended) == 1


@simulated
async def test_a_filter_skips_nothing_by_an_entry_that_was_read_ahead_before_it_was_mended():
    machine = Machine(tiny(queue_file_entries=64))
    store = await machine.open()
    writer = await lead(store)
    for tags in [{}, *[{"TAGS": "A"}] * 7]:
        stage(writer, **tags)
    await settle(store, writer)
    await asyncio.sleep(11)  # A checkpoint saves the entries.
    files, key = store._components.dispatcher.queues.files, ("T", 0)
    good = files.read(key, 5, 1)
    files.save((), [Run(key, 5, good[:-8] + bytes(8), False)])  # The hash of no tag.
    assert store.pull_hot("T", 0, 0, 1, 10_000, None).count == 1
    await until(lambda: machine.mended, timeout_s=60)  # By the scrub.
    assert store.pull_hot("T", 0, 0, 32, 10_000, frozenset("A")).count == 7


@simulated
async def test_an_entry_that_leads_to_another_topic_s_record_is_not_believed():
    machine = Machine(NO_SCRUB)
    await fill(await machine.open(), 20)
    await fill(machine.store, 20, "U")
    store = await machine.restart()
    machine.put(QUEUE_FILE, 0, machine.disk.contents(DATA / "consumequeue" / "U" / "0" / QUEUE_FILE.name))
    assert [record.topic for record in await read_queue(store)] == ["T"] * 20


@simulated
async def test_a_rebuild_finishes_though_the_reader_that_began_it_is_cancelled():
    machine = Machine(NO_SCRUB)
    await fill(await machine.open(), 200)
    store = await machine.restart()
    machine.disk.remove_tree(QUEUE_FILE.parent)
    pull = asyncio.create_task(store.pull("T", 0, 0, 1, 1, None))
    await until(lambda: machine.disk.exists(QUEUE_FILE))
    assert pull.cancel()
    await until(lambda: machine.mended)


@pytest.mark.parametrize("harm", ["missing", "short", "offset", "previous", "slot"])
@simulated
async def test_a_damaged_index_file_is_rebuilt_while_sends_go_on(harm):
    machine = Machine(NO_SCRUB)
    offsets = await fill(await machine.open(), COUNT)
    store = await machine.restart()
    path = machine.disk.files(DATA / "index")[1]
    entries = range(file_bytes(7, 1), file_bytes(7, 16), 20)
    match harm:
        case "missing":
            machine.disk.remove(path)
        case "short":
            machine.resize(path, entries[3])
        case "offset":
            for entry in entries:
                machine.disk.flip(path, entry + 11, 1)
        case "previous":
            for entry in entries:
                machine.disk.flip(path, entry + 19, 0x40)
        case "slot":
            machine.put(path, 40, (99).to_bytes(4) * 7)
    found, later = await asyncio.gather(find(store, "all", before=offsets[-1] + 1), fill(store, 20))
    assert [record.log_offset for record in found] == offsets[::-1]
    assert len(machine.mended) == 1
    store = await machine.restart()
    assert [record.log_offset for record in await find(store, "all")] == (offsets + later)[::-1]
    assert store.recovery.lines() == machine.failures == []


@pytest.mark.parametrize("seed", range(25))
@simulated
async def test_after_any_flipped_bytes_no_read_is_wrong_and_the_scrub_makes_every_read_whole(seed):
    pair = await (await Pair().start(tiny(scrub_interval_ms=1000))).restart()
    random, disk = Random(seed), pair.machine.disk
    files = [path for path in disk.files(DATA) if path.parent != DATA]
    for path in random.choices(files, k=6):
        disk.flip(path, random.randrange(len(disk.contents(path))))
    if seed % 2:
        assert await read_queue(pair.store) == pair.records
        assert await find(pair.store, "all") == pair.records[::-1]
    await asyncio.sleep(40)
    pair.machine.fetch = None
    assert await read_queue(pair.store) == pair.records
    assert await find(pair.store, "all") == pair.records[::-1]
    assert [(await find(pair.store, record.keys[0]))[0] for record in pair.records] == pair.records
    assert pair.machine.failures == []


@simulated
async def test_the_scrub_goes_round_a_log_that_keeps_growing():
    machine, replica = Machine(tiny(scrub_interval_ms=1000)), Machine()
    store = await machine.open()
    offsets = await fill(store, 10)
    await copy_log(store, await replica.open())
    machine.fetch = replicas(replica.store)
    for step in range(20):
        if step == 8:
            machine.damage_log(offsets[1] + 100)
        await fill(store, 1)
        await asyncio.sleep(0.3)
    assert len(machine.mended) == 1
