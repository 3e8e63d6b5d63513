"""Turn cluster.toml into a `ClusterConfig`.

Invariant: what loads can run. Every mistake that the file alone can show is refused here,
before a port is opened or a folder made.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from ipaddress import IPv4Address, IPv6Address, ip_address
from itertools import combinations
from pathlib import Path

from kerolox.node.config.access import missing_credentials, read_secret, with_access
from kerolox.node.config.etcd import read_etcd
from kerolox.node.config.keys import KEYS, parse_path, refuse_unknown_keys
from kerolox.node.config.model import ClusterConfig, NodeConfig
from kerolox.node.config.toml_table import ConfigError, Table
from kerolox.node.config.units import format_size, parse_duration, parse_size
from kerolox.protocol.address import Address
from kerolox.protocol.limits import TEMPLATE_TOPIC, group_name_fault
from kerolox.store.settings import StoreSettings

MAX_FILE_BYTES = 2**20
MIN_SEGMENT_BYTES = 2**20
MAX_SEGMENT_BYTES = 2**30

_NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_HOST_NAME = re.compile(r"(?:[A-Za-z0-9_-]{1,63}\.)*(?![0-9]+\.?$)[A-Za-z0-9_-]{1,63}\.?")


def load_config(file: Path) -> ClusterConfig:
    """Raises ConfigError. No secret or certificate is read: `load_credentials` does that."""
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}; give the path of a readable cluster.toml") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(
            f"{file}: this is over {format_size(MAX_FILE_BYTES)}; give the path of a cluster.toml"
        )
    root = Table.parse(file, data)
    refuse_unknown_keys(root, None)
    config = with_access(root, _read_cluster(root))
    config = replace(config, etcd=read_etcd(root, config.name))
    _check_groups(root, config)
    _check_sharing(root.table("nodes"), config)
    _check_exposure(root, config)
    return config


def _read_cluster(root: Table) -> ClusterConfig:
    table, nodes, groups = root.table("cluster"), root.table("nodes"), root.table("groups")
    refuse_unknown_keys(table, "cluster")
    if not list(nodes):
        raise root.fault("nodes", "there is no node; add a table like [nodes.a] for each one")
    return ClusterConfig(
        name=table.require("name", _topic_safe_name("cluster"), "demo"),
        nodes={name: _read_node(nodes, name) for name in nodes},
        store=_read_store(root.table("store")),
        sync_flush=table.choice("flush", "sync", "async") == "sync",
        sync_replication=table.choice("replication", "sync", "async") == "sync",
        min_in_sync=table.get("min_in_sync", int),
        secret=read_secret(table, "secret"),
        auto_create_topics=table.get("auto_create_topics", bool) is not False,
        name_servers=_read_name_servers(table),
        group_advertise={name: address for name in groups if (address := _read_group(groups, name))},
    )


def _read_name_servers(table: Table) -> tuple[Address, ...]:
    """RocketMQ's namesrvAddr, with its semicolons, may be pasted in."""

    def parse(text: str) -> list[Address]:
        return [_reachable_address(each.strip()) for each in text.split(";") if each.strip()]

    lists = table.read_list("name_servers", parse, "namesrv.example.com:9876") or ()
    return tuple(dict.fromkeys(address for addresses in lists for address in addresses))


def _read_store(table: Table) -> StoreSettings:
    refuse_unknown_keys(table, "store")
    default = StoreSettings()
    return replace(
        default,
        segment_size_bytes=table.read("segment_size", _segment_size, "1GiB") or default.segment_size_bytes,
        retention_ms=table.read("retention", _above_zero(parse_duration), "72h") or default.retention_ms,
        retention_bytes=table.read("retention_size", _above_zero(parse_size), "100GiB"),
        index=table.get("index", bool) is not False,
    )


def _read_node(nodes: Table, name: str) -> NodeConfig:
    if name in KEYS["nodes.NAME"] and not nodes.holds_table(name):
        raise nodes.fault(name, "this key belongs to one node; give its table a name, as in [nodes.a]")
    if not _NODE_NAME.fullmatch(name):
        raise nodes.fault(name, "illegal node name; use up to 64 letters, digits, '.', '_' and '-'")
    table = nodes.table(name)
    refuse_unknown_keys(table, "nodes.NAME")
    return NodeConfig(
        name=name,
        group=table.read("group", _topic_safe_name("group"), "broker-a"),
        client=table.require("client", parse_address, "127.0.0.1:9876"),
        peer=table.require("peer", parse_address, "127.0.0.1:9886"),
        admin=table.require("admin", parse_address, "127.0.0.1:8080"),
        data=table.file.parent / table.require("data", parse_path, f"data/{name}"),
        advertise=table.read("advertise", _reachable_address, "mq-a.example.com:9876"),
        advertise_peer=table.read("advertise_peer", _reachable_address, "mq-a.example.com:9886"),
        advertise_admin=table.read("advertise_admin", _reachable_address, "mq-a.example.com:8080"),
    )


def _read_group(groups: Table, name: str) -> Address | None:
    table = groups.table(name)
    refuse_unknown_keys(table, "groups.NAME")
    return table.read("advertise", _reachable_address, "mq.example.com:9876")


def _above_zero(parse: Callable[[str], int]) -> Callable[[str], int]:
    def checked(text: str) -> int:
        if amount := parse(text):
            return amount
        raise ValueError(f"{text!r} would keep nothing; raise it, or leave the key out for the default")

    return checked


def _segment_size(text: str) -> int:
    size_bytes = parse_size(text)
    if not MIN_SEGMENT_BYTES <= size_bytes <= MAX_SEGMENT_BYTES:
        raise ValueError(f'{text!r} is out of range; use a size from "1MiB" to "1GiB"')
    return size_bytes


def _topic_safe_name(kind: str) -> Callable[[str], str]:
    """As in RocketMQ, a topic is named after the cluster, and one after each replica group."""

    def checked(name: str) -> str:
        if fault := group_name_fault(name):
            raise ValueError(fault.replace("group name", f"{kind} name"))
        if name == TEMPLATE_TOPIC or name.startswith(("%", "KEROLOX_")):
            raise ValueError(f"{name!r} is kept for the broker's own topics; choose another {kind} name")
        return name

    return checked


def parse_address(text: str) -> Address:
    """Stricter than `Address.parse`, which also reads what other programs send. Raises ValueError."""
    host, port = Address.parse(text)
    if (ip := _ip(host)) and (ip.version == 4 or text.strip().startswith("[")):
        return Address(str(ip), port)
    if _HOST_NAME.fullmatch(host):
        return Address(host.lower(), port)
    raise ValueError(f"{text!r} is not an address; write HOST:PORT, such as 127.0.0.1:9876 or [::1]:9876")


def _reachable_address(text: str) -> Address:
    address = parse_address(text)
    if is_wildcard(address):
        raise ValueError(f"nobody can connect to {address}; give a name or address that others can reach")
    return address


def _ip(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def is_wildcard(address: Address) -> bool:
    return (ip := _ip(address.host)) is not None and ip.is_unspecified


def is_loopback(address: Address) -> bool:
    return address.host == "localhost" or ((ip := _ip(address.host)) is not None and ip.is_loopback)


def _check_groups(root: Table, config: ClusterConfig) -> None:
    groups = config.groups()
    if not groups:
        raise root.fault("nodes", 'no node stores messages; add group = "broker-a" to each one that should')
    for name in root.table("groups"):
        if name not in groups:
            (likeliest,) = get_close_matches(name, groups, n=1, cutoff=0)
            raise root.table("groups").fault(name, f"no node is in this group; did you mean {likeliest}?")
    group = min(groups, key=lambda name: len(config.replicas(name)))
    replicas = len(config.replicas(group))
    if config.min_in_sync is not None and not 1 <= config.min_in_sync <= replicas:
        cause = f"{config.min_in_sync} is impossible, since {group} has {replicas} of the nodes"
        raise root.table("cluster").fault(
            "min_in_sync", f"{cause}; use 1 to {replicas}, or leave the key out"
        )


def _listeners(node: NodeConfig) -> list[tuple[str, Address]]:
    listeners = {"client": node.client, "peer": node.peer, "admin": node.admin}
    return [(key, address) for key, address in listeners.items() if address]


def _machine(node: NodeConfig) -> str:
    """Nodes on different machines may well use the same folder, and the same loopback port."""
    peer = node.peer_address
    return "" if peer is None or is_loopback(peer) or is_wildcard(peer) else peer.host


def _collide(one: Address, other: Address, same_machine: bool) -> bool:
    """Of two addresses with one port."""
    hosts = {"127.0.0.1" if address.host == "localhost" else address.host for address in (one, other)}
    if same_machine:
        return len(hosts) == 1 or is_wildcard(one) or is_wildcard(other)
    return len(hosts) == 1 and not is_wildcard(one) and not is_loopback(one)


def _check_sharing(nodes: Table, config: ClusterConfig) -> None:
    for first, node in combinations(config.nodes.values(), 2):
        if node.peer_address and node.peer_address == first.peer_address:
            example = f'advertise_peer = "mq-{node.name}.example.com:{node.peer_address.port}"'
            if node.advertise_peer:
                cause = f"{node.peer_address} is where {first.name} is dialled"
                raise nodes.table(node.name).fault("advertise_peer", f"{cause}; give each node its own")
            if is_wildcard(node.peer_address):
                cause = f"the other nodes cannot dial {node.peer_address}"
                raise nodes.table(node.name).fault("peer", f"{cause}; give each node a line like {example}")
    machines = {name: _machine(node) for name, node in config.nodes.items()}
    listeners = [(node, key, address) for node in config.nodes.values() for key, address in _listeners(node)]
    for (first, first_key, taken), (node, key, address) in combinations(listeners, 2):
        if taken.port == address.port and _collide(
            taken, address, machines[first.name] == machines[node.name]
        ):
            cause = f"port {address.port} is taken by nodes.{first.name}.{first_key}"
            raise nodes.table(node.name).fault(key, f"{cause}; give each listener its own port")
    for first, node in combinations(config.nodes.values(), 2):
        if machines[first.name] == machines[node.name] and first.data.resolve() == node.data.resolve():
            cause = f"{node.data} is taken by nodes.{first.name}.data"
            raise nodes.table(node.name).fault("data", f"{cause}; give each node its own folder")


def _check_exposure(root: Table, config: ClusterConfig) -> None:
    for node in config.nodes.values():
        table = root.table("nodes").table(node.name)
        if is_wildcard(node.client) and not node.advertise:
            example = f'advertise = "mq-{node.name}.example.com:{node.client.port}"'
            raise table.fault("client", f"clients cannot be sent to {node.client}; add a line like {example}")
        for key, address in _listeners(node):
            if not is_loopback(address) and (remedy := missing_credentials(root, config, key)):
                raise table.fault(key, f"{address} is open to other machines; {remedy}")
