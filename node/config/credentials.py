"""Read the secrets and certificates that a configuration points to, once, before anything listens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from ssl import SSLContext

from kerolox.node.config.model import ClusterConfig, ControllerConfig
from kerolox.node.config.secrets import Secret
from kerolox.node.config.tls import etcd_context, peer_tls, server_context
from kerolox.replication.controller.etcd.gateway import EtcdAccess
from kerolox.replication.peer.peers import PeerTls


@dataclass(frozen=True, repr=False)
class Credentials:
    secret: str | None = None
    tokens: Mapping[str, str] = field(default_factory=dict)  # By access: "full" or "read".
    users: Mapping[str, str] = field(default_factory=dict)
    tls: Mapping[str, SSLContext] = field(default_factory=dict)  # By listener.
    peer_tls: PeerTls | None = None
    etcd: EtcdAccess | None = None

    def warning(self) -> str | None:
        """A listener without credentials is a way round those of the others."""
        if not (self.users or self.tokens):
            return None
        ports = {"client": self.users, "peer": self.secret, "admin": self.tokens}
        unguarded = " or ".join(port for port, credentials in ports.items() if not credentials)
        return f"Whoever reaches the {unguarded} port needs no credentials." if unguarded else None


def load_credentials(cluster: ClusterConfig) -> Credentials:
    """Raises ConfigError."""
    sources = {"full": cluster.full_token, "read": cluster.read_token}
    tokens = {access: _token(source) for access, source in sources.items() if source}
    if cluster.read_token and tokens["read"] == tokens.get("full"):
        raise cluster.read_token.fault("this is the same as full_token; give each its own value")
    tls = cluster.tls
    contexts = dict.fromkeys(tls.listeners, server_context(tls)) if tls else {}
    return Credentials(
        secret=cluster.secret.reveal() if cluster.secret else None,
        tokens=tokens,
        users={name: user.secret.reveal() for name, user in cluster.users.items()},
        tls=contexts,
        peer_tls=peer_tls(tls, contexts["peer"]) if tls and "peer" in contexts else None,
        etcd=_etcd_access(cluster.etcd) if cluster.etcd else None,
    )


def _etcd_access(etcd: ControllerConfig) -> EtcdAccess:
    context = etcd_context(etcd) if etcd.endpoints[0].startswith("https:") else None
    password = etcd.password.reveal() if etcd.password else None
    return EtcdAccess(etcd.endpoints, etcd.prefix, etcd.user, password, context)


def _token(source: Secret) -> str:
    token = source.reveal()
    if not (token.isascii() and token.isprintable()):
        raise source.fault("an HTTP header cannot carry this token; use printable ASCII only")
    return token
