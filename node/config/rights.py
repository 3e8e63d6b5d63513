"""What one user may do with each topic and group. No I/O.

A group's retry topic belongs to the group: no pattern of topics opens it, not even `*`.
An internal topic holds what belongs to every topic and group, so only its exact name opens it.
"""

import fnmatch
import re
from collections.abc import Sequence
from functools import lru_cache

import orjson

from kerolox.node.config.internal_topics import INTERNAL_QUEUES
from kerolox.protocol.limits import RETRY_PREFIX

# The header field in which a node tells whichever node finds a record what its client may read.
READER = "reader"
WRITER = "writer"  # The same for what it may send to.


class Rights:
    def __init__(
        self, read: Sequence[str], write: Sequence[str], admin: Sequence[str], groups: Sequence[str]
    ) -> None:
        self._read = _compile([*read, *admin])
        self._write = _compile([*write, *admin])
        self._admin = _compile(admin)
        self._groups = _compile(groups)
        self._named_internal = INTERNAL_QUEUES.keys() & {*read, *admin}
        self.reads_every_topic = "*" in (*read, *admin)
        self.writes_any_topic = bool(write or admin)
        self.as_reader = orjson.dumps([[*read, *admin], groups]).decode()
        self.as_writer = orjson.dumps([[*write, *admin], groups]).decode()

    @classmethod
    def of_reader(cls, text: str) -> "Rights":
        """Text that no node wrote allows nothing."""
        try:
            read, groups = orjson.loads(text)
            return cls(read, (), (), groups)
        except (TypeError, ValueError, KeyError):
            return cls((), (), (), ())

    def may_join(self, group: str) -> bool:
        return self._groups.match(group) is not None

    def may_read(self, topic: str) -> bool:
        if topic in INTERNAL_QUEUES:
            return topic in self._named_internal
        return self._allows(self._read, topic)

    def may_write(self, topic: str) -> bool:
        return self._allows(self._write, topic)

    def may_administer(self, topic: str) -> bool:
        return self._admin.match(topic) is not None and self._allows(self._admin, topic)

    def _allows(self, patterns: re.Pattern[str], topic: str) -> bool:
        if topic.startswith(RETRY_PREFIX):
            return self.may_join(topic.removeprefix(RETRY_PREFIX))
        return patterns.match(topic) is not None


def writer_may(text: str | None, topic: str) -> bool:
    """Judge by a request's WRITER field. It has none where the cluster has no users."""
    return text is None or _of_patterns(text).may_read(topic)


_of_patterns = lru_cache(maxsize=64)(Rights.of_reader)  # Both fields have one form.


def _compile(patterns: Sequence[str]) -> re.Pattern[str]:
    """fnmatch's expressions match whole names, and never backtrack for long."""
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")
