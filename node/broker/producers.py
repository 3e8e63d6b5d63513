"""Which connections lead to each producer, for replies and for questions about transactions.

This lives in the master's memory alone. Clients repeat it every 30 s, and nodes replay it at a failover.
"""

from dataclasses import dataclass

from kerolox.node.broker.call import Call, Caller
from kerolox.node.broker.errors import Refusal
from kerolox.node.config.rights import WRITER, writer_may
from kerolox.node.remoting.heartbeats import Heartbeat
from kerolox.protocol.codes import ResponseCode

PRODUCER_LIFETIME_S = 120
MAX_PRODUCERS = 200_000  # One for each client, producer group and connection.


@dataclass(slots=True, eq=False)
class Producer:
    client_id: str
    group: str
    caller: Caller
    expires_at: float
    language: str
    version: int
    rights: str | None  # What its user may send to.


class Producers:
    def __init__(self) -> None:
        self._by_caller: dict[Caller, dict[tuple[str, str], Producer]] = {}
        # In both, the one that was heard from last comes last.
        self._by_client: dict[str, dict[Producer, None]] = {}
        self._by_group: dict[str, dict[Producer, None]] = {}
        self._count = 0

    def note(self, call: Call, heartbeat: Heartbeat) -> None:
        client_id, caller, request = heartbeat.client_id, call.caller, call.request
        known = self._by_caller.get(caller, {})
        if (
            self._count + sum((client_id, group) not in known for group in heartbeat.producing)
            > MAX_PRODUCERS
        ):
            cause = f"there are already {self._count:,} producers"
            raise Refusal(ResponseCode.NO_PERMISSION, "too_many_producers", cause, "Stop some")
        for group in heartbeat.producing:
            if old := known.get((client_id, group)):
                self._remove(old)
            expires_at = call.deadline + PRODUCER_LIFETIME_S
            producer = Producer(
                client_id,
                group,
                caller,
                expires_at,
                request.language,
                request.version,
                request.fields.get(WRITER),
            )
            self._by_caller.setdefault(caller, {})[client_id, group] = producer
            self._by_client.setdefault(client_id, {})[producer] = None
            self._by_group.setdefault(group, {})[producer] = None
            self._count += 1

    def of_client(self, client_id: str) -> Caller | None:
        """The connection on which it spoke last."""
        producers = self._by_client.get(client_id)
        return next(reversed(producers)).caller if producers else None

    def of_group(self, group: str, topic: str) -> list[Caller]:
        """Anyone can claim a producer group, so only those count who may send to the topic."""
        return list({each.caller: None for each in self.members_of(group) if writer_may(each.rights, topic)})

    def members_of(self, group: str) -> list[Producer]:
        return list(self._by_group.get(group, ()))

    def leave(self, client_id: str, group: str) -> None:
        for producer in [each for each in self._by_client.get(client_id, ()) if each.group == group]:
            self._remove(producer)

    def forget(self, caller: Caller) -> None:
        for producer in list(self._by_caller.get(caller, {}).values()):
            self._remove(producer)

    def expire(self, now: float) -> None:
        for producer in [
            each for group in self._by_group.values() for each in group if each.expires_at <= now
        ]:
            self._remove(producer)

    def _remove(self, producer: Producer) -> None:
        self._count -= 1
        del self._by_caller[producer.caller][producer.client_id, producer.group]
        if not self._by_caller[producer.caller]:
            del self._by_caller[producer.caller]
        for index, key in ((self._by_client, producer.client_id), (self._by_group, producer.group)):
            del index[key][producer]
            if not index[key]:
                del index[key]
