"""How far each consumer group has read. Offsets are log records, so they fail over with the messages."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import Call, Caller
from kerolox.node.broker.errors import Refusal, check_name, quoted
from kerolox.node.broker.seeks import Seeks
from kerolox.node.broker.topics import Catalog, no_such_queue, offsets_table
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.frames import ONE_WAY
from kerolox.protocol.limits import group_name_fault
from kerolox.store import Change, Put, Store
from kerolox.store.host import Host

MAX_OFFSETS_PER_TOPIC = 1_000_000
MAX_TABLES = 500_000  # Each topic with offsets has one, and so may a light queue or retry topic of any name.
MAX_COALESCED = 100_000  # Further ones are dropped until the next record; clients repeat them.
QUEUE_OFFSETS = range(2**63)

# As in RocketMQ, a new group starts at 0 in a queue that is still recent, whatever its own start rule.
# Otherwise it would miss the messages that were sent while it was discovering a new queue.
RECENT_LOG_BYTES = 8 * 2**30
RECENT_MS = 3600_000


class Offsets:
    def __init__(
        self,
        store: Store,
        appender: Appender,
        catalog: Catalog,
        host: Host,
        has_members: Callable[[str], bool],
    ) -> None:
        self._has_members = has_members
        self._store = store
        self._appender = appender
        self._catalog = catalog
        self._host = host
        self._coalesced: dict[tuple[str, str], int] = {}  # By topic and key; newer than the log's.
        self._seeks = Seeks(appender)
        self.on_first_offset: Callable[[str, str], None] = lambda group, topic: None  # Of some queue.
        self.on_topic_forgotten: Callable[[str], None] = lambda topic: None

    def get(self, group: str, topic: str, queue_id: int) -> int | None:
        key = offset_key(group, queue_id)
        return self._coalesced.get((topic, key), self._appender.state().table(offsets_table(topic)).get(key))

    def read(self, call: Call) -> None:
        group, topic, queue_id = call.text("consumerGroup"), call.text("topic"), call.number("queueId")
        offset = self.get(group, topic, queue_id)
        self._seeks.note_read(topic, offset_key(group, queue_id))
        if offset is None:
            call.caller.spawn(call, self._answer_new_group(call, group, topic, queue_id))
        else:
            call.answer({"offset": str(offset)})

    def commit(self, call: Call) -> None:
        group, name, queue_id = call.text("consumerGroup"), call.text("topic"), call.number("queueId")
        offset = call.number("commitOffset", legal=QUEUE_OFFSETS)
        check_name(group_name_fault(group))
        state = self._appender.state()
        topic = self._catalog.require(state, name)
        queues = max(topic["readQueueNums"], topic["writeQueueNums"])
        if not 0 <= queue_id < queues:
            raise no_such_queue(name, queue_id, queues)
        if call.request.flag & ONE_WAY:
            self.note(group, name, queue_id, offset)
            return
        key = offset_key(group, queue_id)
        if not self._has_room(name, key):
            cause = (
                f"{name!r} would have over {MAX_OFFSETS_PER_TOPIC:,} offsets, or too many topics have some"
            )
            raise Refusal(ResponseCode.NO_PERMISSION, "too_many_offsets", cause, "Use fewer groups")
        # Only a tool commits for a group that had no members at the seek, and has none now.
        seek = self._seeks.pending(name, key)
        if seek and (seek["had_members"] or self._has_members(group)):
            self._appender.change([Put(offsets_table(name), key, seek["target"])], call)
            return
        self._store_offsets([(name, key, offset)], call)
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
            self.on_first_offset(group, topic)

    def seek(self, group: str, topic: str, targets: Mapping[int, int]) -> list[Change]:
        """The changes that move a group. Call `on_seek` once they are staged."""
        changes: list[Change] = []
        has_members = self._has_members(group)
        for queue_id, target in targets.items():
            key = offset_key(group, queue_id)
            changes += (
                Put(offsets_table(topic), key, target),
                self._seeks.begin(topic, key, target, has_members),
            )
        return changes

    def on_seek(self, group: str, topic: str, queue_ids: Iterable[int]) -> None:
        self.on_first_offset(group, topic)
        for queue_id in queue_ids:
            self._coalesced.pop((topic, offset_key(group, queue_id)), None)
            self._seeks.forget(topic, offset_key(group, queue_id))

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
        self.on_topic_forgotten(topic)

    def forget_group(self, group: str) -> None:
        prefix = offset_key(group, "")
        self._coalesced = {key: at for key, at in self._coalesced.items() if not key[1].startswith(prefix)}

    def _store_offsets(self, offsets: list[tuple[str, str, int]], call: Call | None = None) -> None:
        state = self._appender.state()
        new = [(topic, key) for topic, key, _ in offsets if key not in state.table(offsets_table(topic))]
        self._appender.change([Put(offsets_table(topic), key, at) for topic, key, at in offsets], call)
        for topic, key in new:
            self.on_first_offset(key.partition("/")[0], topic)

    def _has_room(self, topic: str, key: str) -> bool:
        state = self._appender.state()
        if table := state.table(offsets_table(topic)):
            return key in table or len(table) < MAX_OFFSETS_PER_TOPIC
        return len(state.table_names()) < MAX_TABLES

    async def _answer_new_group(self, call: Call, group: str, topic: str, queue_id: int) -> None:
        if call.flag("setZeroIfNotFound", True) and await self._is_recent(topic, queue_id):
            call.answer({"offset": "0"})
            return
        cause = f"the group {quoted(group)} has no offset in queue {queue_id} of {quoted(topic)}"
        raise Refusal(ResponseCode.QUERY_NOT_FOUND, "no_offset", cause, "Choose where to start")

    async def _is_recent(self, topic: str, queue_id: int) -> bool:
        first, end = self._store.queue_range(topic, queue_id)
        if first > 0 or end == 0:
            return False
        if self._store.log_end - self._store.log_start < RECENT_LOG_BYTES:
            return True
        stored_ms = await self._store.store_time(topic, queue_id, 0)
        return stored_ms is not None and self._host.wall_ms() - stored_ms < RECENT_MS


def offset_key(group: str, queue_id: int | str) -> str:
    return f"{group}/{queue_id}"
