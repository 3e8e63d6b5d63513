"""What a cluster is made of, as plain values. `config_file` reads them from cluster.toml."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kerolox.node.config.secrets import Secret
from kerolox.protocol.address import Address
from kerolox.store.settings import StoreSettings

LISTENERS = ("client", "peer", "admin")


@dataclass(frozen=True)
class NodeConfig:
    name: str
    group: str | None  # None for a witness, which only votes.
    client: Address
    peer: Address | None  # None only for a lone node that was started without a file.
    admin: Address
    data: Path
    advertise: Address | None = None  # Where clients are sent, if that is not `client`.
    advertise_peer: Address | None = None
    advertise_admin: Address | None = None

    @property
    def peer_address(self) -> Address | None:
        """Where the other nodes dial it. `peer` is only where it listens."""
        return self.advertise_peer or self.peer

    @property
    def admin_address(self) -> Address:
        return self.advertise_admin or self.admin


@dataclass(frozen=True)
class UserConfig:
    """Someone who may use the client port. The rest are names in which `*` stands for any text."""

    secret: Secret
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    admin: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()


@dataclass(frozen=True)
class TlsConfig:
    place: str  # The file and the table that an error names.
    certificate: Path
    key: Path
    ca: Path | None = None  # None for the machine's own authorities.
    listeners: tuple[str, ...] = LISTENERS


@dataclass(frozen=True)
class EtcdConfig:
    place: str  # The file and the table that an error names.
    endpoints: tuple[str, ...]  # All with TLS, or none.
    prefix: str  # Of this cluster's keys.
    user: str | None = None
    password: Secret | None = None
    ca: Path | None = None  # None for the machine's own authorities.
    certificate: Path | None = None  # For an etcd that asks its clients for one.
    key: Path | None = None


@dataclass(frozen=True)
class ClusterConfig:
    name: str
    nodes: Mapping[str, NodeConfig]
    store: StoreSettings = field(default_factory=StoreSettings)
    sync_flush: bool = True
    sync_replication: bool = True
    min_in_sync: int | None = None
    secret: Secret | None = None
    auto_create_topics: bool = True
    name_servers: tuple[Address, ...] = ()  # RocketMQ's, with which each master registers too.
    group_advertise: Mapping[str, Address] = field(default_factory=dict)
    users: Mapping[str, UserConfig] = field(default_factory=dict)  # By access key.
    full_token: Secret | None = None
    read_token: Secret | None = None
    tls: TlsConfig | None = None
    etcd: EtcdConfig | None = None  # None for the built-in Raft.

    def uses_tls(self, listener: str) -> bool:
        return self.tls is not None and listener in self.tls.listeners

    def groups(self) -> list[str]:
        return list(dict.fromkeys(node.group for node in self.nodes.values() if node.group is not None))

    def replicas(self, group: str) -> list[str]:
        return [node.name for node in self.nodes.values() if node.group == group]

    def required_in_sync(self, group: str) -> int:
        return self.min_in_sync or (len(self.replicas(group)) + 1) // 2


def lone_node() -> ClusterConfig:
    """The cluster of one that runs when there is no file."""
    client, admin = Address("127.0.0.1", 9876), Address("127.0.0.1", 8080)
    return ClusterConfig("demo", {"a": NodeConfig("a", "broker-a", client, None, admin, Path("data"))})
