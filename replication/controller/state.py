"""The controller's one value, and the reports from which it is decided.

Invariant: a value that passes through this release keeps the fields that a later release added.
`from_json` raises ProtocolError for anything of the wrong shape.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kerolox.replication.peer.fields import Fields

FORMAT_VERSION = 1
LOST_EPOCHS = "has lost its list of epochs"  # A reason to be unfit, and how an imported log looks.


def _flatten(value: Any, **nested: Any) -> dict[str, Any]:
    known = vars(value) | nested
    return {**known.pop("unknown", {}), **known}


@dataclass(frozen=True)
class GroupState:
    name: str
    master: str | None
    incarnation: str  # The master's, when it was elected.
    epoch: int
    in_sync: Mapping[str, str]  # Node name to directory id. Includes the master.
    version: int  # Of `in_sync`. Every election and every applied proposal raises it.
    min_in_sync: int
    addresses: tuple[str, ...]  # Every store address that the group has used.
    forced_epoch: int = 0  # Of the latest forced election. A log from before it may lose confirmed records.
    unknown: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def to_json(self) -> dict[str, Any]:
        return _flatten(self, in_sync=dict(self.in_sync), addresses=list(self.addresses))

    @classmethod
    def from_json(cls, value: Any) -> "GroupState":
        fields = Fields(value)
        return cls(
            name=fields.take("name", str),
            master=fields.optional("master", str),
            incarnation=fields.take("incarnation", str),
            epoch=fields.take("epoch", int),
            in_sync=fields.mapping("in_sync", str),
            version=fields.take("version", int),
            min_in_sync=fields.take("min_in_sync", int),
            addresses=fields.sequence("addresses", str),
            forced_epoch=fields.optional("forced_epoch", int) or 0,
            unknown=fields.rest,
        )


@dataclass(frozen=True)
class Election:
    group: str
    epoch: int
    master: str
    reason: str
    time_ms: int
    unknown: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def to_json(self) -> dict[str, Any]:
        return _flatten(self)

    @classmethod
    def from_json(cls, value: Any) -> "Election":
        fields = Fields(value)
        return cls(
            group=fields.take("group", str),
            epoch=fields.take("epoch", int),
            master=fields.take("master", str),
            reason=fields.take("reason", str),
            time_ms=fields.take("time_ms", int),
            unknown=fields.rest,
        )


@dataclass(frozen=True)
class ClusterState:
    cluster_id: str
    format_version: int
    segment_size_bytes: int
    voters: Mapping[str, str]  # Node name to voter id: its directory id, a dot, and its vote file's id.
    groups: Mapping[str, GroupState]
    elections: tuple[Election, ...]  # Oldest first.
    removed: Mapping[str, str] = field(default_factory=dict)  # Node name to directory id, oldest first.
    unknown: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def to_json(self) -> dict[str, Any]:
        return _flatten(
            self,
            voters=dict(self.voters),
            removed=dict(self.removed),
            groups={name: group.to_json() for name, group in self.groups.items()},
            elections=[election.to_json() for election in self.elections],
        )

    @classmethod
    def from_json(cls, value: Any) -> "ClusterState":
        fields = Fields(value)
        groups = fields.mapping("groups", dict)
        return cls(
            cluster_id=fields.take("cluster_id", str),
            format_version=fields.take("format_version", int),
            segment_size_bytes=fields.take("segment_size_bytes", int),
            voters=fields.mapping("voters", str),
            groups={name: GroupState.from_json(group) for name, group in groups.items()},
            elections=tuple(map(Election.from_json, fields.sequence("elections", dict))),
            removed=fields.mapping("removed", str) if "removed" in fields.rest else {},
            unknown=fields.rest,
        )


@dataclass(frozen=True)
class Proposal:
    """A master's request to replace the in-sync set that has this version."""

    version: int
    in_sync: Mapping[str, str]
    reason: str

    def to_json(self) -> dict[str, Any]:
        return _flatten(self, in_sync=dict(self.in_sync))

    @classmethod
    def from_json(cls, value: Any) -> "Proposal":
        fields = Fields(value)
        return cls(fields.take("version", int), fields.mapping("in_sync", str), fields.take("reason", str))


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a node says of itself."""

    name: str
    directory_id: str
    group: str | None  # None for a witness.
    incarnation: str  # New at every start, and whenever the node gives up a mastership.
    store_address: str
    past_addresses: tuple[str, ...] = ()  # In the ids of the records that an import or a salvage took over.
    last_epoch: int
    log_end: int
    unclean: bool = False  # It restarted uncleanly, and has not been in touch with a master since.
    unfit: str | None = None  # Why it must not be master, as in "b is stopping".
    min_in_sync: int = 1  # What its configuration asks for.
    proposal: Proposal | None = None  # Repeated until the version moves.
    successor: str | None = None  # The member to which an operator asked this master to hand over.
    status: Mapping[str, Any] = field(default_factory=dict)  # For people; the controller ignores it.

    @property
    def empty(self) -> bool:
        return self.log_end == 0 and self.last_epoch == 0

    def to_json(self) -> dict[str, Any]:
        return _flatten(
            self,
            proposal=self.proposal and self.proposal.to_json(),
            status=dict(self.status),
            past_addresses=list(self.past_addresses),
        )

    @classmethod
    def from_json(cls, value: Any) -> "Report":
        fields = Fields(value)
        proposal = fields.optional("proposal", dict)
        return cls(
            name=fields.take("name", str),
            directory_id=fields.take("directory_id", str),
            group=fields.optional("group", str),
            incarnation=fields.take("incarnation", str),
            store_address=fields.take("store_address", str),
            past_addresses=fields.sequence("past_addresses", str),
            last_epoch=fields.take("last_epoch", int),
            log_end=fields.take("log_end", int),
            unclean=fields.take("unclean", bool),
            unfit=fields.optional("unfit", str),
            min_in_sync=fields.take("min_in_sync", int),
            proposal=None if proposal is None else Proposal.from_json(proposal),
            successor=fields.optional("successor", str),
            status=fields.take("status", dict),
        )
