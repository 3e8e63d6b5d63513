"""Serve pulls, and hold those that find nothing until reput brings a matching message.

Invariant: an offset is called illegal (21) only if it lies outside the queue as the log's end has it,
or an operator has moved the group.
A consumer that is merely ahead of the confirm offset waits, as does one that a successor may have served.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import ANSWER_WITHIN_S, Call, Caller
from kerolox.node.broker.counters import Figures
from kerolox.node.broker.errors import NotYet, Refusal, check_name
from kerolox.node.broker.filters import compiled, sift, sifting_limit
from kerolox.node.broker.group_settings import GROUP_SETTINGS, GroupSettings
from kerolox.node.broker.groups import Groups
from kerolox.node.broker.offsets import QUEUE_OFFSETS, Offsets
from kerolox.node.broker.topics import Catalog, no_such_queue, no_such_topic, not_permitted
from kerolox.node.remoting.heartbeats import Subscription
from kerolox.protocol.codes import (
    PERM_READ,
    PULL_COMMITS,
    PULL_HAS_FILTER,
    PULL_MAY_WAIT,
    SEEK,
    RequestCode,
    ResponseCode,
)
from kerolox.protocol.limits import group_name_fault
from kerolox.protocol.sql import SQL92, SqlFilter
from kerolox.replication.ha.master import Master
from kerolox.store import Expired, Pulled

PULLS = frozenset({RequestCode.PULL_MESSAGE, RequestCode.LITE_PULL_MESSAGE})
MAX_PULL_MESSAGES = 1024
MAX_PULL_BYTES = 1024 * 1024  # The first message goes out whatever its size.
MAX_WAIT_MS = 60_000
MAX_HELD_PULLS = 200_000
MAX_HELD_BYTES = 32 * 1024 * 1024  # Of one connection's pulls and their filters.
TAG_BYTES = 100  # What a tag costs in a set, besides its text.


def wait_s(call: Call) -> float:
    """How long a pull lets itself be held."""
    if not call.number("sysFlag") & PULL_MAY_WAIT:
        return 0
    return max(0, min(call.number("suspendTimeoutMillis", 0), MAX_WAIT_MS)) / 1000


def prepare_repeat(call: Call, wait_until: float, now: float) -> None:
    """A pull commits its offset on arrival only: a repeat could undo a later commit."""
    call.deadline = now + ANSWER_WITHIN_S
    call.request.fields["sysFlag"] = str(call.number("sysFlag") & ~PULL_COMMITS)
    call.request.fields["suspendTimeoutMillis"] = str(max(0, int((wait_until - now) * 1000)))


def answer_empty(call: Call) -> None:
    """Let a consumer ask again at once, where an error would pause it for 3 s."""
    offset = call.number("queueOffset")
    _answer(call, ResponseCode.PULL_NOT_FOUND, offset, 0, offset)


@dataclass(slots=True, eq=False)
class Pull:
    call: Call
    group: str
    queue: tuple[str, int]
    asked: int
    offset: int  # Moves past messages that the filter skips while the pull is held.
    max_messages: int
    tags: frozenset[str] | None
    sql: SqlFilter | None
    wait_until: float
    timer: asyncio.TimerHandle | None = None
    held_bytes: int = 0


class Pulls:
    def __init__(
        self,
        master: Master,
        appender: Appender,
        catalog: Catalog,
        groups: Groups,
        offsets: Offsets,
        figures: Figures,
    ) -> None:
        self._figures = figures
        self._master = master
        self._store = master.store
        self._appender = appender
        self._catalog = catalog
        self._groups = groups
        self._offsets = offsets
        self._loop = asyncio.get_running_loop()
        self._by_queue: dict[tuple[str, int], dict[Pull, None]] = {}
        self._by_caller: dict[Caller, dict[Pull, None]] = {}
        self._held_bytes: Counter[Caller] = Counter()
        self._filter_uses: Counter[tuple[Caller, SqlFilter]] = Counter()
        self._held_count = 0
        self.has_used_sql: Callable[[str, str], bool] = lambda group, topic: False

    def pull(self, call: Call) -> None:
        group, name, queue_id = call.text("consumerGroup"), call.text("topic"), call.number("queueId")
        offset, sys_flag = call.number("queueOffset"), call.number("sysFlag")
        max_messages = max(1, min(call.number("maxMsgNums"), MAX_PULL_MESSAGES))
        check_name(group_name_fault(group))
        self._check_queue(name, queue_id)
        if settings := self._appender.known_state().table(GROUP_SETTINGS).get(group):
            self._check_group(call.caller, group, settings)
        tags, sql = compiled(self._subscription(call, group, name, sys_flag))
        wait_until = self._loop.time() + wait_s(call)
        pull = Pull(call, group, (name, queue_id), offset, offset, max_messages, tags, sql, wait_until)
        self._groups.note_pull(call.caller, group, pull.queue, wait_until)
        if self._redirect(pull):
            return
        # During a takeover the topic may be gone in the unconfirmed tail. The next pull commits again.
        commits = sys_flag & PULL_COMMITS and self._master.writer
        if commits and (committed := call.number("commitOffset")) in QUEUE_OFFSETS:
            self._offsets.note(group, name, queue_id, committed)
        self._serve(pull)

    def redirect(self, group: str, topic: str, queue_ids: Iterable[int]) -> None:
        """Tell a group's held pulls of a seek."""
        for queue_id in queue_ids:
            for pull in list(self._by_queue.get((topic, queue_id), ())):
                if pull.group == group and self._redirect(pull):
                    self._release(pull)

    def wake(self, queues: Collection[tuple[str, int]]) -> None:
        if not self._by_queue:
            return
        for queue in queues:
            for pull in list(self._by_queue.get(queue, ())):
                self._release(pull)
                if pull.call.caller.congested:
                    self._finish(
                        pull, ResponseCode.PULL_RETRY_IMMEDIATELY, pull.offset
                    )  # It asks again when it can read.
                else:
                    self._serve(pull)

    def forget(self, caller: Caller) -> None:
        for pull in list(self._by_caller.get(caller, ())):
            self._release(pull)

    def close(self) -> None:
        """Hand the held pulls back, to be tried at the next master."""
        for pull in [pull for pulls in self._by_caller.values() for pull in pulls]:
            self._release(pull)
            prepare_repeat(pull.call, pull.wait_until, self._loop.time())
            pull.call.caller.retry(pull.call)

    def _check_queue(self, name: str, queue_id: int) -> None:
        # A master that is still taking over serves what it knows to be confirmed.
        writer = self._master.writer
        topic = self._catalog.find(writer.state if writer else self._store.state, name)
        if topic is None:
            self._appender.state()  # The topic may be in the unconfirmed tail; if so, this holds the pull.
            raise no_such_topic(name)
        if not topic["perm"] & PERM_READ:
            raise not_permitted(name, "reading")
        if not 0 <= queue_id < topic["readQueueNums"]:
            raise no_such_queue(name, queue_id, topic["readQueueNums"])

    def _check_group(self, caller: Caller, group: str, settings: GroupSettings) -> None:
        if not settings["consumeEnable"]:
            action, option = "consume", "-s true"
        elif not settings["consumeBroadcastEnable"] and self._groups.broadcasts(caller, group):
            action, option = "broadcast", "-d true"
        else:
            return
        cause, remedy = (
            f"the group {group!r} is set not to {action}",
            f"Run mqadmin updateSubGroup with {option}",
        )
        raise Refusal(ResponseCode.NO_PERMISSION, "group_disabled", cause, remedy)

    def _subscription(self, call: Call, group: str, topic: str, sys_flag: int) -> Subscription:
        fields = call.request.fields
        kind = fields.get("expressionType") or "TAG"
        if sys_flag & PULL_HAS_FILTER:
            return Subscription(fields.get("subscription", ""), kind)
        subscription = self._groups.subscription(call.caller, group, topic)
        if subscription and subscription.version >= call.number("subVersion", 0):
            return subscription
        # The heartbeat is late. Clients compare tags again, so it is safe to send them everything.
        # They do not apply SQL again, and Go's pulls do not even say that they want it.
        if kind == SQL92 or (subscription is None and self.has_used_sql(group, topic)):
            raise NotYet("no_heartbeat", "the consumer has not told of its SQL92 filter", "Send a heartbeat")
        return Subscription("*", kind)

    def _redirect(self, pull: Pull) -> bool:
        target = self._offsets.redirect(pull.call.caller, pull.group, *pull.queue, pull.asked)
        if target is not None:
            bounds = self._store.queue_range(*pull.queue)
            pull.call.answer(_fields(target, *bounds) | {SEEK: "true"}, code=ResponseCode.PULL_OFFSET_MOVED)
        return target is not None

    def _serve(self, pull: Pull) -> None:
        first, end = self._store.queue_range(*pull.queue)
        writer = self._master.writer
        if pull.offset < first:
            self._finish(pull, ResponseCode.PULL_OFFSET_MOVED, first)
        elif pull.offset < end:
            if pull.sql:
                pulled = self._sift_hot(pull, pull.sql)
            else:
                pulled = self._store.pull_hot(
                    *pull.queue, pull.offset, pull.max_messages, MAX_PULL_BYTES, pull.tags
                )
            if pulled is None:
                pull.call.caller.spawn(pull.call, self._serve_cold(pull))
            elif pulled.count or pull.timer is None or pulled.next_offset < end:
                self._deliver(pull, pulled)
            else:
                pull.offset = pulled.next_offset
                self._hold(pull)
        elif writer and pull.offset > (next_offset := writer.next_queue_offset(*pull.queue)):
            if self._master.tracker.absent():
                self._hold(pull)
            else:
                self._finish(pull, ResponseCode.PULL_OFFSET_MOVED, min(end, next_offset))
        else:
            self._hold(pull)

    def _sift_hot(self, pull: Pull, sql: SqlFilter) -> Pulled | None:
        """Reads double, so that a filter which takes most messages reads few in vain."""
        offset, stop, room_bytes = pull.offset, pull.offset + sifting_limit(sql), MAX_PULL_BYTES
        size, count = pull.max_messages, 0
        found: list[bytes] = []
        while count < pull.max_messages and offset < stop and room_bytes > 0:
            read = self._store.pull_hot(
                *pull.queue, offset, min(size, stop - offset), room_bytes, None, stand_ins=True
            )
            if read is None or (found and len(read.data) > room_bytes):
                break
            data, matches, offset = sift(read, sql, pull.max_messages - count)
            found.append(data)
            size, count, room_bytes = 2 * size, count + matches, room_bytes - len(read.data)
        return Pulled(b"".join(found), count, offset) if found else None

    async def _serve_cold(self, pull: Pull) -> None:
        with suppress(Expired):
            if pull.offset in range(*self._store.queue_range(*pull.queue)):
                count = sifting_limit(pull.sql) if pull.sql else pull.max_messages
                pulled = await self._store.pull(
                    *pull.queue, pull.offset, count, MAX_PULL_BYTES, pull.tags, stand_ins=bool(pull.sql)
                )
                self._deliver(pull, sift(pulled, pull.sql, pull.max_messages) if pull.sql else pulled)
                return
        self._finish(
            pull, ResponseCode.PULL_RETRY_IMMEDIATELY, pull.offset
        )  # The queue moved meanwhile; the next pull learns how.

    def _deliver(self, pull: Pull, pulled: Pulled) -> None:
        if pulled.count:
            self._figures.delivered_messages += pulled.count
            self._figures.delivered_bytes += len(pulled.data)
            self._groups.note_pull(pull.call.caller, pull.group, pull.queue, inf)
        self._finish(
            pull,
            ResponseCode.SUCCESS if pulled.count else ResponseCode.PULL_RETRY_IMMEDIATELY,
            pulled.next_offset,
            pulled.data,
        )

    def _hold(self, pull: Pull) -> None:
        wait_left_s, caller = pull.wait_until - self._loop.time(), pull.call.caller
        if wait_left_s <= 0:
            self._finish_empty(pull)
        elif self._held_count >= MAX_HELD_PULLS or self._held_bytes[caller] >= MAX_HELD_BYTES:
            cause = f"{self._held_count:,} pulls are already waiting, and there is no room for more"
            pull.call.refuse(
                Refusal(ResponseCode.FLOW_CONTROL, "too_many_pulls", cause, "Run fewer consumers")
            )
        else:
            pull.timer = self._loop.call_later(wait_left_s, self._time_out, pull)
            self._by_queue.setdefault(pull.queue, {})[pull] = None
            self._by_caller.setdefault(caller, {})[pull] = None
            pull.held_bytes = pull.call.size_bytes + sum(len(tag) + TAG_BYTES for tag in pull.tags or ())
            self._held_bytes[caller] += pull.held_bytes + self._count_filter(pull, 1)
            self._held_count += 1

    def _release(self, pull: Pull) -> None:
        if pull.timer:
            pull.timer.cancel()
        self._held_count -= 1
        self._held_bytes[pull.call.caller] -= pull.held_bytes + self._count_filter(pull, -1)
        del self._by_queue[pull.queue][pull], self._by_caller[pull.call.caller][pull]
        if not self._by_queue[pull.queue]:
            del self._by_queue[pull.queue]
        if not self._by_caller[pull.call.caller]:
            del self._by_caller[pull.call.caller], self._held_bytes[pull.call.caller]

    def _count_filter(self, pull: Pull, step: int) -> int:
        """Pulls share a parsed filter. Return its size for a connection's first use and its last, or 0."""
        if pull.sql is None:
            return 0
        key = (pull.call.caller, pull.sql)
        before = self._filter_uses.pop(key, 0)
        if after := before + step:
            self._filter_uses[key] = after
        return 0 if before and after else pull.sql.size_bytes

    def _time_out(self, pull: Pull) -> None:
        self._release(pull)
        self._finish_empty(pull)

    def _finish_empty(self, pull: Pull) -> None:
        self._finish(
            pull,
            ResponseCode.PULL_NOT_FOUND if pull.offset == pull.asked else ResponseCode.PULL_RETRY_IMMEDIATELY,
            pull.offset,
        )

    def _finish(self, pull: Pull, code: ResponseCode, next_offset: int, records: bytes = b"") -> None:
        first, end = self._store.queue_range(*pull.queue)
        _answer(pull.call, code, next_offset, first, end, records)


def _answer(
    call: Call, code: ResponseCode, next_offset: int, first: int, end: int, records: bytes = b""
) -> None:
    call.answer(_fields(next_offset, first, end), records, code)


def _fields(next_offset: int, first: int, end: int) -> dict[str, str]:
    return {
        "nextBeginOffset": str(next_offset),
        "minOffset": str(first),
        "maxOffset": str(end),
        "suggestWhichBrokerId": "0",
        "topicSysFlag": "0",
        "groupSysFlag": "0",
    }
