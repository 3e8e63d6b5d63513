"""Read the tables of cluster.toml that say who may do what: [access], [users.NAME] and [tls]."""

import re
from dataclasses import replace

from kerolox.node.config.keys import KEYS, filled, parse_path, refuse_unknown_keys
from kerolox.node.config.model import LISTENERS, ClusterConfig, TlsConfig, UserConfig
from kerolox.node.config.secrets import Secret
from kerolox.node.config.toml_table import Table, suggestion
from kerolox.protocol.limits import RETRY_PREFIX

_USER_NAME = re.compile(r"[A-Za-z0-9._@-]{1,64}")
_PATTERN = re.compile(r"[A-Za-z0-9_%|*-]+")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def with_access(root: Table, config: ClusterConfig) -> ClusterConfig:
    access, users = root.table("access"), root.table("users")
    refuse_unknown_keys(access, "access")
    config = replace(
        config,
        users={name: _read_user(users, name) for name in users},
        full_token=read_secret(access, "full_token"),
        read_token=read_secret(access, "read_token"),
        tls=_read_tls(root),
    )
    is_open = access.get("open_client_port", bool)
    if is_open and config.users:
        raise access.fault("open_client_port", "the client port cannot be open and have users; remove one")
    return config


def missing_credentials(root: Table, config: ClusterConfig, listener: str) -> str | None:
    """What to add before this kind of listener may leave loopback."""
    if listener == "peer" and not config.secret:
        return 'add secret = { file = "secrets/cluster" } under [cluster], the same on every node'
    if listener == "admin" and not (config.full_token or config.read_token):
        return 'add full_token = { file = "secrets/full-token" } under [access]'
    is_open = root.table("access").get("open_client_port", bool)
    if listener == "client" and not (config.users or is_open):
        return "add a [users.NAME] table, or on a trusted network open_client_port = true under [access]"
    return None


def read_secret(table: Table, key: str) -> Secret | None:
    if not table.holds_table(key):
        text = table.read(key, _secret_text, "a long random phrase")
        return None if text is None else Secret(table.place(key), text=text)
    source = table.table(key)
    if list(source) == ["file"]:
        return Secret(table.place(key), file=table.file.parent / source.require("file", parse_path, "PATH"))
    if list(source) == ["env"]:
        return Secret(table.place(key), variable=source.require("env", _variable, "VARIABLE"))
    raise table.fault(key, 'this names no one source; write { file = "PATH" } or { env = "VARIABLE" }')


def _secret_text(text: str) -> str:
    if re.fullmatch(rf"\$\{{{_VARIABLE.pattern}\}}|\$[A-Z_]+", text):  # As it stands, anyone could guess it.
        raise ValueError('variables are not expanded in text; write { env = "VARIABLE" }')
    return filled(text)


def _variable(text: str) -> str:
    if not _VARIABLE.fullmatch(text):  # Not quoted: it may be the secret itself, put here by mistake.
        raise ValueError("this is not a variable's name; use letters, digits and '_', with no $")
    return text


def _read_user(users: Table, name: str) -> UserConfig:
    if name in KEYS["users.NAME"] and not users.holds_table(name):
        raise users.fault(name, "this key belongs to one user; give its table a name, as in [users.shop]")
    if not _USER_NAME.fullmatch(name):
        raise users.fault(name, "illegal user name; use up to 64 letters, digits, '.', '_', '-' and '@'")
    table = users.table(name)
    refuse_unknown_keys(table, "users.NAME")
    secret = read_secret(table, "secret")
    if secret is None:
        raise table.fault("secret", 'this key is missing; add a line like secret = { file = "PATH" }')
    read, write, admin, groups = (
        table.read_list(key, _pattern, "orders-*") or () for key in ("read", "write", "admin", "groups")
    )
    return UserConfig(secret, read, write, admin, groups)


def _pattern(text: str) -> str:
    if not _PATTERN.fullmatch(text):
        raise ValueError(f'{text!r} can match no name; list names or patterns, like ["orders", "audit-*"]')
    if text.startswith(RETRY_PREFIX):
        raise ValueError(f"{text!r} is a retry topic, which comes with its group; list that under groups")
    return text


def _read_tls(root: Table) -> TlsConfig | None:
    if "tls" not in root:
        return None
    table, folder = root.table("tls"), root.file.parent
    refuse_unknown_keys(table, "tls")
    ca, listeners = (
        table.read("ca", parse_path, "tls/ca.pem"),
        table.read_list("listeners", _listener, "peer"),
    )
    if listeners == ():
        raise table.fault("listeners", "this is empty; name a listener, or remove [tls]")
    return TlsConfig(
        place=root.place("tls"),
        certificate=folder / table.require("certificate", parse_path, "tls/node.pem"),
        key=folder / table.require("key", parse_path, "tls/node.key"),
        ca=ca and folder / ca,
        listeners=listeners or LISTENERS,
    )


def _listener(text: str) -> str:
    if text.lower() not in LISTENERS:
        raise ValueError(f"{text!r} is not a listener; {suggestion(text, LISTENERS)}")
    return text.lower()
