"""Make stores for the tools to work on, RocketMQ's among them, and run the tools as a user does."""

import asyncio
import hashlib
import json
import time
from collections import Counter
from contextlib import asynccontextmanager

from click.testing import CliRunner

from benchmarks.store_tools import as_rocketmq_writes
from kerolox.admin.cli import main
from kerolox.protocol.address import Address
from kerolox.protocol.message_id import MessageId
from kerolox.protocol.properties import encode_properties
from kerolox.protocol.record import encode_record
from kerolox.protocol.record_layout import MAGIC_V2, encode_blank
from kerolox.store import Store
from kerolox.store.host import Host
from kerolox.store.tools.stopped import open_stopped
from kerolox.store.views.queue_entries import ENTRY
from kerolox.store.views.queue_files import BLANK_ENTRY

MIB = 2**20
OLD_BROKER = Address("192.0.2.7", 10911).pack()  # Only ever written into records.


def store(*arguments, status=0):
    """The tools run an event loop of their own, so tests that call this are not async."""
    done = CliRunner().invoke(main, ["store", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def rows(*arguments, status=0):
    return [json.loads(line) for line in store(*arguments, "--json", status=status).stdout.splitlines()]


def refusal(*arguments):
    (line,) = store(*arguments, status=1).stderr.splitlines()
    return line


@asynccontextmanager
async def opened(path, settings=None):
    if settings is None:
        with open_stopped(path) as stopped:
            settings = stopped.settings
    opened = await Store.open(path, settings, Host())
    try:
        yield opened
    finally:
        await opened.close()


def within(path, work, settings=None):
    """Open the store as a node would, and await `work(store)`."""

    async def run():
        async with opened(path, settings) as store:
            return await work(store)

    return asyncio.run(run())


def overwrite(path, position, data=b"\xff\xfe\xfd"):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(data)


def damage(data, offset, bytes_=b"\xff\xfe\xfd", segment_bytes=MIB):
    overwrite(data / f"commitlog/{offset - offset % segment_bytes:020d}", offset % segment_bytes, bytes_)


def fingerprint(path):
    """Large files are sparse, and their times tell as much as their bytes."""
    return {
        file: (
            file.stat().st_mtime_ns,
            file.stat().st_size < 2 * MIB and hashlib.md5(file.read_bytes()).digest(),
        )
        for file in path.rglob("*")
        if file.is_file()
    }


def old_id(offset):
    return str(MessageId(OLD_BROKER, offset))


class RocketStore:
    """Writes what a RocketMQ broker would, including what it is hard to make a real one do."""

    QUEUE_FILE_ENTRIES = 1000

    def __init__(self, path, start=0, segment_bytes=MIB):
        self.path, self.end, self._segment_bytes = path, start, segment_bytes
        self.now_ms = int(time.time() * 1000) - 60_000
        self.next = Counter()
        self.topics = {}
        (path / "commitlog").mkdir(parents=True)
        (path / "config").mkdir()
        self.config("consumerOffset.json", '{"offsetTable":{}}')
        self.save_topics()

    def save_topics(self, **queues):
        self.topics |= {
            name: {"topicName": name, "readQueueNums": n, "writeQueueNums": n, "perm": 6}
            for name, n in queues.items()
        }
        self.config("topics.json", json.dumps({"topicConfigTable": self.topics}, indent="\t"))

    def config(self, name, text):
        (self.path / "config" / name).write_text(text)

    def put(
        self, topic="T", queue=0, body=b"x", *, sys_flag=0, host=OLD_BROKER, retries=0, code=0, **properties
    ):
        """Return the log offset."""
        if topic not in self.topics and not topic.startswith(("rmq_", "RMQ_", "SCHEDULE")):
            self.save_topics(**{topic: 4})
        self.now_ms += 1
        has_entry = not sys_flag & 4
        number = self.next[topic, queue] if has_entry else 0
        record = self._encode(topic, queue, number, sys_flag, host, retries, body, properties)
        if len(record) + 8 > (left := self._segment_bytes - self.end % self._segment_bytes):
            self._write(encode_blank(left), left)
            record = self._encode(topic, queue, number, sys_flag, host, retries, body, properties)
        if has_entry:
            self.entry(topic, queue, self.end, len(record), code)
        self._write(record, len(record))
        return self.end - len(record)

    def entry(self, topic, queue, offset, size, code=0):
        number, entries = self.next[topic, queue], self.QUEUE_FILE_ENTRIES
        file = self.path / f"consumequeue/{topic}/{queue}/{number // entries * entries * ENTRY.size:020d}"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes((BLANK_ENTRY * (number % entries)).ljust(entries * ENTRY.size, b"\0"))
        overwrite(file, number % entries * ENTRY.size, ENTRY.pack(offset, size, code))
        self.next[topic, queue] += 1

    def delete(self, topic):
        for file in sorted((self.path / "consumequeue" / topic).rglob("*"), reverse=True):
            file.rmdir() if file.is_dir() else file.unlink()
        self.next = Counter({key: end for key, end in self.next.items() if key[0] != topic})
        self.topics.pop(topic, None)
        self.save_topics()

    def _encode(self, topic, queue, number, sys_flag, host, retries, body, properties):
        encoded = encode_properties({name: str(value) for name, value in properties.items()})
        is_long = len(topic) > 127
        name = (bytes([len(topic)]) if is_long else b"") + topic.encode()  # V2's length has two bytes.
        ours = encode_record(
            name, queue, number, self.end, 0, sys_flag, 1, host, self.now_ms, host, retries, body, encoded
        )
        record = bytearray(as_rocketmq_writes(ours, encoded))
        if is_long:
            record[4:8], record[-len(encoded) - 2 - len(name) - 1] = MAGIC_V2.to_bytes(4), 0
        return bytes(record)

    def _write(self, data, size):
        file = self.path / f"commitlog/{self.end - self.end % self._segment_bytes:020d}"
        with file.open("ab") as segment:
            segment.truncate(self._segment_bytes)
        overwrite(file, self.end % self._segment_bytes, data)
        self.end += size
