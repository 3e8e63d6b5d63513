"""Clients that misbehave, against real processes."""

import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import orjson
import pytest
from msgspec.structs import replace

from kerolox.protocol.address import Address
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import ONE_WAY, FrameReader
from tests.node.wire import command, pull_command, send_command

MEMORY_ALLOWANCE_MIB = 80


def dial(address):
    return socket.create_connection(Address.parse(address), timeout=10)


def ask(connection, request):
    connection.sendall(request.encode())
    reader = FrameReader()
    while not (responses := reader.feed(data := connection.recv(2**20))):
        assert data, "the node closed the connection"
    return responses[0]


def anonymous_mib(node):
    status = Path(f"/proc/{node.pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def flood(address, request, most_bytes):
    """Write without reading. Return the socket, and whether the node made us wait."""
    connection = dial(address)
    connection.settimeout(1)
    frames = [
        replace(request, opaque=opaque).encode() for opaque in range(max(1, 2**20 // len(request.encode())))
    ]
    try:
        for _ in range(most_bytes // 2**20):
            connection.sendall(b"".join(frames))
    except TimeoutError:
        return connection, True
    return connection, False


@pytest.mark.parametrize("listener", ["client", "peer"])
def test_a_malformed_or_oversized_frame_closes_that_connection_only(make_kerolox_cluster, listener):
    node = make_kerolox_cluster(2)["a"]
    with dial(node.client) as bystander:
        for junk in (b"GET / HTTP/1.1\r\n\r\n", b"\x7f\xff\xff\xff\0\0\0\0", b"\0\0\0\x06\0\0\0\x02{]"):
            with dial(getattr(node, listener)) as connection, suppress(ConnectionResetError):
                connection.sendall(junk + bytes(8))
                while connection.recv(4096):
                    pass
            assert ask(bystander, send_command("t")).code == 0


def test_a_client_that_never_reads_meets_back_pressure_and_not_our_memory(make_kerolox_cluster):
    cluster = make_kerolox_cluster(2)
    with dial(cluster["a"].client) as bystander:
        assert ask(bystander, send_command("t", bytes(2**20), properties={"KEYS": "k"})).code == 0
        by_key = command(
            RequestCode.QUERY_MESSAGE, topic="t", key="k", maxNum=1, beginTimestamp=0, endTimestamp=2**62
        )
        before = {name: anonymous_mib(node) for name, node in cluster.nodes.items()}
        floods = [
            flood(node.client, request, 2**28)
            for node in cluster.nodes.values()
            for request in (pull_command("t"), by_key)
        ]
        assert [blocked for _, blocked in floods] == [True] * 4
        for name, node in cluster.nodes.items():
            assert anonymous_mib(node) - before[name] < MEMORY_ALLOWANCE_MIB
        assert ask(bystander, send_command("t")).code == 0
        for connection, _ in floods:
            connection.close()


def test_a_flood_of_sends_that_cannot_be_confirmed_does_not_grow_our_memory(make_kerolox_cluster):
    cluster = make_kerolox_cluster(2, settings={"cluster": {"min_in_sync": 2}})
    master = cluster[cluster.master()]
    before = anonymous_mib(master)
    cluster.freeze(*cluster.slaves())
    connection, _ = flood(master.client, replace(send_command("t", bytes(2**16)), flag=ONE_WAY), 2**28)
    assert anonymous_mib(master) - before < MEMORY_ALLOWANCE_MIB
    connection.close()


@pytest.mark.parametrize("kind", ["pulls with bodies", "pulls with filters", "heartbeats"])
def test_a_flood_of_requests_that_the_master_remembers_does_not_grow_our_memory(make_kerolox_cluster, kind):
    node = make_kerolox_cluster(1)["a"]
    tags = "||".join(map(str, range(10_000)))

    def request(number):
        if kind == "pulls with bodies":
            return replace(pull_command("t", 1, wait_ms=60_000), body=bytes(2**20))
        if kind == "pulls with filters":
            return pull_command("t", 1, wait_ms=60_000, tags=tags)
        consumer = {"groupName": "g", "subscriptionDataSet": [{"topic": "t", "subString": "x" * 2**20}]}
        return command(
            RequestCode.HEART_BEAT, orjson.dumps({"clientID": str(number), "consumerDataSet": [consumer]})
        )

    with dial(node.client) as connection:
        assert ask(connection, send_command("t")).code == 0
        before = anonymous_mib(node)
        for number in range(150):
            connection.sendall(request(number).encode())
        connection.sendall(replace(send_command("t", queue=1), opaque=-1).encode())
        reader, data = FrameReader(), b""
        while not any(answer.opaque == -1 for answer in reader.feed(data)):
            data = connection.recv(2**20)
            assert data, "the node closed the connection"
        assert anonymous_mib(node) - before < MEMORY_ALLOWANCE_MIB


def test_a_flood_of_connections_leaves_the_store_its_descriptors(make_kerolox_cluster):
    cluster = make_kerolox_cluster(1, start=False, settings={"store": {"segment_size": "1MiB"}})
    node = cluster["a"]
    node.wrapper = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]
    cluster.start("a")
    cluster.wait_until_ready("a")
    with ExitStack() as connections:
        bystander = connections.enter_context(dial(node.client))
        for _ in range(300):
            connection = connections.enter_context(dial(node.client))
            with suppress(ConnectionError):
                connection.sendall(command(RequestCode.GET_BROKER_CLUSTER_INFO).encode())
                connection.recv(1)
        for _ in range(3):  # Into a new segment.
            assert ask(bystander, send_command("t", bytes(600_000))).code == 0
