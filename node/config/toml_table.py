"""Read a TOML file one typed key at a time.

Invariant: every fault is one line that names the file, the key and the remedy. No key is
ignored, because a misspelt setting would otherwise leave its default silently in force.
"""

import codecs
import re
import tomllib
from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from kerolox.protocol.errors import KeroloxError

T = TypeVar("T")

_KINDS = {
    str: "text in quotes",
    int: "a whole number without quotes",
    bool: "true or false without quotes",
    dict: "a table",
    list: "a list",
    float: "a fraction",
}
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_STRING = "|".join((r'"""(?s:\\.|[^\\])*?"""', r"'''(?s:.)*?'''", r'"(?:\\.|[^"\\\n])*"', r"'[^'\n]*'"))
_TOKEN = re.compile(rf"(?P<string>{_STRING})|#.*|[^\S\n]|[\u200b\ufeff]")


class ConfigError(KeroloxError):
    """The configuration cannot be used. Nothing has been started."""


def suggestion(word: str, known: Collection[str]) -> str:
    """The remedy for a word that is not one of the known ones."""
    if close := get_close_matches(word.lower(), known, n=1):
        return f"did you mean {close[0]}?"
    return f"use one of {', '.join(known)}"


class Table:
    def __init__(self, file: Path, values: dict[str, Any], keys: tuple[str, ...] = ()) -> None:
        self.file = file
        self._values = values
        self._keys = keys

    @classmethod
    def parse(cls, file: Path, data: bytes) -> "Table":
        text = _decode(file, data)
        try:
            return cls(file, tomllib.loads(text))
        except tomllib.TOMLDecodeError as error:
            raise ConfigError(f"{file}: {_explain(error, text)}") from None
        except (RecursionError, ValueError):
            raise ConfigError(f"{file}: a value is too long or too deeply nested; shorten it") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def place(self, key: str) -> str:
        dotted = ".".join(part if _BARE_KEY.fullmatch(part) else repr(part) for part in (*self._keys, key))
        return f"{self.file}: {dotted}"

    def fault(self, key: str, cause_and_remedy: str) -> ConfigError:
        return ConfigError(f"{self.place(key)}: {cause_and_remedy}")

    def get(self, key: str, kind: type[T]) -> T | None:
        """The value is never quoted in the fault, since it may be a secret."""
        value = self._values.get(key)
        if value is None or type(value) is kind:
            return value
        found = _KINDS.get(type(value), "a date or a time").removesuffix(" without quotes")
        raise self.fault(key, f"found {found}; write {_KINDS[kind]}")

    def holds_table(self, key: str) -> bool:
        return isinstance(self._values.get(key), dict)

    def table(self, key: str) -> "Table":
        return Table(self.file, self.get(key, dict) or {}, (*self._keys, key))

    def read(self, key: str, parse: Callable[[str], T], example: str) -> T | None:
        """Read text through `parse`, whose ValueError gives the cause and the remedy."""
        value = self._values.get(key)
        if value is None:
            return None
        if not isinstance(value, str):
            raise self.fault(key, f'this must be text in quotes; write it like {key} = "{example}"')
        try:
            return parse(value.strip())
        except ValueError as error:
            raise self.fault(key, str(error)) from None

    def require(self, key: str, parse: Callable[[str], T], example: str) -> T:
        value = self.read(key, parse, example)
        if value is None:
            raise self.fault(key, f'this key is missing; add a line like {key} = "{example}"')
        return value

    def read_list(self, key: str, parse: Callable[[str], T], example: str) -> tuple[T, ...] | None:
        """One text alone reads as a list of one."""
        value = self._values.get(key)
        if value is None:
            return None
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise self.fault(key, f'this must be a list of texts; write it like {key} = ["{example}"]')
        try:
            return tuple(parse(item.strip()) for item in items)
        except ValueError as error:
            raise self.fault(key, str(error)) from None

    def choice(self, key: str, *words: str) -> str:
        """The first word is the default."""

        def parse(text: str) -> str:
            if text.lower() not in words:
                raise ValueError(f"{text!r} is not a choice here; {suggestion(text, words)}")
            return text.lower()

        return self.read(key, parse, words[0]) or words[0]


def _decode(file: Path, data: bytes) -> str:
    """Undo what editors and web pages do to a file, wherever that cannot change a value."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    # Comments go, so that their encoding does not matter, and odd spaces between values become plain.
    text = _TOKEN.sub(lambda token: token["string"] or " ", re.sub(r"\r\n?", "\n", text))
    if undecoded := re.search("[\0\ufffd]", text):
        line = text.count("\n", 0, undecoded.start()) + 1
        raise ConfigError(f"{file}: line {line} is not UTF-8 text; save the file as UTF-8")
    return text


def _explain(error: tomllib.TOMLDecodeError, text: str) -> str:
    place = re.search(r"at line (\d+)", str(error))
    lines = text.split("\n")
    code = lines[int(place[1]) - 1] if place else lines[-1]
    if code.lstrip().startswith("```"):
        remedy = "remove the Markdown fences (```) around it"
    elif re.search("[“”‘’„]", code):
        remedy = 'replace its curly quotes with straight ones (")'
    elif odd := re.search(r"[^\t -~]", re.sub(r"\".*\"|'.*'", "", code)):
        remedy = f"remove the character U+{ord(odd[0]):04X} from that line"
    elif "\\" in code:
        remedy = "put text with backslashes in 'single quotes'"
    elif "twice" in str(error) or "overwrite" in str(error):
        remedy = "it is given twice, so remove one"
    else:
        remedy = 'each line should read [table], key = "text", key = 2 or key = true'
    return f"this is not valid TOML: {error}; {remedy}"
