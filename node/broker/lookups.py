"""Find messages by position, key or time, and tell a queue's bounds."""

from kerolox.node.broker.call import Call
from kerolox.node.broker.errors import Refusal, check_name, quoted
from kerolox.node.config.rights import READER, Rights
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.frames import MAX_FRAME_BYTES
from kerolox.protocol.limits import topic_name_fault
from kerolox.protocol.record import decode_records
from kerolox.store import Store

WHOLE_ID = "msgId"  # Our addition to a look-up: a log offset alone says nothing of the replica group.
MAX_KEY_HITS = 64  # RocketMQ's limit.
UNIQUE_KEY_HITS = 32
MAX_PAGE_BYTES = MAX_FRAME_BYTES // 2


class Lookups:
    """Every method needs only confirmed data, so each is right on any replica that is up to date."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def find_by_offset(self, call: Call) -> None:
        offset = call.number("offset")
        record = await self._store.find_by_offset(offset) if 0 <= offset < self._store.dispatched else None
        if record is None:
            cause = f"no message starts at log offset {offset}"
            raise Refusal(
                ResponseCode.SYSTEM_ERROR, "no_such_message", cause, "Check the id; it may have expired"
            )
        check_reader(call, record)
        call.answer(body=record)

    async def find_by_key(self, call: Call) -> None:
        topic, key = call.text("topic"), call.text("key")
        check_name(topic_name_fault(topic))
        self._check_index(call)
        unique = call.flag("_UNIQUE_KEY_QUERY") or call.request.fields.get("indexType") == "U"
        limit = max(1, min(call.number("maxNum"), MAX_KEY_HITS))
        limit = UNIQUE_KEY_HITS if unique else limit
        times = call.number("beginTimestamp"), call.number("endTimestamp")
        records = await self._store.find_by_key(topic, key, *times, limit, MAX_PAGE_BYTES, unique=unique)
        if not records:
            cause = f"no message in {topic!r} has the key {quoted(key)} in that time"
            raise Refusal(
                ResponseCode.QUERY_NOT_FOUND, "no_such_message", cause, "Check the key; it may have expired"
            )
        fields = {"indexLastUpdateTimestamp": "0", "indexLastUpdatePhyoffset": str(self._store.dispatched)}
        call.answer(fields, b"".join(reversed(records)))

    async def offset_at_time(self, call: Call) -> None:
        upper = call.request.fields.get("boundaryType", "").upper() == "UPPER"
        offset = await self._store.offset_at_time(*_queue(call), call.number("timestamp"), upper)
        call.answer({"offset": str(offset)})

    async def earliest_time(self, call: Call) -> None:
        first, end = self._store.queue_range(*_queue(call))
        stored_ms = await self._store.store_time(*_queue(call), first) if first < end else None
        call.answer({"timestamp": str(-1 if stored_ms is None else stored_ms)})

    def min_offset(self, call: Call) -> None:
        call.answer({"offset": str(self._store.queue_range(*_queue(call))[0])})

    def max_offset(self, call: Call) -> None:
        call.answer({"offset": str(self._store.queue_range(*_queue(call))[1])})

    def _check_index(self, call: Call) -> None:
        if not self._store.settings.index:
            remedy = "Set `index = true` under [store], and restart the node"
            raise Refusal(ResponseCode.SYSTEM_ERROR, "index_off", "the key index is switched off", remedy)
        if call.request.fields.get("indexType") == "T":
            raise Refusal(
                ResponseCode.SYSTEM_ERROR, "not_served", "Kerolox does not index tags", "Search by key"
            )


def check_reader(call: Call, record: bytes) -> None:
    reader = call.request.fields.get(READER)
    if reader is not None and not Rights.of_reader(reader).may_read(decode_records(record)[0].topic):
        cause, remedy = "this user may not read the message's topic", "Allow it in that user's `read`"
        raise Refusal(ResponseCode.NO_PERMISSION, "access_denied", cause, remedy)


def _queue(call: Call) -> tuple[str, int]:
    return call.text("topic"), call.number("queueId")
