"""A voter's identity, term, vote and entry on disk. Every method blocks: call them on a worker.

Invariant: the identity lives in the same file as the vote. A node that loses the file is a new
voter, so it cannot vote twice, nor be counted as holding an entry that it has forgotten.
A second file remembers the directory's cluster and replica group, and outlives the loss of the first.
"""

import logging
from pathlib import Path
from typing import Any

from kerolox.protocol.errors import KeroloxError, ProtocolError
from kerolox.replication import lineage
from kerolox.replication.controller.raft.messages import Entry, HardState
from kerolox.replication.controller.state import FORMAT_VERSION
from kerolox.replication.peer.fields import Fields
from kerolox.store.disk import Disk
from kerolox.store.small_file import GarbledFile, SmallFile

log = logging.getLogger("kerolox.controller")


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
        self._remembered: object = None  # What the second file holds.
        self._directory_id = directory_id
        self._vote = SmallFile(disk, directory / "controller.vote")
        self._cluster = SmallFile(disk, directory / "controller.cluster")
        self.path = self._vote.path

    def read(self) -> HardState:
        try:
            group = None
            if cluster := self._read(self._cluster):
                self._remembered = dict(cluster.rest)
                self.cluster_id = cluster.take("cluster_id", str)
                self.known_voters = list(cluster.sequence("voters", str))
                group = cluster.optional("group", str)
            vote = self._read(self._vote)
            hard = self._parse(vote) if vote else HardState()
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
        self._vote.write(
            {
                "format_version": FORMAT_VERSION,
                "name": self._name,
                "voter_id": self.voter_id,
                "term": hard.term,
                "voted_for": hard.voted_for,
                "entry": hard.entry.to_json() if hard.entry else None,
            }
        )
        self._remember_cluster(hard)

    def _parse(self, fields: Fields) -> HardState:
        if (version := fields.take("format_version", int)) > FORMAT_VERSION:
            raise ProtocolError(f"they have format {version}, and this release reads up to {FORMAT_VERSION}")
        voter_id, name = fields.take("voter_id", str), fields.take("name", str)
        entry = fields.optional("entry", dict)
        if voter_id.rpartition(".")[0] != self._directory_id or (name != self._name and entry is None):
            return HardState()
        if name != self._name:
            raise KeroloxError(
                f"{self.path.parent} is the data directory of the node {name!r}, not of {self._name!r}; "
                f"run it as {name!r}, or give {self._name!r} a directory of its own"
            )
        self.voter_id, self.exists = voter_id, True
        return HardState(
            fields.take("term", int),
            fields.optional("voted_for", str),
            Entry.from_json(entry) if entry else None,
        )

    def _remember_cluster(self, hard: HardState) -> None:
        if hard.entry is not None:
            self._remember(hard.entry.state.cluster_id, sorted(hard.entry.state.voters))

    def _remember(self, cluster_id: str, voters: list[str]) -> None:
        content = {"cluster_id": cluster_id, "voters": voters, "group": self._group}
        if content != self._remembered:
            self._cluster.write(content)
            self.cluster_id, self.known_voters, self._remembered = cluster_id, voters, content

    @staticmethod
    def _read(file: SmallFile) -> Fields | None:
        try:
            value: Any = file.read()
        except GarbledFile as error:
            log.warning("%s.", error)
            return None
        return None if value is None else Fields(value)
