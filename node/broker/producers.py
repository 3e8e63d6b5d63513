"""Which connections lead to each producer, for replies and for checks of transactions.

Anyone can announce a client id. So a reply goes to the user who sent its request, or where this master has
not seen that, to the user who has held the id longest.
"""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from kerolox.node.broker.call import Caller
from kerolox.node.broker.memberships import Membership, Memberships
from kerolox.node.config.rights import writer_may

REPLY_TO = "REPLY_TO_CLIENT"
MAX_REQUESTS = 65_536  # The newest, whose users are remembered.


@dataclass(slots=True, eq=False)
class Producer(Membership):
    rights: str | None  # What its user may send to.
    since: int = 0  # When its user began to hold the client id, in the order of all heartbeats.


class Producers(Memberships[Producer]):
    def __init__(self) -> None:
        super().__init__()
        self._claims = count()
        self._requesters: OrderedDict[int, str] = OrderedDict()  # Users, by `_request_key`.

    def put(self, member: Producer) -> None:
        held = (each.since for each in self.by_client.get(member.client_id, ()) if each.user == member.user)
        member.since = next(held, next(self._claims))
        super().put(member)

    def note_request(self, properties: Mapping[str, str], born_host: bytes) -> None:
        claims = self.by_client.get(properties[REPLY_TO], ())
        if user := next((each.user for each in claims if each.caller.born_host == born_host), None):
            self._requesters.setdefault(_request_key(properties), user)
            if len(self._requesters) > MAX_REQUESTS:
                self._requesters.popitem(last=False)

    def requester_of(self, reply: Mapping[str, str]) -> Caller | None:
        """The connection on which it spoke last."""
        user = self._requesters.get(_request_key(reply))
        claims = [each for each in self.by_client.get(reply[REPLY_TO], ()) if user in (None, each.user)]
        return min(reversed(claims), key=attrgetter("since")).caller if claims else None

    def callers_of(self, group: str, topic: str) -> list[Caller]:
        """Anyone can claim a producer group, so only those count who may send to the topic."""
        return list({each.caller: None for each in self.members_of(group) if writer_may(each.rights, topic)})


def _request_key(properties: Mapping[str, str]) -> int:
    """A reply repeats both of these."""
    return hash((properties[REPLY_TO], properties.get("CORRELATION_ID")))
