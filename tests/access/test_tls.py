import asyncio
import http.client
import shutil
import ssl
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from kerolox.client import Unreachable, connect
from kerolox.client.connection import Connection
from kerolox.client.security import Security
from kerolox.node.config.errors import ConfigError
from kerolox.node.config.model import TlsConfig
from kerolox.node.config.tls import peer_tls, server_context
from kerolox.node.remoting.tls_listener import HANDSHAKE_TIMEOUT_S, MAX_HANDSHAKES
from kerolox.protocol.address import Address
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import Command
from kerolox.replication.peer.peers import PeerError, Peers
from kerolox.store.host import Host
from kerolox.testing import LocalCluster
from tests.access.support import SECRETS, SETTINGS, keys, shows_a_secret, trusting, write_certificate
from tests.node.wire import Wire, bodies


def contexts(table):
    config = TlsConfig("cluster.toml: tls", **table)
    server = server_context(config)
    return server, peer_tls(config, server)


async def test_a_cluster_that_speaks_only_tls_keeps_every_message_through_a_failover(tmp_path):
    table = write_certificate(tmp_path)
    with LocalCluster(3, settings=SETTINGS | {"tls": table}) as cluster:
        async with connect(cluster.addresses, **keys("shop"), tls=trusting(table)) as client:
            producer, sent = client.producer(resend_unknown=True), [b"%d" % n * 300_000 for n in range(10)]
            await asyncio.gather(*(producer.send("orders", body) for body in sent[:5]))
            master = cluster.master()
            cluster.kill(master)
            await asyncio.gather(*(producer.send("orders", body) for body in sent[5:]))
            async with asyncio.timeout(30), client.consumer("orders", group="billing") as consumer:
                missing = set(sent)
                while missing:
                    missing.discard((await anext(consumer)).body)
                await asyncio.to_thread(cluster.start, master)
                await asyncio.to_thread(cluster.wait_until_in_sync)
                assert await asyncio.to_thread(cluster.stop, cluster.master()) == 0
                await producer.send("orders", "after a hand-over")
        assert cluster.problems() == []
        assert not shows_a_secret(cluster.logs(1000))


async def test_large_messages_are_forwarded_both_ways_over_tls(tmp_path):
    table = write_certificate(tmp_path)
    with LocalCluster(1, witnesses=1, settings=SETTINGS | {"tls": table}) as cluster:
        security = Security("shop", SECRETS["shop"].encode(), trusting(table))
        wire = Wire(await Connection.open(Address.parse(cluster["b"].client), security=security))
        sent = [bytes([n]) * 2_000_000 for n in range(6)]
        for body in sent:
            await wire.stored("orders", body)
        pulled = await asyncio.gather(*(wire.pull("orders", n, group="billing") for n in range(6)))
        assert [body for response in pulled for body in bodies(response)] == sent
        wire.connection.close()
        assert cluster.problems() == []


async def test_a_client_and_a_node_that_disagree_about_tls_do_not_talk(tmp_path, guarded):
    table = write_certificate(tmp_path)
    with LocalCluster(1, settings={"tls": table}) as cluster:
        by_name = cluster.addresses.replace("127.0.0.1", "localhost")
        for addresses, tls, expected in [
            (cluster.addresses, False, "whether it speaks TLS"),
            (cluster.addresses, True, "its certificate is not trusted: unable to get local issuer"),
            (by_name, trusting(table), "its certificate is not trusted: Hostname mismatch"),
            (guarded.addresses, trusting(table), "whether it speaks TLS"),
        ]:
            with pytest.raises(Unreachable, match=expected):
                async with connect(addresses, tls=tls):
                    pass
        admin = Address.parse(cluster["a"].admin)
        secure = http.client.HTTPSConnection(*admin, context=trusting(table))
        secure.request("GET", "/v1/cluster")
        assert secure.getresponse().status == 200
        secure.close()
        cluster["a"].tls = None
        with pytest.raises(ConnectionError):
            cluster["a"].get("/healthz")
        assert cluster.problems() == []


async def test_unfinished_handshakes_take_few_descriptors_and_end_by_themselves(tmp_path):
    table = write_certificate(tmp_path)
    with LocalCluster(1, settings={"tls": table}) as cluster:
        node = cluster["a"]
        addresses = [Address.parse(address) for address in (node.client, node.peer, node.admin)]

        def descriptors():
            return len(list(Path(f"/proc/{node.pid}/fd").iterdir()))

        most = before = descriptors()
        idle = [await asyncio.open_connection(*at) for at in addresses for _ in range(2 * MAX_HANDSHAKES - 4)]
        proper = asyncio.gather(*(asyncio.open_connection(*at, ssl=trusting(table)) for at in addresses))
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S * 6):
            while not proper.done():
                most = max(most, descriptors())
                await asyncio.sleep(0.05)
        assert most - before < 3 * MAX_HANDSHAKES + 20
        assert cluster.stop("a") == 0
        for _, writer in idle + proper.result():
            writer.close()
        assert cluster.problems() == []


async def test_a_burst_of_clients_all_get_through_their_handshakes(tmp_path):
    table = write_certificate(tmp_path)
    with LocalCluster(1, settings={"tls": table}) as cluster:
        address, security = Address.parse(cluster.addresses), Security(tls=trusting(table))
        opening = (
            Connection.open(address, timeout_s=30, security=security) for _ in range(2 * MAX_HANDSHAKES)
        )
        for connection in await asyncio.gather(*opening):
            assert (await connection.call(Command(RequestCode.GET_BROKER_CLUSTER_INFO))).code == 0
            connection.close()


async def test_a_listener_that_is_left_out_stays_plain(tmp_path):
    with LocalCluster(2, settings={"tls": write_certificate(tmp_path) | {"listeners": ["peer"]}}) as cluster:
        async with connect(cluster.addresses) as client:
            assert (await client.producer().send("orders", "x")).queue_offset == 0


@asynccontextmanager
async def listening(serve, **options):
    server = await serve("127.0.0.1", 0, **options)
    try:
        yield Address(*server.sockets[0].getsockname())
    finally:
        server.close()


def proxy_to(target, tls):
    """With `tls` it ends the dialler's TLS, and begins its own."""

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        onward = await asyncio.open_connection(*target, ssl=tls and tls[1].dialler)
        await asyncio.gather(copy(reader, onward[1]), copy(onward[0], writer))

    return listening(lambda *address: asyncio.start_server(relay, *address, ssl=tls and tls[0]))


async def dial_through_a_proxy(listener_tls, dialler_tls, proxy_tls=None, secret=SECRETS["cluster"]):
    unused = {"a": Address("127.0.0.1", 1)}
    listener = Peers("b", "dir-b", "demo", unused, SECRETS["cluster"], Host(), listener_tls[1])
    listener.serve("ha", lambda link: None)
    loop = asyncio.get_running_loop()
    async with (
        listening(lambda *at: loop.create_server(listener.protocol, *at, ssl=listener_tls[0])) as address,
        proxy_to(address, proxy_tls) as proxy,
    ):
        dialler = Peers("a", "dir-a", "demo", {"b": proxy}, secret, Host(), dialler_tls[1])
        try:
            return (await dialler.dial("b", "ha")).peer.name
        finally:
            dialler.close()
            listener.close()


async def test_a_peer_needs_the_authority_and_the_secret_but_no_particular_address(tmp_path, caplog):
    authority = trustme.CA()
    a, b, proxy = (contexts(write_certificate(tmp_path / n, authority, f"{n}.example")) for n in "abp")
    assert await dial_through_a_proxy(b, a) == "b"
    with pytest.raises(PeerError, match="the secrets differ"):
        await dial_through_a_proxy(b, a, secret="another")
    with pytest.raises(PeerError, match="let no proxy end TLS"):
        await dial_through_a_proxy(b, a, proxy)
    with pytest.raises(PeerError, match="certificate verify failed"):
        await dial_through_a_proxy(contexts(write_certificate(tmp_path / "stranger")), a)
    assert "Cannot link with b: TLS failed (unable to get local issuer certificate)" in caplog.text


def with_passphrase(table):
    key = serialization.load_pem_private_key(table["key"].read_bytes(), None)
    locked = serialization.BestAvailableEncryption(b"passphrase")
    table["key"].write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
    )


def from_another(key, **options):
    def damage(table):
        shutil.copy(write_certificate(table[key].parent / "other", **options)[key], table[key])

    return damage


def expired(table):
    years = {"not_before": datetime(2001, 1, 1, tzinfo=UTC), "not_after": datetime(2002, 1, 1, tzinfo=UTC)}
    write_certificate(table["key"].parent, **years)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda table: table["certificate"].unlink(), r"certificate: \S+node.pem: No such file"),
        (lambda table: table["key"].unlink(), r"key: \S+node.key: No such file"),
        (lambda table: table["ca"].unlink(), r"ca: \S+ca.pem: No such file"),
        (lambda table: table["certificate"].write_text("hello"), "certificate: .* holds no certificate"),
        (lambda table: table["ca"].write_text(""), "ca: .* holds no certificate"),
        (lambda table: table.update(key=table["certificate"]), "key: .* holds no private key"),
        (with_passphrase, "key: .* has a passphrase"),
        (from_another("key"), "key: .* is not the key of"),
        (from_another("key", key_type=trustme.KeyType.RSA), "key: .* is not the key of"),
        (from_another("ca"), "certificate: peers would not trust"),
        (lambda table: table.pop("ca"), "certificate: peers would not trust"),
        (expired, "certificate: .*certificate has expired"),
    ],
)
def test_a_certificate_that_cannot_serve_is_one_line(tmp_path, damage, expected):
    table = write_certificate(tmp_path)
    damage(table)
    with pytest.raises(ConfigError, match=rf"^cluster\.toml: tls\.{expected}.*; .*$"):
        contexts(table)


def test_pem_files_may_come_from_windows(tmp_path):
    table = write_certificate(tmp_path)
    certificate = ssl.PEM_cert_to_DER_cert(table["certificate"].read_text())
    for path in table.values():
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert contexts(table)[1].certificate == certificate
