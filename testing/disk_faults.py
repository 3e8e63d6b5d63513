"""Make a node's disk misbehave, from outside: strace tampers with its calls, and we with its files."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

from kerolox.protocol.record import Record, decode_record
from kerolox.testing.cluster import LocalCluster
from kerolox.testing.errors import ClusterError
from kerolox.testing.replicas import segments

_SYNCS = "fdatasync,fsync"
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_ATTACH_TIMEOUT_S = 10.0
_MAX_SCAN_BYTES = 4 * 2**20


def strace_remedy() -> str | None:
    """What it takes before fsync can be made to fail, or None if all is there."""
    if shutil.which("strace") is None:
        return "install strace, on Linux (`apt-get install strace`)"
    if _PTRACE_SCOPE.exists() and int(_PTRACE_SCOPE.read_text()) > (2 if os.geteuid() == 0 else 0):
        return "let strace attach to the nodes, as root or with kernel.yama.ptrace_scope = 0"
    return None


def failing_fsync(cluster: LocalCluster, name: str) -> AbstractContextManager[None]:
    return _tampering(cluster, name, "error=EIO")


def stalled_fsync(cluster: LocalCluster, name: str) -> AbstractContextManager[None]:
    """The calls go ahead when the block ends."""
    return _tampering(cluster, name, "delay_enter=3600s")


@contextmanager
def _tampering(cluster: LocalCluster, name: str, injection: str) -> Iterator[None]:
    node, log_path = cluster[name], cluster.directory / "strace.log"
    status = Path(f"/proc/{node.pid}/status")
    options = ["-f", "-qq", "-o", os.devnull, "-e", f"trace={_SYNCS},io_submit"]
    # strace cannot reach a sync that the kernel runs in the background. Refused that, a node calls fdatasync.
    options += ["-e", "inject=io_submit:error=EAGAIN", "-e", f"inject={_SYNCS}:{injection}"]
    tracer = cluster._processes.spawn(["strace", *options, "-p", str(node.pid)], log_path)
    try:
        deadline = time.monotonic() + _ATTACH_TIMEOUT_S
        with suppress(FileNotFoundError, ProcessLookupError):  # The fault may end the node at once.
            while node.running and f"TracerPid:\t{tracer.pid}\n" not in status.read_text():
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"strace did not attach to node {name}: {log_path.read_text().strip()}"
                    )
                time.sleep(0.005)
        yield
    finally:
        tracer.terminate()
        tracer.wait()


class Damage(NamedTuple):
    record: Record
    path: Path
    position: int
    original: bytes

    def is_mended(self) -> bool:
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), 1, self.position) == self.original


def damage_message(data: Path, topic: str, below: int, random: Random) -> Damage:
    """Flip one bit, anywhere in one of the topic's messages that ends at or below this log offset."""
    paths = [path for path in segments(data) if int(path.name) < below]
    for path in random.sample(paths, len(paths)):
        with path.open("r+b") as file:
            content = file.read(min(below - int(path.name), _MAX_SCAN_BYTES))
            if records := [record for record in _records(content) if record.topic == topic]:
                record = random.choice(records)
                position = record.log_offset - int(path.name) + random.randrange(record.size)
                os.pwrite(file.fileno(), bytes([content[position] ^ 1 << random.randrange(8)]), position)
                return Damage(record, path, position, content[position : position + 1])
    raise ClusterError(f"{data} holds no message of {topic!r} to damage")


def _records(content: bytes) -> Iterator[Record]:
    position = 0
    while isinstance(record := decode_record(content, position), Record):
        yield record
        position += record.size
