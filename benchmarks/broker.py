"""What the benchmarks need of either broker: a few blocking requests, and its processes' costs."""

import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.errors import BenchmarkError
from kerolox.protocol.address import Address
from kerolox.protocol.codes import (
    PERM_READ,
    PERM_WRITE,
    PULL_HAS_FILTER,
    PULL_MAY_WAIT,
    RequestCode,
    ResponseCode,
)
from kerolox.protocol.frames import Command, FrameReader

TOPIC = "bench"
QUEUES = 8
ANSWER_TIMEOUT_S = 30.0

T = TypeVar("T")


@dataclass(frozen=True)
class Broker:
    name: str
    master: Address
    pids: Sequence[int]  # Every process that it needs, a name server included.

    def cpu_s(self) -> float:
        stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in self.pids)
        return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")

    def anonymous_bytes(self) -> int:
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self.pids)
        return sum(int(status.partition("RssAnon:")[2].split()[0]) * 1024 for status in statuses)


def wait_for(what: str, probe: Callable[[], T | None], timeout_s: float = 60, every_s: float = 0.05) -> T:
    """Poll until `probe` gives something true. A refused connection means "not yet"."""
    deadline = time.monotonic() + timeout_s
    last_error = ""
    while time.monotonic() < deadline:
        try:
            if found := probe():
                return found
        except OSError as error:
            last_error = f" ({error})"
        time.sleep(every_s)
    raise BenchmarkError(f"waited {timeout_s:g} s for {what}{last_error}")


def call_each(address: Address, requests: Iterable[Command]) -> list[Command]:
    responses = []
    reader = FrameReader()
    with socket.create_connection(address, ANSWER_TIMEOUT_S) as connection:
        for request in requests:
            connection.sendall(request.encode())
            answered: list[Command] = []
            while not answered:
                if not (data := connection.recv(65536)):
                    raise ConnectionResetError(f"{address} closed the connection")
                answered = reader.feed(data)
            responses += answered
    return responses


def call(address: Address, request: Command) -> Command:
    return call_each(address, [request])[0]


def succeeded(response: Command) -> Command:
    if response.code != ResponseCode.SUCCESS:
        raise BenchmarkError(f"the broker answered with code {response.code}: {response.remark}")
    return response


def create_topic(master: Address, topic: str = TOPIC, queues: int = QUEUES) -> None:
    fields = {
        "topic": topic,
        "defaultTopic": "TBW102",
        "readQueueNums": str(queues),
        "writeQueueNums": str(queues),
        "perm": str(PERM_READ | PERM_WRITE),
        "topicFilterType": "SINGLE_TAG",
        "order": "false",
    }
    succeeded(call(master, Command(RequestCode.UPDATE_AND_CREATE_TOPIC, fields)))


def queue_ends(master: Address, topic: str = TOPIC, queues: int = QUEUES) -> list[int]:
    requests = (
        Command(RequestCode.GET_MAX_OFFSET, {"topic": topic, "queueId": str(q)}) for q in range(queues)
    )
    return [int(succeeded(response).fields["offset"]) for response in call_each(master, requests)]


def pull_request(
    queue: int, queue_offset: int, messages: int, opaque: int = 0, *, topic: str = TOPIC, wait_ms: int = 0
) -> Command:
    fields = {
        "consumerGroup": "bench",
        "topic": topic,
        "queueId": str(queue),
        "queueOffset": str(queue_offset),
        "maxMsgNums": str(messages),
        "sysFlag": str(PULL_HAS_FILTER | (PULL_MAY_WAIT if wait_ms else 0)),
        "commitOffset": "0",
        "suspendTimeoutMillis": str(wait_ms),
        "subscription": "*",
        "subVersion": "0",
        "expressionType": "TAG",
    }
    return Command(RequestCode.PULL_MESSAGE, fields, opaque=opaque)
