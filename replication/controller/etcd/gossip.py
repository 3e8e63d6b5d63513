"""What a node that keeps the controller's value in etcd adds to its gossip. No I/O."""

from typing import Any, NamedTuple

from kerolox.replication.controller.raft.messages import Tip
from kerolox.replication.peer.fields import Fields


class Beacon(NamedTuple):
    held: Tip  # Of the newest value that it has.
    found: Tip | None  # Of the one in etcd. None while it cannot read etcd.
    able: bool  # It could lead.
    term: int  # While it leads, the revision at which it took the seat. Otherwise 0.
    content: bool  # It is or hears a leader that half of the nodes answer.

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"held": self.held._asdict(), "found": self.found and self.found._asdict()}

    @classmethod
    def from_json(cls, value: Any) -> "Beacon":
        fields = Fields(value)
        found = fields.optional("found", dict)
        return cls(
            held=_tip(fields.take("held", dict)),
            found=None if found is None else _tip(found),
            able=fields.take("able", bool),
            term=fields.take("term", int),
            content=fields.take("content", bool),
        )


def _tip(value: Any) -> Tip:
    fields = Fields(value)
    return Tip(fields.take("term", int), fields.take("number", int))
