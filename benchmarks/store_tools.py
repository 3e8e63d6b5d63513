"""How fast `kerolox store import`, `verify` and `export` read a log of 1 KiB messages."""

import json
import os
import random
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.errors import BenchmarkError
from benchmarks.report import MIB, progress, say, spread, table, verdict
from kerolox.protocol.address import Address
from kerolox.protocol.record import encode_record
from kerolox.protocol.record_layout import BLANK_BYTES, CHECKSUM_BYTES, encode_blank

TARGET_MB_PER_S = 50
SEGMENT_BYTES = 256 * MIB
BODY_BYTES = 1024
QUEUES = 8
TOPIC = "bench"
POLL_S = 0.02

_HOST = Address("127.0.0.1", 10911).pack()


class _Run(NamedTuple):
    wall_s: float
    cpu_s: float
    memory_mib: float


def as_rocketmq_writes(record: bytes, properties: bytes) -> bytes:
    """One of our records without its whole-record checksum."""
    size = len(record) - CHECKSUM_BYTES
    return (
        size.to_bytes(4) + record[4 : size - len(properties) - 2] + len(properties).to_bytes(2) + properties
    )


def measure(scratch: Path, rounds: int, messages: int) -> None:
    progress(f"writing a RocketMQ store of {messages:,} messages")
    source, data, exported = (scratch / f"store-tools-{name}" for name in ("source", "data", "exported"))
    megabytes = _write_store(source, messages) / 1e6
    paths = {"import": (source, data), "verify": (data,), "export": (data, exported)}
    runs: dict[str, list[_Run]] = {name: [] for name in paths}
    for _ in range(rounds):
        for name in paths:
            progress(f"store {name}")
            run, report = _run(name, paths[name], scratch / "store-tools.json")
            if report["records"] < messages:
                raise BenchmarkError(f"store {name} saw {report['records']:,} of {messages:,} messages")
            runs[name].append(run)
        shutil.rmtree(data)
        shutil.rmtree(exported)
    shutil.rmtree(source)

    def row(name: str) -> list[str]:
        rates = [megabytes / run.wall_s for run in runs[name]]
        return [
            f"`store {name}`",
            spread(rates, ".0f"),
            spread([megabytes / run.cpu_s for run in runs[name]], ".0f"),
            f"{max(run.memory_mib for run in runs[name]):.0f}",
            "none" if name == "export" else f"{TARGET_MB_PER_S}: {verdict(min(rates) >= TARGET_MB_PER_S)}",
        ]

    say("### Store tools")
    say(
        f"{messages:,} messages of 1 KiB, each with a tag, a key and a unique id: {megabytes:,.0f} MB of "
        "log in the page cache. A time runs from the command's start to its exit, fsyncs included."
    )
    head = ["Command", "MB a second", "MB a second of CPU", "Peak memory, MiB", "Target for the least"]
    table(head, map(row, paths))


def _run(name: str, paths: tuple[Path, ...], output: Path) -> tuple[_Run, Any]:
    command = [sys.executable, "-m", "kerolox.admin", "store", name, *map(str, paths), "--json"]
    with output.open("wb") as file:
        started_at = time.perf_counter()
        pid = os.posix_spawn(
            command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, file.fileno(), 1)]
        )
        peak_kib = 0  # Not `ru_maxrss`, which starts from that of this process.
        while not (ended := os.wait4(pid, os.WNOHANG))[0]:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
                peak_kib = int(found[1])
            time.sleep(POLL_S)
    _, status, usage = ended
    run = _Run(time.perf_counter() - started_at, usage.ru_utime + usage.ru_stime, peak_kib / 1024)
    if status:
        raise BenchmarkError(f"store {name} failed: {output.read_text()[:2000]}")
    return run, json.loads(output.read_text())


def _write_store(path: Path, messages: int) -> int:
    """Return the log's size."""
    (path / "commitlog").mkdir(parents=True)
    (path / "config").mkdir()
    topics = {TOPIC: {"topicName": TOPIC, "readQueueNums": QUEUES, "writeQueueNums": QUEUES, "perm": 6}}
    (path / "config/topics.json").write_text(json.dumps({"topicConfigTable": topics}))
    body, now_ms = random.Random(0).randbytes(BODY_BYTES), int(time.time() * 1000)
    offset = number = 0
    while number < messages:
        offset = -(-offset // SEGMENT_BYTES) * SEGMENT_BYTES
        with (path / f"commitlog/{offset:020d}").open("wb") as file:
            file.truncate(SEGMENT_BYTES)
            while number < messages:
                properties = (
                    b"MSG_REGION\x01DefaultRegion\x02UNIQ_KEY\x01%032X\x02CLUSTER\x01DefaultCluster\x02TAGS\x01paid\x02"
                    b"KEYS\x01order-%d\x02WAIT\x01true\x02TRACE_ON\x01true\x02" % (number, number)
                )
                place = (number % QUEUES, number // QUEUES, offset)
                record = encode_record(
                    TOPIC.encode(), *place, 0, 0, now_ms, _HOST, now_ms, _HOST, 0, body, properties
                )
                record = as_rocketmq_writes(record, properties)
                if len(record) + BLANK_BYTES > (left := SEGMENT_BYTES - offset % SEGMENT_BYTES):
                    file.write(encode_blank(left))
                    break
                file.write(record)
                offset, number = offset + len(record), number + 1
            file.flush()
            os.fsync(file.fileno())
    return offset
