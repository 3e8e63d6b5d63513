"""Import, on stores that are written by hand. tests/stock/test_migration.py has real RocketMQ write one."""

import fcntl
import signal
import subprocess
import sys
import time

import pytest

from kerolox.node.transfer.rocketmq_files import TIMER_CHECK
from kerolox.protocol.address import Address
from kerolox.protocol.record import decode_records
from kerolox.store import DamagedLog, StoreError, StoreSettings
from kerolox.store.log.parked_records import Kind
from tests.admin.shell import wait_for
from tests.chaos.support import until
from tests.node.transfer.stores import (
    MIB,
    RocketStore,
    damage,
    fingerprint,
    old_id,
    opened,
    refusal,
    rows,
    store,
    within,
)
from tests.store.helpers import copy_log, find, lead, read_queue, replicas, settle, stage

HALVES, OUTCOMES = "RMQ_SYS_TRANS_HALF_TOPIC", "RMQ_SYS_TRANS_OP_HALF_TOPIC"


@pytest.fixture
def old(tmp_path):
    return RocketStore(tmp_path / "old")


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def imported(old, data, *options):
    before = fingerprint(old.path)
    (report,) = rows("import", old.path, data, *options)
    assert fingerprint(old.path) == before
    store("verify", data)
    return report


def queue(data, topic="T", number=0):
    return [
        (each.queue_offset, each.body)
        for each in within(data, lambda store: read_queue(store, topic, number))
    ]


def table(data, name):
    async def read(store):
        return dict(store.state.table(name))

    return within(data, read)


def pending(data):
    async def read(store):
        return {each.message.body: each async for each in store.pending()}

    return within(data, read)


def test_a_log_that_starts_late_keeps_its_offsets_and_those_of_emptied_queues(tmp_path, data):
    old = RocketStore(tmp_path / "old", start=7 * MIB)
    old.next["T", 0], old.next["T", 1] = 2500, 41
    old.entry("T", 1, 3 * MIB, 200)
    offsets = [old.put(body=bytes([n]) * 300_000, KEYS=f"k{n}") for n in range(8)]
    old.config("consumerOffset.json", '{\n\t"offsetTable":{\n\t\t"T@g":{0:2503,1:42\n\t\t}\n\t}\n}')
    old.config(
        "subscriptionGroup.json", '{"subscriptionGroupTable":{"g":{"retryMaxTimes":"3"},"TOOLS_CONSUMER":{}}}'
    )
    report = imported(old, data)
    assert (report["log_start"], report["segment_size_bytes"], report["groups"], report["notes"]) == (
        7 * MIB,
        MIB,
        1,
        [],
    )
    assert table(data, "offsets/T") == {"g/0": 2503, "g/1": 42}
    assert table(data, "group_settings")["g"]["retryMaxTimes"] == 3

    async def check(store):
        found = await read_queue(store)
        assert [(each.queue_offset, str(each.id)) for each in found] == [
            (2500 + n, old_id(at)) for n, at in enumerate(offsets)
        ]
        assert [each.log_offset for each in await find(store, "k5")] == [offsets[5]]
        writer = await lead(store)
        assert [stage(writer, queue=number)[1] for number in range(3)] == [2508, 42, 0]

    within(data, check)


def test_records_that_kerolox_never_writes_are_read_as_rocketmq_reads_them(old, data):
    long_topic = "%RETRY%" + "g" * 200
    old.put(body=b"first", host=Address("2001:db8::1", 10911).pack())
    hidden = [old.put(body=b"no", sys_flag=state, KEYS="k") for state in (4, 12)]
    long = old.put(long_topic, body=b"long", KEYS="k")
    old.put(body=b"second", sys_flag=8, KEYS="k")
    assert long_topic in imported(old, data, "--leave-behind")["notes"][0]
    assert queue(data) == [(0, b"first"), (1, b"second")]

    async def check(store):
        assert [each.body for each in await find(store, "k")] == [b"second"]
        assert decode_records(await store.find_by_offset(long))[0].topic == long_topic
        assert [await store.find_by_offset(offset) for offset in hidden] == [None, None]
        assert store.origin.addresses == ("[2001:db8::1]:10911", "192.0.2.7:10911")

    within(data, check)
    store("export", data, data.with_name("back"))
    assert rows("inspect", data.with_name("back"), "--topic", long_topic, "--queue", 0)[0]["body"] == "long"


@pytest.mark.parametrize("clean", [True, False])
def test_deleted_topics_stay_deleted_and_their_next_lives_are_whole(old, data, clean):
    for number in (0, 0, 2):
        old.put("T", number, b"dead", KEYS="k")
    old.put("gone", body=b"dead")
    old.delete("T")
    old.delete("gone")
    old.put("T", 1, b"before the restart shows", KEYS="k")
    old.put("T", 0, b"new", KEYS="k")
    if not clean:
        (old.path / "abort").touch()
    imported(old, data)
    assert [queue(data, "T", number) for number in range(3)] == [
        [(0, b"new")],
        [(0, b"before the restart shows")],
        [],
    ]
    assert queue(data, "gone") == []
    assert len(within(data, lambda store: find(store, "k"))) == 2


@pytest.mark.parametrize(("written", "served"), [([0, 1, 5, 6], [3, 4, 5, 6]), ([0, 1, 1, 2], [0, 1, 2, 3])])
def test_offsets_that_jump_or_repeat_move_only_upwards(old, data, written, served):
    for number, queue_offset in enumerate(written):
        old.next["T", 0] = queue_offset
        old.put(body=b"%d" % number)
    assert "jumped or repeated" in imported(old, data)["notes"][0]
    assert queue(data) == [(offset, b"%d" % number) for number, offset in enumerate(served)]


def test_light_queues_keep_their_offsets_and_lose_only_what_a_deletion_took(old, data):
    def put(topic, body, place):
        offset = old.put(topic, body=body, INNER_MULTI_DISPATCH="%LMQ%a", INNER_MULTI_QUEUE_OFFSET=place)
        old.entry("%LMQ%a", 0, offset, old.end - offset)

    for place, topic in enumerate(["T", "gone", "T", "T"]):
        put(topic, b"%d" % place, place)
    old.delete("gone")
    old.config("lmqConsumerOffset.json", '{"lmqOffsetTable":{"%LMQ%a@g":3}}')
    imported(old, data)
    assert [body for _, body in queue(data, "%LMQ%a")] == [b"2", b"3"]
    assert [body for _, body in queue(data)] == [b"0", b"2", b"3"]
    assert table(data, "offsets/%LMQ%a") == {"g/0": 3}


def test_a_clock_that_went_back_hides_no_key(old, data):
    old.put(KEYS="k")
    old.now_ms -= 3600_000
    early, early_ms = old.put(KEYS="k"), old.now_ms
    imported(old, data)

    async def check(store):
        assert len(await find(store, "k")) == 2
        found = await store.find_by_key("T", "k", early_ms - 1, early_ms + 1, 10, MIB)
        assert [each.log_offset for each in decode_records(b"".join(found))] == [early]

    within(data, check)


def test_a_crash_loses_only_the_torn_tail_and_no_group_stands_past_the_end(old, data):
    offsets = [old.put(body=b"%d" % n * 50) for n in range(5)]
    (old.path / "abort").touch()
    (old.path / "checkpoint").write_bytes((old.now_ms - 3).to_bytes(8).ljust(4096, b"\0"))
    damage(old.path, offsets[3] + 100)
    (old.path / f"commitlog/{MIB:020d}").touch()
    old.config("consumerOffset.json", '{"offsetTable":{"T@g":{0:')
    old.config("consumerOffset.json.bak", '{"offsetTable":{"T@g":{0:5}}}')
    (old.path / "config/topics.json").rename(old.path / "config/topics.json.bak")
    notes = " ".join(imported(old, data)["notes"])
    assert all(
        words in notes for words in ("topics.json.bak", "consumerOffset.json.bak", "left out", "cleanly")
    )
    assert [offset for offset, _ in queue(data)] == [0, 1, 2]
    assert table(data, "offsets/T") == {"g/0": 3}


def test_records_that_rocketmq_cut_long_ago_do_not_come_back(old, data):
    offsets = [old.put(body=b"stale" * 20) for _ in range(4)]
    old.end, old.next["T", 0] = offsets[1], 1
    old.put(body=b"fresh")
    imported(old, data)
    assert queue(data) == [(0, b"stale" * 20), (1, b"fresh")]


def test_damage_in_mid_log_is_refused_unless_it_is_to_be_skipped(old, data):
    offsets = [old.put(body=b"%d" % n) for n in range(4)]
    damage(old.path, offsets[1] + 88, b"!")
    assert f"log offset {offsets[1]}" in refusal("import", old.path, data)
    assert not data.exists()
    assert imported(old, data, "--skip-damage")["losses"] == [
        {"topic": "T", "queue": 0, "first": 1, "last": 1, "messages": 1}
    ]
    assert queue(data) == [(0, b"0"), (2, b"2"), (3, b"3")]


def test_only_what_was_still_pending_is_parked(old, data):
    now_ms, hour_ms = old.now_ms // 1000 * 1000, 3600_000

    def park(topic, name, queue=0, **more):
        properties = {"REAL_TOPIC": "T", "REAL_QID": 1, "UNIQ_KEY": name} | more
        return old.put(topic, queue, name.encode(), **properties)

    def deliver(name):
        old.put("T", 1, name.encode(), UNIQ_KEY=name)

    park("SCHEDULE_TOPIC_XXXX", "delay done", code=now_ms)
    park("SCHEDULE_TOPIC_XXXX", "delay done lately", code=now_ms + 500)
    deliver("delay done lately")
    park("SCHEDULE_TOPIC_XXXX", "delay", code=now_ms + hour_ms)
    park("SCHEDULE_TOPIC_XXXX", "retry", queue=17, REAL_TOPIC="%RETRY%g", REAL_QID=0, retries=2)
    retry_ms = old.now_ms + 2 * hour_ms
    old.config("delayOffset.json", '{"offsetTable":{1:1}}')

    timers = "rmq_sys_wheel_timer"
    park(timers, "timer done", TIMER_OUT_MS=now_ms - 5000)
    park(timers, "timer done lately", TIMER_OUT_MS=now_ms)
    deliver("timer done lately")
    park(timers, "timer", TIMER_OUT_MS=now_ms + hour_ms, TIMER_DELIVER_MS=now_ms + hour_ms + 7)
    park(timers, "rolled", TIMER_OUT_MS=now_ms + hour_ms)
    park(timers, "rolled", TIMER_OUT_MS=now_ms + hour_ms, TIMER_ROLL_TIMES=1)
    park(timers, "recalled", TIMER_OUT_MS=now_ms + hour_ms)
    park(timers, "recall", TIMER_OUT_MS=now_ms + hour_ms, TIMER_DEL_UNIQKEY="T+recalled")
    park(timers, "never read", TIMER_OUT_MS=now_ms - 5000)
    (old.path / "config/timercheck").write_bytes(TIMER_CHECK.pack(now_ms, 0, 7, 7))

    for name in (
        "given up",
        "half",
        "rolled back",
        "committed lately",
        "rolled back late",
        "half",
        "rolled back late",
    ):
        park(HALVES, name, PGROUP="p")
    old.put(OUTCOMES, body=b"2,4,", TAGS="d")
    deliver("committed lately")
    old.config("consumerOffset.json", f'{{"offsetTable":{{"{HALVES}@CID_RMQ_SYS_TRANS":{{0:1}}}}}}')

    assert imported(old, data)["pending"] == {"timer": 3, "delay": 1, "retry": 1, "half": 1}
    found = pending(data)
    assert found.keys() == {b"delay", b"retry", b"timer", b"rolled", b"never read", b"half"}
    assert [found[name].due_ms for name in (b"delay", b"retry", b"timer")] == [
        now_ms + hour_ms,
        retry_ms,
        now_ms + hour_ms + 7,
    ]
    assert (found[b"retry"].message.topic, found[b"retry"].message.reconsume_times) == ("%RETRY%g", 2)
    assert (found[b"half"].kind, found[b"half"].message[:2]) == (Kind.HALF, ("T", 1))

    # Out and in again: nothing that was settled revives, and nothing that waits is doubled.
    store("export", data, data.with_name("back"))
    assert rows("import", data.with_name("back"), data.with_name("again"))[0]["pending"] == {
        "timer": 5,
        "half": 1,
    }
    assert pending(data.with_name("again")).keys() == found.keys()


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("dledger-n0/data/00000000000000000000", "x", "DLedger"),
        ("batchconsumequeue/T/0/00000000000000000000", "x", "BatchCQ"),
        ("config/topicQueueMapping.json", '{"topicQueueMappingInfoMap":{"T":{}}}', "static topics"),
        ("config/topics.json", "{", "topics.json is not JSON"),
        (
            "config/topics.json",
            '{"topicConfigTable":{"T":{"perm":"rw"}}}',
            "perm of 'T' must be a whole number",
        ),
        ("config/consumerOffset.json", '{"offsetTable":{"T":{}}}', "TOPIC@GROUP"),
        ("identity", "", "Kerolox data directory already"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(old, data, file, content, named):
    old.put()
    (old.path / file).parent.mkdir(parents=True, exist_ok=True)
    (old.path / file).write_text(content)
    assert named in refusal("import", old.path, data)
    assert not data.exists()


def test_config_files_may_have_passed_through_windows(old, data):
    old.put()
    text = '{\r\n"note":"{1:\\"",\r\n"offsetTable":{"T@g":{ 0 : 1 }}}\r\n'
    (old.path / "config/consumerOffset.json").write_bytes(text.encode("utf-16"))
    assert "save it as UTF-8" in refusal("import", old.path, data)
    (old.path / "config/consumerOffset.json").write_bytes(text.encode("utf-8-sig"))
    assert imported(old, data)["offsets"] == 1


def test_a_target_that_holds_anything_is_left_alone(old, data):
    data.mkdir()
    (data / "precious").touch()
    assert "not an empty directory" in refusal("import", old.path, data)
    assert "overlap" in refusal("import", old.path, old.path / "data")
    assert f"Did you mean {old.path}?" in refusal("import", old.path / "config", data)
    assert [file.name for file in data.iterdir()] == ["precious"]


def test_a_store_that_rocketmq_has_locked_is_refused(old, data):
    command = [sys.executable, "-m", "kerolox.admin", "store", "import", old.path, data]
    with (old.path / "lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX, 1)
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "in use" in done.stderr) == (1, True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_import_leaves_nothing_that_starts_and_can_be_run_again(old, data, number):
    old.put()
    stall = (
        "import sys, time; from kerolox.node.transfer import importer; from kerolox.admin.cli import main; "
        "importer.derive = lambda *_: time.sleep(60); main(sys.argv[1:])"
    )
    with subprocess.Popen([sys.executable, "-c", stall, "store", "import", old.path, data]) as job:
        wait_for((data / "unfinished/identity.copy").exists)
        assert "in use" in refusal("import", old.path, data)
        job.send_signal(number)
    if number == signal.SIGKILL:
        with pytest.raises(StoreError, match="interrupted"):
            within(data, read_queue, StoreSettings(MIB))
    else:
        assert (job.returncode, data.exists()) == (130, False)
    assert imported(old, data)["records"] == 1


def test_only_records_below_the_boundary_may_lack_the_checksum(old, data, tmp_path):
    offsets = [old.put(body=b"old" * 20) for _ in range(3)]
    imported(old, data)

    async def check(master):
        async with opened(tmp_path / "slave", master.settings) as slave:
            with pytest.raises(DamagedLog):
                await copy_log(master, slave)
            await slave.adopt(master.origin)
            await copy_log(master, slave)
            damage(data, offsets[1] + 100)
            with master.repairing(lambda: replicas(slave), lambda what: None):
                assert [each.body for each in await read_queue(master)] == [b"old" * 20] * 3
            writer = await lead(master)
            new, _ = stage(writer, TAGS="paid")
            await settle(master, writer)
            damage(data, writer.end - 23, b"X")  # Its body's CRC still holds.
            with pytest.raises(DamagedLog, match=f"log offset {new:,}"):
                await read_queue(master)

    within(data, check)


def test_the_boundary_outlives_the_loss_of_its_file_and_then_of_the_checkpoint(old, data):
    old.put(body=b"old")
    imported(old, data)
    for file in data.glob("origin*"):
        file.unlink()
    assert queue(data) == [(0, b"old")]
    for file in (*data.glob("origin*"), *data.glob("derived*")):
        file.unlink()
    assert rows("salvage", data, data.with_name("saved"))[0]["gaps"] == []
    assert queue(data.with_name("saved")) == [(0, b"old")]


def test_an_imported_node_grows_into_a_cluster_that_outlives_it(old, make_kerolox_cluster):
    offsets = [old.put(body=b"%d" % n * 100_000) for n in range(25)]
    cluster = make_kerolox_cluster(1, settings={"store": {"segment_size": "1MiB"}}, start=False)
    store("import", old.path, cluster["a"].data)
    cluster.start()
    cluster.add()
    cluster.add()
    cluster.wait_until_in_sync()
    cluster.kill("a")
    master = cluster.master(other_than="a")
    cluster.wait_until_ready("b", "c")
    for name in "bc":
        status, message = cluster[name].get(f"/v1/messages/{old_id(offsets[17])}")
        assert (status, message["queue_offset"]) == (200, 17)
    cluster.kill("b", "c")
    assert "192.0.2.7:10911" in (cluster[master].data / "controller.vote").read_text()  # The address book.
    assert "identical" in store("verify", cluster["b"].data, cluster["c"].data).stdout


def test_two_imports_of_one_store_are_not_taken_for_replicas(old, make_kerolox_cluster):
    old.put()
    cluster = make_kerolox_cluster(1, settings={"store": {"segment_size": "1MiB"}}, start=False)
    store("import", old.path, cluster["a"].data)
    cluster.start()
    name = cluster.add(start=False)
    store("import", old.path, cluster[name].data)
    cluster.start(name, wait=False)
    assert cluster.wait_for_exit(name) == 1
    assert "empty data directory" in cluster[name].log()


def test_what_would_be_left_behind_stops_an_import_until_it_is_allowed(old, data):
    old.put()
    old.topics["T"]["attributes"] = {"cleanup.policy": "COMPACTION", "message.type": "FIFO"}
    old.save_topics()
    old.config(
        "subscriptionGroup.json",
        '{"forbiddenTable":{"h":{"T":4}},"subscriptionGroupTable":'
        '{"g":{"retryMaxTimes":3,"groupRetryPolicy":{"type":"EXPONENTIAL"}}}}',
    )
    losses = (
        "cleanup.policy=COMPACTION of the topic 'T'",
        "groupRetryPolicy of the group 'g'",
        "forbidden to 'h'",
    )
    line = refusal("import", old.path, data)
    assert all(loss in line for loss in losses) and not data.exists()
    notes = " ".join(imported(old, data, "--leave-behind")["notes"])
    assert all(loss in notes for loss in losses)
    assert table(data, "topics")["T"]["attributes"] == {"message.type": "FIFO"}
    assert table(data, "group_settings")["g"]["retryMaxTimes"] == 3


def test_an_illegal_name_stops_an_import_until_it_is_allowed(old, data):
    topic, group, reader = "t" * 128, "g" * 121, "r" * 121
    old.put(topic)
    old.config("subscriptionGroup.json", f'{{"subscriptionGroupTable":{{"{group}":{{}}}}}}')
    old.config("consumerOffset.json", f'{{"offsetTable":{{"T@{reader}":{{0:0}}}}}}')
    losses = (f"the topic {topic!r}", f"the group {group!r}", f"the group {reader!r}")
    line = refusal("import", old.path, data)
    assert all(loss in line for loss in losses) and not data.exists()
    notes = " ".join(imported(old, data, "--leave-behind")["notes"])
    assert all(loss in notes for loss in losses) and topic not in table(data, "topics")


@pytest.mark.parametrize("is_used", [False, True])
def test_a_brokers_own_topic_with_an_illegal_name_stops_an_import_only_if_it_has_messages(old, data, is_used):
    old.put()
    if is_used:
        old.put("mq.example.com")
    old.topics["mq.example.com"] = old.topics["T"] | {"perm": 7, "writeQueueNums": 1}
    old.save_topics()
    if is_used:
        assert "the topic 'mq.example.com'" in refusal("import", old.path, data)
    else:
        assert imported(old, data)["topics"] == 1


def test_messages_that_pop_consumers_may_hold_stop_an_import(old, data):
    old.put("rmq_sys_REVIVE_LOG_demo")
    assert "POP consumers" in refusal("import", old.path, data) and not data.exists()


@pytest.mark.soak
def test_old_history_counts_its_age_from_the_first_start(old, make_kerolox_cluster):
    old.now_ms -= 10 * 24 * 3600_000
    for _ in range(350):
        old.put(body=bytes(10_000))
    settings = {"store": {"segment_size": "1MiB", "retention": "4s"}}
    cluster = make_kerolox_cluster(1, settings=settings, start=False)
    store("import", old.path, cluster["a"].data)
    began = time.monotonic()
    cluster.start()
    counts = []

    def is_gone():
        counts.append(cluster["a"].get("/v1/topics/T")[1]["messages"])
        return counts[-1] < 350

    until(is_gone, "the history to expire")
    assert (counts[0], counts[-1]) == (350, 0)
    assert time.monotonic() - began >= 4
