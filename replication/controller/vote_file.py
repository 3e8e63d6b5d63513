"""A voter's identity, term, vote and entry on disk. Every method blocks: call them on a worker.

Invariant: the identity lives in the same file as the vote. A node that loses the file is a new
voter, so it cannot vote twice, nor be counted as holding an entry that it has forgotten.
A second file remembers the directory's cluster and replica group, and outlives the loss of the first.
"""

import logging
from pathlib import Path
from typing import Any

from msgspec import Struct, to_builtins

from kerolox.protocol.errors import KeroloxError, ProtocolError
from kerolox.replication import lineage
from kerolox.replication.controller.state import FIRST_LEVEL, HardState, StoredEntry
from kerolox.replication.peer.codec import Number, Versioned, convert
from kerolox.store.directory import raise_format
from kerolox.store.disk import Disk
from kerolox.store.small_file import GarbledFile, SmallFile

log = logging.getLogger("kerolox.controller")

FORMAT_VERSION = 1


class _Vote(Versioned):
    name: str
    voter_id: str
    term: Number
    voted_for: str | None
    entry: StoredEntry | None


class _Membership(Struct):
    cluster_id: str
    voters: list[str]
    group: str | None


class VoteFile:
    def __init__(
        self, disk: Disk, directory: Path, name: str, directory_id: str, new_id: str, group: str | None = None
    ) -> None:
        self.voter_id = f"{directory_id}.{new_id}"
        self.cluster_id: str | None = None
        self.known_voters: list[str] = []
        self.exists = False
        self._name = name
        self._group = group
        self._remembered: _Membership | None = None  # What the second file holds.
        self._marked_level = FIRST_LEVEL
        self._disk = disk
        self._directory_id = directory_id
        self._vote = SmallFile(disk, directory / "controller.vote")
        self._cluster = SmallFile(disk, directory / "controller.cluster")
        self.path = self._vote.path

    def read(self) -> HardState:
        try:
            group = None
            if (cluster := self._read(self._cluster)) is not None:
                self._remembered = known = convert(cluster, _Membership)
                self.cluster_id, self.known_voters, group = known.cluster_id, known.voters, known.group
            vote = self._read(self._vote)
            hard = HardState() if vote is None else self._parse(vote)
        except ProtocolError as error:
            raise KeroloxError(
                f"cannot understand the controller's files in {self.path.parent}: {error}; "
                "run the release that wrote them"
            ) from None
        if group not in (None, self._group):
            raise KeroloxError(
                f"{self.path.parent} holds the log of {group}, but the configuration has {self._name!r} "
                f'{f"in {self._group}" if self._group else "as a witness"}; write group = "{group}", '
                "or give it an empty data directory. Nothing was changed"
            )
        if hard.entry and lineage.supersedes(self.cluster_id, hard.entry.state.cluster_id):
            hard = HardState()  # It crashed while it gave way.
        if self.cluster_id and not self.exists:
            log.warning("The vote in %s is lost. This node keeps its data, and is a new voter.", self.path)
        self._remember_cluster(hard)
        return hard

    def write(self, hard: HardState, cluster_id: str | None = None) -> None:
        """A `cluster_id` to which the node has given way is saved first, so that it never goes back."""
        if cluster_id and hard.entry is None:
            self._remember(cluster_id, self.known_voters)
        if hard.entry and hard.entry.state.feature_level > self._marked_level:
            # An older release must refuse the directory before its recovery reads the log.
            raise_format(self._disk, self.path.parent, hard.entry.state.feature_level)
            self._marked_level = hard.entry.state.feature_level
        entry = StoredEntry.of(hard.entry) if hard.entry else None
        vote = _Vote(FORMAT_VERSION, self._name, self.voter_id, hard.term, hard.voted_for, entry)
        self._vote.write(to_builtins(vote))
        self._remember_cluster(hard)

    def _parse(self, value: object) -> HardState:
        if (version := convert(value, Versioned).format_version) > FORMAT_VERSION:
            raise ProtocolError(f"they have format {version}, and this release reads up to {FORMAT_VERSION}")
        vote = convert(value, _Vote)
        voter_id, name, entry = vote.voter_id, vote.name, vote.entry
        if voter_id.rpartition(".")[0] != self._directory_id or (name != self._name and entry is None):
            return HardState()
        if name != self._name:
            raise KeroloxError(
                f"{self.path.parent} is the data directory of the node {name!r}, not of {self._name!r}; "
                f"run it as {name!r}, or give {self._name!r} a directory of its own"
            )
        self.voter_id, self.exists = voter_id, True
        return HardState(vote.term, vote.voted_for, entry.load() if entry else None)

    def _remember_cluster(self, hard: HardState) -> None:
        if hard.entry is not None:
            self._remember(hard.entry.state.cluster_id, sorted(hard.entry.state.voters))

    def _remember(self, cluster_id: str, voters: list[str]) -> None:
        content = _Membership(cluster_id, voters, self._group)
        if content != self._remembered:
            self._cluster.write(to_builtins(content))
            self.cluster_id, self.known_voters, self._remembered = cluster_id, voters, content

    @staticmethod
    def _read(file: SmallFile) -> Any:
        try:
            return file.read()
        except GarbledFile as error:
            log.warning("%s.", error)
            return None
