"""Where the command line looks for a cluster."""

import os
from pathlib import Path
from typing import NamedTuple

from kerolox.node.config.loader import load_config
from kerolox.node.config.model import ClusterConfig, lone_node
from kerolox.node.config.values import is_wildcard, parse_address
from kerolox.protocol.address import Address
from kerolox.protocol.errors import KeroloxError

ADMIN_VARIABLE = "KEROLOX_ADMIN"
LOCAL_FILE = Path("cluster.toml")
SAMPLE_NODES = 3


class Target(NamedTuple):
    address: Address
    tls: bool = False
    ca: Path | None = None  # None for the machine's own authorities.

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.address}"

    def __str__(self) -> str:
        return self.url.removeprefix("http://")


def find_targets(option: str | None) -> list[Target]:
    """The option, else the variable, else the nodes of ./cluster.toml, else those of the sample."""
    if option is not None:
        return _parse_list("--admin", option)
    if variable := os.environ.get(ADMIN_VARIABLE):
        return _parse_list(ADMIN_VARIABLE, variable)
    if LOCAL_FILE.exists():
        return list(targets_of(load_config(LOCAL_FILE)).values())
    (first,) = (node.admin for node in lone_node().nodes.values())
    return [Target(first._replace(port=first.port + step)) for step in range(SAMPLE_NODES)]


def targets_of(cluster: ClusterConfig) -> dict[str, Target]:
    tls = cluster.uses_tls("admin")
    ca = cluster.tls.ca if tls and cluster.tls else None
    return {name: Target(_from_here(node.admin_address), tls, ca) for name, node in cluster.nodes.items()}


def _parse_list(source: str, text: str) -> list[Target]:
    try:
        return [_parse(word) for word in text.replace(",", " ").split() or [text]]
    except ValueError as error:
        raise KeroloxError(f"{source}: {error}") from None


def _parse(word: str) -> Target:
    address = word.removeprefix("https://").removeprefix("http://").removesuffix("/")
    return Target(parse_address(address), word.startswith("https://"))


def _from_here(listener: Address) -> Address:
    """The address by which this machine reaches one of its own listeners."""
    if not is_wildcard(listener):
        return listener
    return listener._replace(host="::1" if ":" in listener.host else "127.0.0.1")
