"""Read cluster.toml into the structs of `model`, key by key, since msgspec's errors name no remedy.

Invariants: no key is ignored, because a misspelt setting would leave its default silently in force.
A value of the wrong type is never quoted, since it may be a secret.
"""

import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import msgspec

from kerolox.node.config import values
from kerolox.node.config.errors import ConfigError, Place, read_text, suggestion
from kerolox.node.config.model import SECRET, ClusterFile, Text, Texts
from kerolox.node.config.secrets import Secret

S = TypeVar("S", bound=msgspec.Struct)

MAX_FILE_BYTES = 2**20

_KINDS = {str: "text in quotes", int: "a whole number", bool: "true or false", dict: "a table"}
_SOURCES = {"file": Text(values.path, "PATH"), "env": Text(values.variable, "VARIABLE")}


def _keys(table: type[msgspec.Struct]) -> tuple[str, ...]:
    return tuple(key for key in table.__struct_fields__ if key != "place")


KEYS = {
    f"{field.name}.NAME" if get_origin(field.type) is dict else field.name: _keys(table)
    for field in msgspec.structs.fields(ClusterFile)
    for table in get_args(field.type) or [field.type]
    if hasattr(table, "__struct_fields__")
}


def read_file(file: Path) -> ClusterFile:
    text = read_text(str(file), file, MAX_FILE_BYTES)
    if undecoded := re.search("[\0\ufffd]", text):
        line = text.count("\n", 0, undecoded.start()) + 1
        raise ConfigError(f"{file}: line {line} is not UTF-8 text, as TOML must be; save the file as UTF-8")
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{file}: this is not valid TOML: {error}; {_remedy(str(error), text)}") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{file}: a value is too long or too deeply nested; shorten it") from None
    return _read_table(ClusterFile, Place(file), {"cluster": {}, "controller": {}} | tables)


def _read(kind: Any, place: Place, value: object) -> Any:
    first, *rest = get_args(kind) or [kind]
    if rest and isinstance(rest[0], Text):
        return _parse(rest[0], place, value)
    if get_origin(kind) is dict:
        return _read_named_tables(first, rest[0], place, _read(dict, place, value))
    if issubclass(first, msgspec.Struct):
        return _read_table(first, place, _read(dict, place, value))
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        found = _KINDS.get(type(value), "a list, a fraction or a date")
        raise place.fault(f"found {found}; write {_KINDS[first]}, without quotes") from None


def _read_table(kind: type[S], place: Place, given: dict[str, object]) -> S:
    if (unknown := next((key for key in given if key not in _keys(kind)), None)) is not None:
        if homes := " or ".join(f"[{heading}]" for heading, keys in KEYS.items() if unknown in keys):
            raise place.at(unknown).fault(f"this key does not belong here; move it under {homes}")
        raise place.at(unknown).fault(f"unknown key; {suggestion(unknown, _keys(kind))}")
    read: dict[str, object] = {}
    for field in msgspec.structs.fields(kind):
        key = field.name
        if key == "place":
            read[key] = str(place)
        elif key in given:
            read[key] = _read(field.type, place.at(key), given[key])
        elif field.required:
            example = get_args(field.type)[1].example
            raise place.at(key).fault(f'this key is missing; add a line like {key} = "{example}"')
    return kind(**read)


def _read_named_tables(name_kind: Any, kind: type[S], place: Place, given: dict[str, object]) -> dict[str, S]:
    for name, table in given.items():
        if name in _keys(kind) and not isinstance(table, dict):
            cause = f"this key belongs to one {place.keys[-1].removesuffix('s')}"
            raise place.at(name).fault(f"{cause}; give its table a name, as in [{place.keys[-1]}.NAME]")
        if _read(name_kind, place.at(name), name) != name:
            raise place.at(name).fault("this name has space around it; remove that")
    return {name: _read(kind, place.at(name), table) for name, table in given.items()}


def _parse(form: Text, place: Place, value: object) -> Any:
    if form is SECRET and isinstance(value, dict):
        if list(value) not in (["file"], ["env"]):
            raise place.fault('this names no one source; write { file = "PATH" } or { env = "VARIABLE" }')
        source = {key: _parse(_SOURCES[key], place.at(key), text) for key, text in value.items()}
        return Secret(str(place), file=source.get("file"), variable=source.get("env"))
    is_list = isinstance(form, Texts)
    try:
        texts = msgspec.convert(value if is_list and isinstance(value, list) else [value], list[str])
        parsed = [form.parse(text.strip()) for text in texts]
    except msgspec.ValidationError:
        kind, example = ("a list of texts", '["{}"]') if is_list else ("text in quotes", '"{}"')
        remedy = f"write it like {place.keys[-1]} = {example.format(form.example)}"
        raise place.fault(f"this must be {kind}; {remedy}") from None
    except ValueError as error:
        raise place.fault(str(error)) from None
    if is_list:
        return tuple(dict.fromkeys(parsed))
    if form is SECRET:
        return Secret(str(place), text=str(parsed[0]))
    return place.file.parent / parsed[0] if isinstance(parsed[0], Path) else parsed[0]


def _remedy(error: str, text: str) -> str:
    """Judge by the line, from the character at which the parser stopped."""
    at = re.search(r"at line (\d+), column (\d+)", error)
    line = text.split("\n")[int(at[1]) - 1] if at else ""
    rest = line[int(at[2]) - 1 :] if at else ""
    if rest.startswith("```"):
        return "remove the Markdown fences (```) around it"
    if re.search("[“”‘’„]", (rest or line).partition("#")[0]):
        return 'replace its curly quotes with straight ones (")'
    if re.match(r"[^\t -~]", rest):
        return f"remove the character U+{ord(rest[0]):04X} there, or type a plain space in its place"
    if "\\" in line:
        return "put text with backslashes in 'single quotes'"
    if "twice" in error or "overwrite" in error:
        return "it is given twice, so remove one"
    return 'each line should read [table], key = "text", key = 2 or key = true'
