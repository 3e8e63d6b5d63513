"""A mistake in the configuration is one line that names the file, the key and the remedy."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from kerolox.protocol.errors import KeroloxError


class ConfigError(KeroloxError):
    """The configuration cannot be used. Nothing has been started."""


class Place(NamedTuple):
    """A table or a key in a file."""

    file: Path
    keys: tuple[str, ...] = ()

    def __str__(self) -> str:
        quoted = (key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else repr(key) for key in self.keys)
        return f"{self.file}: {'.'.join(quoted)}"

    def at(self, *keys: str) -> "Place":
        return Place(self.file, (*self.keys, *keys))

    def fault(self, cause_and_remedy: str) -> ConfigError:
        return ConfigError(f"{self}: {cause_and_remedy}")


def suggestion(word: str, known: Collection[str]) -> str:
    """The remedy for a word that is not one of the known ones."""
    if close := get_close_matches(word.lower(), known, n=1):
        return f"did you mean {close[0]}?"
    return f"use one of {', '.join(known)}"


def read_text(place: str, file: Path, max_bytes: int) -> str:
    """What is not UTF-8 reads as U+FFFD, so that the caller can say where it is."""
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            text = stream.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{place}: {error.strerror}; give the path of a readable file") from None
    if len(text) > max_bytes:
        raise ConfigError(f"{place}: this is over {max_bytes:,} bytes; give the path of the right file")
    return text
