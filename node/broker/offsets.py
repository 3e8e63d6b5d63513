"""How far each consumer group has read. Offsets are log records, so they fail over with the messages."""

from collections.abc import Awaitable, Mapping
from contextlib import suppress

from kerolox.node.broker.access import User
from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import A, Call, Caller, Handlers, Int64, QueueOffset, Read, Request, Write
from kerolox.node.broker.errors import Conflict, NoMatch, Refusal, check_name, quoted
from kerolox.node.broker.groups import Groups
from kerolox.node.broker.known_groups import KnownGroups
from kerolox.node.broker.reads import Reads
from kerolox.node.broker.seeks import Seeks
from kerolox.node.broker.topics import Catalog, no_such_queue, offsets_table
from kerolox.protocol.limits import group_name_fault
from kerolox.store import Put
from kerolox.store.host import Host

MAX_OFFSETS_PER_TOPIC = 1_000_000
MAX_TABLES = 500_000  # Each topic with offsets has one, and so may a light queue or retry topic of any name.
MAX_COALESCED = 100_000  # Further ones are dropped until the next record; clients repeat them.
QUEUE_OFFSETS = range(2**63)

# As in RocketMQ, a new group starts at 0 in a queue that is still recent, whatever its own start rule.
# Otherwise it would miss the messages that were sent while it was discovering a new queue.
RECENT_LOG_BYTES = 8 * 2**30
RECENT_MS = 3600_000


class OffsetRequest(Request[A]):
    group: str
    topic: str
    queue_id: Int64

    def authorize(self, user: User) -> None:
        user.require_read(self.topic)
        user.require_group(self.group)


class ReadOffset(OffsetRequest[int], Read[int]):
    during_takeover = True  # If that stalls, pulls are served, and a consumer must learn where to begin.

    zero_if_new: bool = True


class CommitOffset(OffsetRequest[None], Write[None]):
    commits_offset = True

    offset: QueueOffset


class Offsets:
    def __init__(
        self,
        reads: Reads,
        appender: Appender,
        catalog: Catalog,
        known: KnownGroups,
        groups: Groups,
        host: Host,
    ) -> None:
        self._reads = reads
        self._appender = appender
        self._catalog = catalog
        self._known = known
        self._groups = groups
        self._host = host
        self._coalesced: dict[tuple[str, str], int] = {}  # By topic and key; newer than the log's.
        self._seeks = Seeks(appender)
        self.handlers: Handlers = {ReadOffset: self._read, CommitOffset: self._commit}

    def get(self, group: str, topic: str, queue_id: int) -> int | None:
        key = offset_key(group, queue_id)
        return self._coalesced.get((topic, key), self._appender.state().table(offsets_table(topic)).get(key))

    def _read(self, request: ReadOffset, call: Call) -> int | Awaitable[int]:
        if (confirmed := self._while_stalled(request)) is not None:
            return confirmed
        offset = self.get(request.group, request.topic, request.queue_id)
        self._seeks.note_read(request.topic, offset_key(request.group, request.queue_id))
        return self._start_of_new_group(request) if offset is None else offset

    def _while_stalled(self, request: ReadOffset) -> int | None:
        state = self._appender.stalled_state()
        key = offset_key(request.group, request.queue_id)
        return state.table(offsets_table(request.topic)).get(key) if state else None

    def _commit(self, request: CommitOffset, call: Call) -> None:
        group, name, queue_id, offset = request.group, request.topic, request.queue_id, request.offset
        check_name(group_name_fault(group))
        topic = self._catalog.require(self._appender.state(), name)
        queues = max(topic["readQueueNums"], topic["writeQueueNums"])
        if not 0 <= queue_id < queues:
            raise no_such_queue(name, queue_id, queues)
        if call.one_way:
            self.note(group, name, queue_id, offset)
            return
        key = offset_key(group, queue_id)
        if not self._has_room(name, key):
            cause = (
                f"{name!r} would have over {MAX_OFFSETS_PER_TOPIC:,} offsets, or too many topics have some"
            )
            raise Conflict("too_many_offsets", cause, "Use fewer groups")
        # Only a tool commits for a group that had no members at the seek, and has none now.
        seek = self._seeks.pending(name, key)
        if seek and (seek["had_members"] or self._groups.has_members(group)):
            self._appender.change([Put(offsets_table(name), key, seek["target"])])
            return
        self._store_offsets([(name, key, offset)])
        self._coalesced.pop((name, key), None)
        if seek:
            self._seeks.end(name, key)

    def note(self, group: str, topic: str, queue_id: int, offset: int) -> None:
        """Take an offset that nobody waits for. It reaches the log with the next `flush`."""
        key = (topic, offset_key(group, queue_id))
        is_new = key not in self._coalesced
        if (is_new and len(self._coalesced) >= MAX_COALESCED) or self._seeks.pending(*key):
            return
        self._coalesced[key] = offset
        if is_new and self._has_room(*key):  # It can be read from now on, so it must be listed too.
            self._known.note_offset(group, topic)

    def seek(self, group: str, topic: str, targets: Mapping[int, int]) -> None:
        """Move a group to these offsets, which are by queue id."""
        keyed = {offset_key(group, queue_id): target for queue_id, target in targets.items()}
        self._seeks.begin(topic, keyed, had_members=self._groups.has_members(group))
        self._known.note_offset(group, topic)
        for key in keyed:
            self._coalesced.pop((topic, key), None)

    def redirect(self, caller: Caller, group: str, topic: str, queue_id: int, offset: int) -> int | None:
        """Where a seek sends this pull, if one does."""
        return self._seeks.redirect(caller, topic, offset_key(group, queue_id), offset)

    def flush(self) -> None:
        self._seeks.flush()
        with suppress(Refusal):  # They wait for the next flush.
            state = self._appender.state()
            moved = [
                (topic, key, offset)
                for (topic, key), offset in self._coalesced.items()
                if state.table(offsets_table(topic)).get(key) != offset and self._has_room(topic, key)
            ]
            if moved:
                self._store_offsets(moved)
            self._coalesced.clear()

    def forget_topic(self, topic: str) -> None:
        self._coalesced = {key: offset for key, offset in self._coalesced.items() if key[0] != topic}
        self._known.forget_topic(topic)

    def forget_group(self, group: str) -> None:
        prefix = offset_key(group, "")
        self._coalesced = {key: at for key, at in self._coalesced.items() if not key[1].startswith(prefix)}

    def _store_offsets(self, offsets: list[tuple[str, str, int]]) -> None:
        self._appender.change([Put(offsets_table(topic), key, at) for topic, key, at in offsets])
        for topic, key, _ in offsets:
            self._known.note_offset(key.partition("/")[0], topic)

    def _has_room(self, topic: str, key: str) -> bool:
        state = self._appender.state()
        if table := state.table(offsets_table(topic)):
            return key in table or len(table) < MAX_OFFSETS_PER_TOPIC
        return len(state.table_names()) < MAX_TABLES

    async def _start_of_new_group(self, request: ReadOffset) -> int:
        group, topic, queue_id = request.group, request.topic, request.queue_id
        if request.zero_if_new and await self._is_recent(topic, queue_id):
            return 0
        cause = f"the group {quoted(group)} has no offset in queue {queue_id} of {quoted(topic)}"
        raise NoMatch("no_offset", cause, "Choose where to start")

    async def _is_recent(self, topic: str, queue_id: int) -> bool:
        first, end = self._reads.bounds(topic, queue_id)
        if first > 0 or end == 0:
            return False
        if self._reads.store.log_end - self._reads.store.log_start < RECENT_LOG_BYTES:
            return True
        stored_ms = await self._reads.store_time(topic, queue_id, 0)
        return stored_ms is not None and self._host.wall_ms() - stored_ms < RECENT_MS


def offset_key(group: str, queue_id: int | str) -> str:
    return f"{group}/{queue_id}"
