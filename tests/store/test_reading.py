import asyncio
import itertools
import struct
import threading
from contextlib import closing

import pytest

from kerolox.protocol.hashing import java_hash
from kerolox.protocol.record import decode_records, encode_record
from kerolox.store import Expired, Store
from kerolox.store.disk import Disk
from kerolox.store.host import Host
from kerolox.store.log.maps import MAX_MAPS
from kerolox.store.log.repair import Unconfirmed
from kerolox.store.log.segments import Segments
from kerolox.store.views import queues
from kerolox.store.workers import READER_THREADS
from tests.store.helpers import FOR_EVER, HOST, fill, find, lead, read_queue, settle, stage, tiny, until
from tests.store.simulated import Machine, simulated

TWINS = ("Aa", "BB")  # They have the same Java hash.


async def store_with(*messages, settings=None):
    machine = Machine(settings or tiny())
    writer = await lead(await machine.open())
    for message in messages:
        stage(writer, **message)
    writer.close()
    await settle(machine.store)
    return machine


@pytest.mark.parametrize("cold", [False, True])
@simulated
async def test_a_pull_stops_at_its_limits_but_the_first_match_always_goes_out(cold):
    machine = await store_with(*[{"body": bytes(88)}] * 6)
    store = await machine.restart()
    machine.disk.cached_share = 0 if cold else 1
    assert (store.pull_hot("T", 0, 1, 3, 10_000, None) is None) == cold
    for max_messages, max_bytes, count in (
        (3, 10_000, 3),
        (32, 400, 2),
        (32, 399, 1),
        (32, 1, 1),
        (32, 9999, 5),
    ):
        request = ("T", 0, 1, max_messages, max_bytes, None)
        pulled = store.pull_hot(*request) or await store.pull(*request)
        assert (pulled.count, pulled.next_offset, len(pulled.data)) == (count, 1 + count, 200 * count)


@simulated
async def test_a_hot_pull_still_works_after_a_checkpoint_has_emptied_the_buffer():
    machine = await store_with({}, {})
    await asyncio.sleep(11)
    assert machine.store.pull_hot("T", 0, 0, 32, 1000, None).count == 2


@simulated
async def test_a_pull_of_what_is_not_there_is_expired():
    store = (await store_with({})).store
    for request in (("T", 0, 1), ("T", 0, -1), ("T", 1, 0), ("U", 0, 0)):
        assert store.pull_hot(*request, 1, 1, None) is None
        with pytest.raises(Expired):
            await store.pull(*request, 1, 1, None)


@pytest.mark.parametrize("cold", [False, True])
@simulated
async def test_the_tag_is_checked_on_the_record_before_any_limit_applies(cold):
    assert java_hash(TWINS[0]) == java_hash(TWINS[1])
    machine = await store_with({"TAGS": "Aa"}, {}, {"TAGS": "订单"}, {"TAGS": "Aa"}, {"TAGS": "BB"})
    store = await machine.restart()
    machine.disk.cached_share = 0 if cold else 1
    request = ("T", 0, 0, 1, 10_000, frozenset(["BB"]))
    pulled = store.pull_hot(*request) or await store.pull(*request)
    assert ([record.tag for record in decode_records(pulled.data)], pulled.next_offset) == (["BB"], 5)
    assert len(await read_queue(store, tags=frozenset(["订单", "Aa"]))) == 3


@simulated
async def test_a_filter_that_matches_nothing_scans_a_bounded_stretch():
    machine = await store_with(*[{"TAGS": "a"}] * 1000, settings=tiny(segment_size_bytes=2**20))
    assert machine.store.pull_hot("T", 0, 0, 32, 1000, frozenset("b")) == (b"", 0, 800)


@simulated
async def test_reads_keep_a_bounded_number_of_maps():
    machine = Machine(tiny(segment_size_bytes=512, checkpoint_interval_bytes=2**30))
    await fill(await machine.open(), 3 * MAX_MAPS, size=200)
    assert machine.store.pull_hot("T", 0, 0, 1000, 2**20, None).count == 3 * MAX_MAPS
    assert len(machine.store._components.log.maps._maps) == MAX_MAPS


@simulated
async def test_seeking_by_time_follows_rocketmq_s_boundaries():
    machine = Machine()
    store = await machine.open()
    assert await store.offset_at_time("T", 0, 5) == 0
    for _ in range(3):
        await fill(store, 4)
        machine.clock_shift_ms += 1000
    first, middle, last = [await store.store_time("T", 0, offset) for offset in (0, 4, 8)]
    times = (first - 1, first, middle - 1, middle, middle + 1, last, last + 1)
    assert [await store.offset_at_time("T", 0, time) for time in times] == [0, 0, 4, 4, 8, 8, 12]
    assert [await store.offset_at_time("T", 0, time, True) for time in times] == [0, 3, 3, 7, 7, 11, 11]
    assert await store.store_time("T", 0, 12) is None


@simulated
async def test_only_the_start_of_a_real_record_is_found_by_offset():
    forged = encode_record(b"T", 0, 0, 88, 0, 0, 1, HOST, 1, HOST, 0, b"forged", b"")
    nonsense = struct.pack(">II20xq", 91, 0xDAA320A7, 88 + len(forged)).ljust(91, b"\xff")
    store = (await store_with({"body": forged + nonsense}, {"body": bytes(3800)})).store
    found = [offset for offset in (*range(-1, 600), 4096, 2**63) if await store.find_by_offset(offset)]
    assert found == [0, 4096]


@simulated
async def test_topic_and_key_are_checked_on_the_record_before_any_limit_applies():
    machine = await store_with(
        {"topic": "Aa", "KEYS": "Aa", "body": b"wanted"},
        *[{"topic": "Aa", "KEYS": "BB"}, {"topic": "BB", "KEYS": "Aa"}] * 20,
    )
    assert [record.body for record in await find(machine.store, "Aa", "Aa", limit=1)] == [b"wanted"]


@simulated
async def test_the_time_is_checked_on_the_record_and_not_on_the_index_s_whole_seconds():
    machine = Machine()
    store = await machine.open()
    for _ in range(30):
        await fill(store, 1)
        machine.clock_shift_ms += 300
    times = [record.store_ms for record in await read_queue(store)]
    for low in range(28):
        found = await store.find_by_key("T", "all", times[low], times[low + 2] - 1, 2, 10_000)
        assert [record.store_ms for record in decode_records(b"".join(found))] == [times[low + 1], times[low]]


@simulated
async def test_the_unique_key_and_every_key_are_indexed():
    machine = await store_with({"KEYS": " 订单  b b 😀", "UNIQ_KEY": "U1"}, {"KEYS": "U1"})
    store = await machine.restart()
    assert [len(await find(store, key)) for key in ("订单", "b", "😀", "U1", "", "b b")] == [1, 1, 1, 2, 0, 0]
    assert [record.log_offset for record in await find(store, "U1", unique=True)] == [0]


@pytest.mark.parametrize("index_entries", [16, 10_000])
@simulated
async def test_a_key_s_messages_can_be_paged_through(index_entries):
    store = await Machine(tiny(segment_size_bytes=2**16, index_slots=1, index_entries=index_entries)).open()
    offsets = await fill(store, 600)
    seen, before = [], None
    while page := await find(store, "all", limit=250, before=before):
        seen += [record.log_offset for record in page]
        before = seen[-1]
    assert seen == offsets[::-1]
    assert len(await store.find_by_key("T", "all", *FOR_EVER, 100, 1)) == 1


@simulated
async def test_a_peer_gets_raw_bytes_only_from_the_durable_log_and_is_told_if_they_are_unconfirmed():
    machine = Machine()
    store = await machine.open()
    await fill(store, 30)
    writer = await lead(store)
    stage(writer)
    await asyncio.sleep(1)
    assert await store.read_raw(4000, 200) == machine.log_bytes()[4000:4200]
    assert not isinstance(await store.read_raw(store.confirmed - 2, 2), Unconfirmed)
    assert isinstance(await store.read_raw(store.confirmed - 1, 2), Unconfirmed)
    for offset, size in ((store.durable_end - 1, 2), (-1, 2), (0, 0), (0, -1)):
        assert await store.read_raw(offset, size) is None


@simulated
async def test_a_cancelled_reader_harms_nothing():
    machine = Machine()
    await fill(await machine.open(), 30)
    store = await machine.restart()
    for delay_ms in range(0, 40, 2):
        reads = asyncio.gather(read_queue(store), find(store, "all"), store.sync(), return_exceptions=True)
        await asyncio.sleep(delay_ms / 1000)
        reads.cancel()
        await asyncio.gather(reads, return_exceptions=True)
    assert (len(await read_queue(store)), len(await find(store, "all")), machine.failures) == (30, 30, [])


@simulated
async def test_hot_pulls_of_saved_entries_stay_right_as_queues_grow_and_read_ahead_is_bounded(monkeypatch):
    monkeypatch.setattr(queues, "READ_AHEAD_ENTRIES", 4)
    monkeypatch.setattr(queues, "MAX_READ_AHEAD_BYTES", 800)
    store = await Machine(tiny(queue_file_entries=16)).open()
    for held in (9, 18, 27):
        await fill(store, 27, queues=3)
        await asyncio.sleep(11)  # A checkpoint saves the entries.
        for queue, first in itertools.product(range(3), [*range(held), 3, held - 1, 0]):
            records = decode_records(store.pull_hot("T", queue, first, 3, 10_000, None).data)
            wanted = range(first, min(first + 3, held, 16 if first < 16 else held))  # A pull reads one file.
            assert [record.body.split()[0] for record in records] == [b"%d-%d" % (queue, n) for n in wanted]
    assert len(store._components.dispatcher.queues._read_ahead) == 2


@pytest.mark.parametrize("cached_share", [0, 0.3, 0.8])
@simulated
async def test_a_backlog_is_read_whole_however_much_of_it_is_in_memory(cached_share):
    machine = Machine(tiny(queue_file_entries=16))
    offsets = await fill(await machine.open(), 120, queues=3)
    store = await machine.restart()
    machine.disk.cached_share = cached_share
    assert [record.log_offset for record in await read_queue(store, queue=1)] == offsets[1::3]
    assert machine.mended == []


async def test_the_kernel_decides_what_is_read_on_the_loop(tmp_path):
    settings = tiny(segment_size_bytes=2**20, queue_file_entries=1000)
    store = await Store.open(tmp_path, settings, Host())
    await fill(store, 200, size=1000)
    await store.close()
    store = await Store.open(tmp_path, settings, Host())
    try:
        request = ("T", 0, 10, 32, 2**20, None)
        read = await store.pull(*request)  # Which leaves it in the page cache.
        assert (store.pull_hot(*request), read.count) == (read, 32)
    finally:
        await store.close()


def test_a_map_gives_no_byte_of_a_page_that_is_not_in_memory(tmp_path):
    with closing(Disk().open(tmp_path / "file", create=True)) as file:
        file.write(0, b"a" * 2**16)
        mapping = file.map(5, 2**20)
    assert mapping.resident(10, 3) == b"aaa"
    assert len(mapping.resident(10, 2**19)) == 2**16 - 15  # Past the file's end, a touch would be fatal.
    assert [len(mapping.resident(at, 10)) for at in (2**16, 2**20, -6)] == [0, 0, 0]


async def test_readers_that_wait_for_the_disk_hold_up_neither_each_other_nor_a_slave(tmp_path, monkeypatch):
    store = await Store.open(tmp_path, tiny(), Host())
    await fill(store, 3)
    waiting, go_on, read = [], threading.Event(), Segments.read

    def held(segments, offset, size):
        if threading.current_thread().name.startswith("store-read"):
            waiting.append(offset)
            go_on.wait(60)
        return read(segments, offset, size)

    monkeypatch.setattr(Segments, "read", held)
    pulls = asyncio.gather(*[store.pull("T", 0, 0, 32, 10_000, None) for _ in range(2 * READER_THREADS)])
    try:
        await until(lambda: len(waiting) == READER_THREADS)
        assert (await asyncio.wait_for(store.read_chunk(0, 4096), 10)).end == store.log_end
    finally:
        go_on.set()
        assert {pulled.count for pulled in await pulls} == {3}
        await store.close()
