"""Look-ups on the wire."""

from kerolox.node.broker.lookups import EarliestTime, FindByKey, FindByOffset, OffsetAtTime, QueueBounds
from kerolox.node.broker.offsets import QueueEnd
from kerolox.node.config.rights import READER
from kerolox.node.remoting.codec import Codec, codec, is_true, ok
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import Command


def _index(frame: Command) -> str:
    unless_named = "unique_key" if is_true(frame, "_UNIQUE_KEY_QUERY") else "key"
    return {"T": "tag", "U": "unique_key"}.get(frame.fields.get("indexType", ""), unless_named)


def _hits(found: tuple[bytes, int], frame: Command) -> Command:
    return ok(frame, found[0], indexLastUpdateTimestamp=0, indexLastUpdatePhyoffset=found[1])


CODECS: dict[int, Codec] = {
    RequestCode.VIEW_MESSAGE_BY_ID: codec(
        FindByOffset, lambda record, frame: ok(frame, record), READER, log_offset="offset", message_id="msgId"
    ),
    RequestCode.QUERY_MESSAGE: codec(
        FindByKey, _hits, limit="maxNum", begin_ms="beginTimestamp", end_ms="endTimestamp", index=_index
    ),
    RequestCode.SEARCH_OFFSET_BY_TIMESTAMP: codec(
        OffsetAtTime,
        lambda offset, frame: ok(frame, offset=offset),
        time_ms="timestamp",
        upper=lambda frame: frame.fields.get("boundaryType", "").upper() == "UPPER",
    ),
    RequestCode.GET_EARLIEST_MSG_STORETIME: codec(
        EarliestTime, lambda time_ms, frame: ok(frame, timestamp=-1 if time_ms is None else time_ms)
    ),
    RequestCode.GET_MIN_OFFSET: codec(QueueBounds, lambda bounds, frame: ok(frame, offset=bounds[0])),
    RequestCode.GET_MAX_OFFSET: codec(QueueEnd, lambda end, frame: ok(frame, offset=end)),
}
