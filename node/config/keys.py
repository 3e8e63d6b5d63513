"""Every key of cluster.toml, and the kinds of value that several tables share."""

from pathlib import Path

from kerolox.node.config.toml_table import Table, suggestion

KEYS = {
    "cluster": (
        "name",
        "flush",
        "replication",
        "min_in_sync",
        "secret",
        "auto_create_topics",
        "name_servers",
    ),
    "store": ("segment_size", "retention", "retention_size", "index"),
    "controller": ("backend", "endpoints", "prefix", "user", "password", "ca", "certificate", "key"),
    "nodes.NAME": (
        "group",
        "client",
        "peer",
        "admin",
        "data",
        "advertise",
        "advertise_peer",
        "advertise_admin",
    ),
    "groups.NAME": ("advertise",),
    "access": ("full_token", "read_token", "open_client_port"),
    "users.NAME": ("secret", "read", "write", "admin", "groups"),
    "tls": ("certificate", "key", "ca", "listeners"),
}
_TABLES = [heading.partition(".")[0] for heading in KEYS]


def refuse_unknown_keys(table: Table, heading: str | None) -> None:
    known = KEYS[heading] if heading else _TABLES
    for key in table:
        if key in known:
            continue
        if homes := [f"[{other}]" for other, keys in KEYS.items() if key in keys]:
            raise table.fault(key, f"this key does not belong here; move it under {' or '.join(homes)}")
        raise table.fault(key, f"unknown key; {suggestion(key, known)}")


def filled(text: str) -> str:
    if not text:
        raise ValueError("this is empty; give it a value")
    return text


def parse_path(text: str) -> Path:
    if "-----BEGIN" in text:  # Not quoted: it may be a private key.
        raise ValueError("this is a PEM file's content; save it in a file, and give that file's path")
    if not filled(text).isprintable() or "\\" in text:
        raise ValueError(f"{text!r} holds a backslash or a control character; separate folders with /")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError(f"{text!r} names no user's home; write the full path") from None
