"""Queue locks, with which one member of a group at a time consumes a queue in order.

Invariant: a queue is granted to another client only after its owner has unlocked it, or 60 s after the
owner's last grant by any master. Three rules keep that across failovers, with no shared clock:

- Owners are in the log, so a new master knows every grant that was answered.
- A renewal writes a record too, and waits for it. A deposed or cut-off master cannot confirm one.
- A new master counts every lock's 60 s from its own start, which is later than any grant before it.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import orjson

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import Call, Caller
from kerolox.node.broker.errors import Refusal, check_name, quoted
from kerolox.node.broker.topics import Catalog
from kerolox.node.remoting.heartbeats import MAX_CLIENT_ID_LENGTH
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.limits import group_name_fault
from kerolox.store import Change, Delete, Put

LOCKS = "locks"  # "group/topic/queue id" to the owner's client id and socket address.
LIFETIME_S = 60
TRUSTED_S = 35  # Clients rely on a grant for 30 s from its answer, which takes time. They renew every 20 s.
MAX_LOCKS = 200_000
MAX_REQUEST_BYTES = 8 * 1024 * 1024


class LockedQueue(msgspec.Struct, frozen=True, rename="camel"):
    topic: str
    queue_id: int
    broker_name: str = ""


class LockRequest(msgspec.Struct, rename="camel"):
    consumer_group: str
    client_id: str
    mq_set: list[LockedQueue] = []


def parse_lock_request(body: bytes) -> LockRequest:
    try:
        if len(body) > MAX_REQUEST_BYTES:
            raise ValueError(f"it has over {MAX_REQUEST_BYTES:,} bytes")
        request = msgspec.json.decode(body, type=LockRequest, strict=False)
        if not 0 < len(request.client_id) <= MAX_CLIENT_ID_LENGTH:
            raise ValueError(f"its client id must have 1 to {MAX_CLIENT_ID_LENGTH:,} characters")
    except (ValueError, RecursionError, msgspec.DecodeError) as fault:
        cause = f"the request to lock or unlock cannot be read ({quoted(str(fault))})"
        raise Refusal(ResponseCode.SYSTEM_ERROR, "bad_body", cause, "Check the client") from None
    check_name(group_name_fault(request.consumer_group))
    return request


class Owner(NamedTuple):
    client_id: str
    address: str


@dataclass(slots=True)
class Lease:
    owner: Owner
    granted_at: float
    caller: Caller | None = None  # None if an earlier master granted it.
    lifetime_s: float = LIFETIME_S

    def is_live(self, now: float) -> bool:
        return now < self.granted_at + self.lifetime_s

    def came_through(self, caller: Caller) -> bool:
        return self.caller is caller if self.caller else self.owner.address == caller.born_host.hex()


class Locks:
    def __init__(self, appender: Appender, catalog: Catalog) -> None:
        self._appender = appender
        self._catalog = catalog
        self._loop = asyncio.get_running_loop()
        self._began_at = self._loop.time()
        self._by_group: dict[str, dict[str, Lease]] | None = None  # Mirrors the table, once that is known.

    def lock(self, call: Call) -> None:
        request = parse_lock_request(call.request.body)
        group, now, state = request.consumer_group, self._loop.time(), self._appender.state()
        owner = Owner(request.client_id, call.caller.born_host.hex())
        leases = self._leases().get(group, {})
        granted: dict[str, LockedQueue] = {}
        for queue in request.mq_set:
            key, topic = _key(group, queue), self._catalog.find(state, queue.topic)
            lease = leases.get(key)
            is_free = lease is None or lease.owner.client_id == owner.client_id or not lease.is_live(now)
            if is_free and topic and 0 <= queue.queue_id < topic["readQueueNums"]:
                granted[key] = queue
        answer = orjson.dumps({"lockOKMQSet": msgspec.to_builtins(list(granted.values()))})
        if not granted:
            call.answer(body=answer)
            return
        if len(state.table(LOCKS)) + sum(key not in leases for key in granted) > MAX_LOCKS:
            cause = f"that would lock over {MAX_LOCKS:,} queues"
            raise Refusal(ResponseCode.NO_PERMISSION, "too_many_locks", cause, "Stop some ordered consumers")
        changed = [key for key in granted if key not in leases or leases[key].owner != owner]
        # One record is enough to prove, for a whole renewal, that we are still the master.
        keys = changed or [next(iter(granted))]
        self._appender.change([Put(LOCKS, key, list(owner)) for key in keys], call, answer)
        self._leases().setdefault(group, leases).update(
            {key: Lease(owner, now, call.caller) for key in granted}
        )

    def unlock(self, call: Call) -> None:
        request = parse_lock_request(call.request.body)
        leases = self._leases().get(request.consumer_group, {})
        freed: list[str] = []
        for key in dict.fromkeys(_key(request.consumer_group, queue) for queue in request.mq_set):
            lease = leases.get(key)
            if lease is None or lease.owner.client_id != request.client_id:
                continue
            if lease.came_through(call.caller):
                freed.append(key)
            else:  # Connections have no order, so this may be older than the grant, which its client trusts.
                lease.lifetime_s = TRUSTED_S
        if freed:
            self._free(freed, call)
        else:
            call.answer()

    def holds_any(self, group: str) -> bool:
        """Whether the group consumes in order now."""
        now = self._loop.time()
        return any(lease.is_live(now) for lease in self._leases().get(group, {}).values())

    def expire(self, now: float) -> None:
        """Take lapsed locks out of the log, or the next master would start them again."""
        with suppress(Refusal):  # They wait for the next time.
            groups = self._leases().values()
            if lapsed := [key for leases in groups for key, each in leases.items() if not each.is_live(now)]:
                self._free(lapsed)

    def _free(self, keys: list[str], call: Call | None = None) -> None:
        changes: list[Change] = [Delete(LOCKS, key) for key in keys]
        self._appender.change(changes, call)
        by_group = self._leases()
        for key in keys:
            group = _group_of(key)
            del by_group[group][key]
            if not by_group[group]:
                del by_group[group]

    def _leases(self) -> dict[str, dict[str, Lease]]:
        if self._by_group is None:
            table, self._by_group = self._appender.state().table(LOCKS), {}
            for key, owner in table.items():
                self._by_group.setdefault(_group_of(key), {})[key] = Lease(Owner(*owner), self._began_at)
        return self._by_group


def _key(group: str, queue: LockedQueue) -> str:
    return f"{group}/{queue.topic}/{queue.queue_id}"


def _group_of(key: str) -> str:
    return key.partition("/")[0]
