"""`kerolox config`: check a cluster.toml, or print one to start from."""

from pathlib import Path

import click

from kerolox.admin.cli.options import json_option
from kerolox.admin.cli.output import counted, print_json, print_line


def sample() -> bytes:
    from importlib.resources import files

    return files("kerolox.admin").joinpath("sample.toml").read_bytes()


@click.group("config")
def command() -> None:
    """Check a cluster.toml, or print an example."""


@command.command()
@click.argument("file", type=click.Path(path_type=Path), default="cluster.toml")
@json_option
def check(file: Path, as_json: bool) -> None:
    """Check FILE (default: ./cluster.toml), and the secrets and certificates that it names."""
    from kerolox.admin.banner import durability
    from kerolox.node.config.credentials import load_credentials
    from kerolox.node.config.loader import load_config

    cluster = load_config(file)
    load_credentials(cluster)
    promises = {group: durability(cluster, group) for group in cluster.groups()}
    if as_json:
        print_json({"name": cluster.name, "nodes": list(cluster.nodes), "durability": promises})
        return
    print_line(f"{file} is valid: the cluster {cluster.name}, with {counted(len(cluster.nodes), 'node')}.")
    for group, promise in promises.items():
        print_line(f"In {group}, {promise}.")


@command.command()
def example() -> None:
    """Print a cluster.toml for three nodes, which explains every setting."""
    click.echo(sample(), nl=False)
