"""Void and renumber records in the new log, as the survey has planned."""

from collections.abc import Iterator

from kerolox.node.transfer.new_log import NewLog
from kerolox.node.transfer.records import out_of_light_queues, renumbered, with_body
from kerolox.node.transfer.survey import Survey
from kerolox.protocol.light_queues import LIGHT_PREFIX
from kerolox.protocol.record_layout import MAX_RECORD_BYTES
from kerolox.store import STATE_TOPIC, Chunk
from kerolox.store.components import Progress
from kerolox.store.log.chunks import VOID, body_of, heads
from kerolox.store.log.light_queues import light_places
from kerolox.store.log.tables import NextOffset, Operation, decode_operations, encode_operations
from kerolox.store.tools.walk import walk

_STATE_TOPIC = STATE_TOPIC.encode()


def revise(log: NewLog, survey: Survey, progress: Progress) -> None:
    lives, segment_size_bytes = survey.lives, log.segments.size_bytes
    counters = {key: life.first for key, life in lives.items() if life.is_renumbered}
    ends = [*(offset + 1 for offset in survey.entryless), *(life.born_at for life in lives.values())]
    end = log.end if counters else min(log.end, max(ends, default=0))

    def chunks() -> Iterator[Chunk]:
        for chunk in walk(log.segments, log.start, 0):
            if chunk.offset >= end or not isinstance(chunk, Chunk):
                return
            yield chunk
            progress("Setting aside deleted topics", min(chunk.end, end) - log.start, end - log.start)

    def is_before_birth(topic: bytes, queue_id: int, offset: int) -> bool:
        return (topic, queue_id) in lives and offset < lives[topic, queue_id].born_at

    # A void leaves its light queues too, which must then begin behind it.
    for chunk in chunks() if any(topic.startswith(LIGHT_PREFIX.encode()) for topic, _ in lives) else ():
        for at, size, topic, queue_id, _, _, properties in heads(chunk, segment_size_bytes):
            if is_before_birth(topic, queue_id, chunk.offset + at):
                for life in filter(
                    None, (survey.life((name, 0)) for name in light_places(topic, properties))
                ):
                    life.born_at = max(life.born_at, chunk.offset + at + size)

    for chunk in chunks():
        data = bytearray(chunk.data)
        for at, size, topic, queue_id, queue_offset, _, properties in heads(chunk, segment_size_bytes):
            offset, wanted, record = chunk.offset + at, queue_offset, chunk.data[at : at + size]
            if offset in survey.entryless or is_before_birth(topic, queue_id, offset):
                wanted = VOID
            elif (topic, queue_id) in counters:
                wanted = counters[topic, queue_id]
                counters[topic, queue_id] += 1
            if wanted != queue_offset:
                record = renumbered(record, wanted)
            elif topic == _STATE_TOPIC:
                record = _without_void_counters(record, offset, survey)
            if names := [
                name for name in light_places(topic, properties) if is_before_birth(name.encode(), 0, offset)
            ]:
                record = out_of_light_queues(record, names)
            data[at : at + size] = record
        if data != chunk.data:
            log.write(chunk.offset, bytes(data))


def _without_void_counters(record: bytes, offset: int, survey: Survey) -> bytes:
    """A snapshot must not speak of a life whose records are void."""

    def is_void(operation: Operation) -> bool:
        life = (
            survey.life((operation.topic, operation.queue_id)) if isinstance(operation, NextOffset) else None
        )
        return life is not None and offset < life.born_at

    operations = decode_operations(body_of(record, 0))
    if not any(map(is_void, operations)):
        return record
    bodies = encode_operations([each for each in operations if not is_void(each)], MAX_RECORD_BYTES)
    return with_body(record, bodies[0] if bodies else b"[]")
