"""Read [controller], which says where the controller keeps its value."""

import re

from kerolox.node.config.access import read_secret
from kerolox.node.config.keys import filled, parse_path, refuse_unknown_keys
from kerolox.node.config.model import EtcdConfig
from kerolox.node.config.toml_table import Table
from kerolox.protocol.address import Address

_URL = re.compile(r"(https?)://([^/@]+)/?", re.IGNORECASE)
_EXAMPLE = "https://etcd-1.example.com:2379"


def read_etcd(root: Table, cluster_name: str) -> EtcdConfig | None:
    """None for the built-in Raft."""
    table = root.table("controller")
    refuse_unknown_keys(table, "controller")
    if table.choice("backend", "raft", "etcd") == "raft":
        if unused := [key for key in table if key != "backend"]:
            raise table.fault(unused[0], 'only etcd needs this; write backend = "etcd", or remove the key')
        return None
    endpoints = table.read_list("endpoints", _endpoint, _EXAMPLE)
    if not endpoints:
        raise table.fault("endpoints", f'etcd\'s addresses are missing; write endpoints = ["{_EXAMPLE}"]')
    secure = {endpoint.startswith("https:") for endpoint in endpoints}
    if len(secure) > 1:
        raise table.fault("endpoints", "some have TLS and some not; write https:// for all, or http://")
    for one, other in (("user", "password"), ("certificate", "key")):
        if (one in table) != (other in table):
            given, missing = (one, other) if one in table else (other, one)
            raise table.fault(missing, f"this key is missing; add it, or remove {given}")
    paths = {key: table.read(key, parse_path, "tls/etcd.pem") for key in ("ca", "certificate", "key")}
    files = {key: root.file.parent / path for key, path in paths.items() if path}
    if files and secure == {False}:
        raise table.fault(next(iter(files)), "the endpoints have no TLS; write https://, or remove this key")
    prefix = table.read("prefix", _prefix, "/kerolox/live/") or f"/kerolox/{cluster_name}/"
    return EtcdConfig(
        place=root.place("controller"),
        endpoints=tuple(dict.fromkeys(endpoints)),
        prefix=prefix,
        user=table.read("user", filled, "kerolox"),
        password=read_secret(table, "password"),
        **files,
    )


def _endpoint(text: str) -> str:
    if "@" in text:  # Not quoted: it may hold a password.
        raise ValueError("an endpoint holds a user's name; give it with the keys user and password")
    try:
        if url := _URL.fullmatch(text):
            return f"{url[1].lower()}://{Address.parse(url[2])}"
    except ValueError:
        pass
    raise ValueError(f'{text!r} is not an endpoint; write each one like "{_EXAMPLE}"')


def _prefix(text: str) -> str:
    if not filled(text).isprintable():
        raise ValueError(f'{text!r} holds a control character; write it like "/kerolox/live/"')
    return text.removesuffix("/") + "/"
