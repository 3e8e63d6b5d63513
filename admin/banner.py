"""What start-up tells people: where things are, what is promised, and what to try next."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from kerolox.admin.targets import Target, find_targets, targets_of
from kerolox.admin.text import printable
from kerolox.node.config.model import ClusterConfig
from kerolox.protocol.errors import KeroloxError
from kerolox.protocol.kernel import why_interpreted

Rows = list[tuple[str, object]]

STARTED = "started"  # A supervised node's whole banner.


def durability(cluster: ClusterConfig, group: str) -> str:
    """The guarantee in force, in plain words."""
    replicas = len(cluster.replicas(group))
    if not cluster.sync_flush:
        early = "before it is fsynced" if cluster.sync_replication else "before it is fsynced or replicated"
        return f"a send is answered {early}; a crash can lose about the last second of answered sends"
    if replicas == 1:
        return "a send is answered once it is fsynced; it outlives a crash, but has no copy on a second disk"
    if not cluster.sync_replication:
        return (
            "a send is answered once it is fsynced on the master alone; "
            "a failover can lose about the last second of answered sends"
        )
    return (
        "a send is answered once it is fsynced on every in-sync replica, "
        f"and on at least {cluster.required_in_sync(group)} of {replicas}"
    )


def program() -> str:
    """How to run this program again from a shell. Its environment need not be activated."""
    script = Path(sys.argv[0])
    if script.name != "kerolox":
        return f"{shlex.quote(sys.executable)} -m kerolox.admin"
    on_path = shutil.which("kerolox")
    return "kerolox" if on_path and script.resolve() == Path(on_path).resolve() else shlex.quote(sys.argv[0])


def _first_steps(admins: list[Target]) -> Rows:
    try:
        found_by_default = find_targets(None)[: len(admins)] == admins
    except (KeroloxError, OSError):
        found_by_default = False
    option = "" if found_by_default else f" --admin {shlex.quote(','.join(map(str, admins)))}"
    return [
        ("Try", f"{program()} send orders hello{option}"),
        ("", f"{program()} tail orders --from earliest{option}"),
        ("", f"{program()} cluster status{option}"),
    ]


def _speed() -> Rows:
    if why := why_interpreted():
        return [("Speed", f"interpreted, and so slower: {why.reason}. For the compiled form, {why.remedy}")]
    return []


def _lay_out(title: str, rows: Rows) -> list[str]:
    width = max(len(label) for label, _ in rows) + 2
    lines = [f"  {label:<{width}}{text}" for label, text in rows if text]
    return [printable(line) for line in (f"Kerolox {version('kerolox')}: {title}", *lines)]


def node_banner(cluster: ClusterConfig, name: str) -> list[str]:
    node = cluster.nodes[name]
    admin = targets_of(cluster)[name]
    rows: Rows = [
        ("Clients", f"{node.client}, advertised as {node.advertise}" if node.advertise else node.client),
        ("Peers", f"{node.peer}, advertised as {node.advertise_peer}" if node.advertise_peer else node.peer),
        ("Console", f"{admin.url}/"),
        ("Data", node.data.absolute()),
        ("Durability", durability(cluster, node.group) if node.group else "this node only votes"),
        *_speed(),
        *_first_steps([admin]),
    ]
    return _lay_out(f"node {name} of cluster {cluster.name} has started, as process {os.getpid()}.", rows)


def cluster_banner(
    cluster: ClusterConfig, masters: Mapping[str, str], pids: Mapping[str, int], drill: tuple[str, str] | None
) -> list[str]:
    """`drill` holds the commands that kill a master and bring it back."""
    rows: Rows = []
    admins = targets_of(cluster)
    for name, node in cluster.nodes.items():
        where = f"clients {node.client}, console {admins[name].url}/, data {node.data}"
        rows.append((f"Node {name}", f"process {pids[name]}, {where}" if name in pids else where))
    promises = dict.fromkeys(durability(cluster, group) for group in cluster.groups())
    rows += [("Durability", promise) for promise in promises]
    rows += _speed() + _first_steps(list(admins.values()))
    if drill:
        rows += [("Kill the master", drill[0]), ("Bring it back", drill[1])]
    rows.append(("Stop", "Ctrl-C"))
    who = ", ".join(f"{master} is master of {group}" for group, master in masters.items())
    return _lay_out(f"cluster {cluster.name} is ready, and {who}.", rows)
