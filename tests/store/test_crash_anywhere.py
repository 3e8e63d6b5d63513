"""Random work, with a crash at a random disk call, judged against a plain model of the log."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from random import Random

import pytest

from kerolox.protocol.batch import encode_batch
from kerolox.protocol.record import Record, decode_record
from kerolox.store import STATE_TOPIC, Chunk, Clear, Delete, DiskFull, DropQueues, Expired, Put, StoreError
from kerolox.store.log.tables import CLOCK_STEPS, EXPIRED, read_expiry
from tests.store.helpers import HOST, find, lead, read_queue, settle, stage, tiny, until
from tests.store.simulated import Machine, run

TOPICS = ("A", "B")
SEGMENT_BYTES = 2048


class Model:
    """The whole history that has not been cut, one chunk for each record or blank."""

    def __init__(self):
        self.chunks, self.records = [], []

    @property
    def end(self):
        return self.chunks[-1].end if self.chunks else 0

    def append(self, chunk):
        assert chunk.offset == self.end
        while self.end < chunk.end:
            position = self.end - chunk.offset
            decoded = decode_record(chunk.data, position)
            data = chunk.data[position : position + decoded.size]
            self.chunks.append(Chunk(self.end, data, self.end + decoded.size))
            self.records += [decoded] if isinstance(decoded, Record) else []

    def cut(self, offset):
        self.chunks = [chunk for chunk in self.chunks if chunk.offset < offset]
        self.records = [record for record in self.records if record.log_offset < offset]
        assert self.end == offset

    def replay(self, end):
        queues, tables, trim = defaultdict(list), defaultdict(dict), 0
        for record in (record for record in self.records if record.log_offset < end):
            queues[record.topic, record.queue_id].append(record)
            for name, *fields in json.loads(record.body) if record.topic == STATE_TOPIC else ():
                if name == "put":
                    tables[fields[0]][fields[1]] = fields[2]
                elif name == "delete" and fields[0] == EXPIRED:
                    topic, queue, first, as_of = read_expiry(fields[1])
                    for each in queues[topic, queue][:first]:
                        tables[EXPIRED][each.log_offset] = each.log_offset < as_of
                elif name == "delete":
                    tables[fields[0]].pop(fields[1], None)
                elif name == "clear":
                    tables[fields[0]].clear()
                elif name == "drop_queues":
                    for key in [key for key in queues if key[0] == fields[0]]:
                        del queues[key]
                elif name == "trim":
                    trim = fields[0]
        return queues, tables, trim


class Trial:
    def __init__(self, seed):
        self.random = random = Random(seed)
        settings = tiny(
            segment_size_bytes=SEGMENT_BYTES,
            queue_file_entries=random.choice([3, 50]),
            index_entries=random.choice([6, 200, 450]),
            retention_bytes=random.choice([None, 4 * SEGMENT_BYTES]),
            checkpoint_interval_bytes=random.choice([500, 10**6]),
            checkpoint_interval_ms=300,
            retention_interval_ms=50,
            scrub_interval_ms=100,
            disk_reserve_bytes=4096,
        )
        self.machine = Machine(settings, seed)
        self.machine.disk.cached_share = random.choice([0, 0.5, 1])
        self.model = Model()
        self.durable = self.confirmed = 0  # What the store has ever claimed.
        self.seeded_to = 0  # A reseeded store is whole only once it knows this much to be confirmed.
        self.reseeding = self.has_faulted = False

    async def run(self, lives):
        machine = self.machine
        for _ in range(lives):
            self.arm()
            try:
                await self.live()
            except (StoreError, TimeoutError):
                if not self.has_faulted:
                    raise
            assert self.has_faulted or not machine.failures
            assert all("had expired" in line for line in machine.mended), (
                "a crash must never look like damage"
            )
            await self.die()
        self.has_faulted = False
        await self.start()
        await self.check_settled()
        await machine.store.close()
        assert machine.disk.open_files == 0

    def arm(self):
        """Let the disk die, or fail one sync, at a random call."""
        machine, calls_left = self.machine, int(self.random.choice([60, 600, 6000]) * self.random.random())
        fail_one_sync = self.random.random() < 0.2
        self.has_faulted = False
        machine.failures.clear()

        def sync_fails(path):
            machine.disk.sync_fails = lambda path: False
            self.has_faulted = True
            return True

        def count(call, path):
            nonlocal calls_left
            calls_left -= 1
            if calls_left == 0 and fail_one_sync:
                machine.disk.sync_fails = sync_fails
            elif calls_left == 0:
                self.has_faulted = True
                machine.freeze()

        machine.disk.before_call = count

    async def die(self):
        machine, random = self.machine, self.random
        if machine.store and random.random() < 0.2:
            await machine.store.close()
        await (machine.cut_power() if random.random() < 0.6 else machine.kill())
        machine.disk.sync_fails = lambda path: False
        machine.disk.unfill()

    async def start(self):
        store = await self.machine.open()
        assert not any("damaged" in line for line in store.recovery.lines()), store.recovery.lines()
        assert self.durable <= store.log_end <= self.model.end
        assert store.dispatched == store.confirmed <= max(self.confirmed, store.log_start)
        if not self.reseeding:
            self.model.cut(store.log_end)
        self.machine.listen(on_durable=lambda: setattr(self, "durable", store.durable_end))
        await self.finish_reseeding()
        await self.check()

    async def live(self):
        await self.start()
        steps = [self.write] * 6 + [self.truncate, self.check_settled, self.fill_disk, self.reseed]
        for _ in range(6):
            await self.random.choice(steps)()

    async def confirm_all(self):
        self.confirmed = self.machine.store.log_end
        await settle(self.machine.store)

    async def write(self):
        store, random = self.machine.store, self.random
        await self.confirm_all()
        writer = await lead(store, self.model.append)
        for _ in range(random.randint(1, 25)):
            with suppress(DiskFull):
                self.stage_something(writer)
            if random.random() < 0.3:
                await asyncio.sleep(random.choice([0, 0.001, 0.06, 0.25]))
                self.confirmed = max(self.confirmed, random.choice([store.durable_end, store.log_end, 0]))
                store.confirm(self.confirmed)
        writer.close()

    def stage_something(self, writer):
        random = self.random
        topic, queue, key = random.choice(TOPICS), random.randrange(2), f"k{random.randrange(3)}"
        self.machine.clock_shift_ms += random.choice([0, 0, 0, -5000, 3000])
        kind = random.random()
        if kind < 0.7:
            body = random.randbytes(random.choice([0, 20, 200, 700]))
            stage(writer, body, topic, queue, KEYS=key, TAGS=random.choice("xy"))
        elif kind < 0.8:
            writer.stage_items(
                topic, queue, 0, 1, HOST, 0, encode_batch([(0, b"item", b"")] * random.randint(1, 6)), False
            )
        else:
            changes = [Put(topic, key, random.random())] * 3 + [Delete(topic, key), Clear(topic)]
            writer.stage_changes(random.sample([*changes, DropQueues(topic)], 2))

    async def truncate(self):
        store = self.machine.store
        boundaries = [chunk.offset for chunk in self.model.chunks if chunk.offset >= self.confirmed]
        if boundaries:
            offset = self.random.choice(boundaries)
            await store.sync()
            self.durable = min(self.durable, offset)
            await store.truncate(offset)
            self.model.cut(offset)

    async def fill_disk(self):
        self.machine.disk.fill(self.random.choice([0, 3000, 8000]))
        await self.write()
        await self.write()
        self.machine.disk.unfill()
        await asyncio.sleep(1.1)

    async def reseed(self):
        """Become the slave of a master that has the whole history, and has confirmed it."""
        await self.confirm_all()
        self.reseeding, self.durable, self.seeded_to = True, 0, self.model.end
        await self.machine.store.reset(self.model.replay(self.model.end)[2])
        await self.finish_reseeding()

    async def finish_reseeding(self):
        store = self.machine.store
        for chunk in self.model.chunks if self.reseeding else ():
            if chunk.offset >= store.log_end:
                store.append_copy(chunk)
                store.confirm(chunk.end)
                await asyncio.sleep(self.random.choice([0, 0.02]))
        store.confirm(self.seeded_to)
        await until(lambda: store.dispatched >= self.seeded_to)
        self.reseeding = False

    async def check_settled(self):
        await self.confirm_all()
        await self.check()

    async def check(self):
        """Retention may move the log's start under a check, which then starts again."""
        store = self.machine.store
        while True:
            log_start, dispatched = store.log_start, store.dispatched
            try:
                return await self.compare(store, log_start)
            except (AssertionError, Expired):
                if (store.log_start, store.dispatched) == (log_start, dispatched):
                    raise

    async def compare(self, store, log_start):
        queues, tables, trim = self.model.replay(store.dispatched)
        assert log_start <= trim
        times = [record.store_ms for record in self.model.records]
        steps = {int(at) for at in self.model.replay(self.model.end)[1][CLOCK_STEPS]}
        assert sum(later < earlier for earlier, later in pairwise(times)) <= len(steps)
        offset, data = log_start, b""
        while offset < store.log_end:
            chunk = await store.read_chunk(offset, 5000)
            offset, data = chunk.end, data + chunk.data
        assert data == b"".join(chunk.data for chunk in self.model.chunks if chunk.offset >= log_start)
        for topic in TOPICS:
            assert store.state.table(topic) == tables[topic]
            kept = []
            for queue in range(2):
                everything = queues[topic, queue]
                assert [record.queue_offset for record in everything] == list(range(len(everything)))
                live = [
                    record
                    for record in everything
                    if record.log_offset >= log_start and not tables[EXPIRED].get(record.log_offset)
                ]
                assert store.queue_range(topic, queue) == (len(everything) - len(live), len(everything))
                assert await read_queue(store, topic, queue) == live
                tagged = await read_queue(store, topic, queue, frozenset("x"))
                assert tagged == [record for record in live if record.tag == "x"]
                kept += live
            kept.sort(key=lambda record: -record.log_offset)
            assert await find(store, "k0", topic) == [record for record in kept if record.keys == ["k0"]]


@pytest.mark.parametrize("seed", [*range(40), 237])  # The last has a look-up behind a failed index write.
def test_a_crash_at_any_disk_call_loses_nothing_durable(seed):
    run(Trial(seed).run(lives=8))


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(40, 300))
def test_many_more_crashes_lose_nothing_durable(seed):
    run(Trial(seed).run(lives=8))
