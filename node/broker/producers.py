"""Which connections lead to each producer, for replies and for checks of transactions."""

from dataclasses import dataclass

from kerolox.node.broker.call import Caller
from kerolox.node.broker.memberships import Membership, Memberships
from kerolox.node.config.rights import writer_may


@dataclass(slots=True, eq=False)
class Producer(Membership):
    rights: str | None  # What its user may send to.


class Producers(Memberships[Producer]):
    def caller_of(self, client_id: str) -> Caller | None:
        """The connection on which it spoke last."""
        producers = self.by_client.get(client_id)
        return next(reversed(producers)).caller if producers else None

    def callers_of(self, group: str, topic: str) -> list[Caller]:
        """Anyone can claim a producer group, so only those count who may send to the topic."""
        return list({each.caller: None for each in self.members_of(group) if writer_may(each.rights, topic)})
