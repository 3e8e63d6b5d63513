"""What each parser must do with any bytes, and valid inputs for a fuzzer to start from."""

from contextlib import suppress

from zlib_ng.zlib_ng import crc32

from kerolox.node.broker.errors import Refusal
from kerolox.node.remoting.heartbeats import parse_heartbeat
from kerolox.protocol.batch import decode_batch, encode_batch
from kerolox.protocol.errors import ProtocolError
from kerolox.protocol.frames import Command, FrameReader
from kerolox.protocol.properties import decode_properties
from kerolox.protocol.record import Record, decode_record, decode_records, encode_record
from kerolox.protocol.record_layout import CHECKSUM_BYTES, checksum_pair, encode_blank
from kerolox.protocol.sql import SqlError, SqlFilter
from kerolox.replication.controller.gossip import Gossip, Standing
from kerolox.replication.controller.raft import messages as raft
from kerolox.replication.controller.state import ClusterState, Election, GroupState, Proposal, Report
from kerolox.replication.ha import messages as stream
from kerolox.replication.ha.epochs import Epoch, LogShape, plan_alignment
from kerolox.store.log.chunks import heads, index_keys, intact_prefix

SEGMENT_BYTES = 4096


def check_record(data):
    with suppress(ProtocolError):
        decode_records(data)
    with suppress(ProtocolError):
        assert decode_batch(encode_batch(items := decode_batch(data))) == items
    # A fuzzer cannot guess a checksum, so also try the same bytes with a right one.
    sealed = data[:-CHECKSUM_BYTES] + checksum_pair(crc32(data[:-CHECKSUM_BYTES]))
    for candidate in (data, sealed):
        chunk = intact_prefix(candidate, 0, SEGMENT_BYTES)
        assert candidate.startswith(chunk.data)
        record = decode_record(candidate)
        if isinstance(record, Record) and chunk.data and record.size == len(candidate):
            # Reput's quick reading must agree with the careful one.
            ((_, size, topic, queue_id, queue_offset, _, properties),) = heads(chunk, SEGMENT_BYTES)
            assert (size, topic.decode(), queue_id) == (record.size, record.topic, record.queue_id)
            assert queue_offset == record.queue_offset
            keys = [key.decode(errors="replace") for key in index_keys(properties)]
            assert keys == [*filter(None, [record.unique_key]), *record.keys]


def check_frame(data):
    try:
        commands = FrameReader().feed(data)
    except ProtocolError:
        return
    reader, cut = FrameReader(), data[-1] % len(data) if data else 0
    assert reader.feed(data[:cut]) + reader.feed(data[cut:]) == commands
    for command in commands:
        assert FrameReader().feed(command.encode()) == [command]  # As a slave forwards it.
        assert FrameReader().feed(command.reply(0).encode())[0].opaque == command.opaque
        with suppress(Refusal):
            parse_heartbeat(command.body)


def check_sql(data):
    text, _, properties = data.partition(b"\0")
    try:
        sql = SqlFilter(text.decode(errors="replace"))
    except SqlError as error:
        assert 0 <= error.position <= len(text)
    else:
        assert sql.matches(decode_properties(properties)) in (True, False)


def check_ha(data):
    try:
        message = stream.decode(data[0] if data else 0, data[1:])
    except ProtocolError:
        return
    encoded = message.encode()
    assert (
        stream.decode(data[0], b"".join(encoded) if isinstance(message, stream.Data) else encoded) == message
    )
    if isinstance(message, stream.Welcome):
        assert plan_alignment(LogShape(0, 500, _EPOCHS), 100, message.log).offset <= message.log.end
    elif isinstance(message, stream.Data) and message.offset < 2**62:  # A slave takes only its log's end.
        assert message.records.startswith(intact_prefix(message.records, message.offset, SEGMENT_BYTES).data)


def check_raft(data):
    with suppress(ProtocolError):
        message = raft.decode(data)
        assert _again(raft.decode, raft.encode(message)) == message
    with suppress(ProtocolError):
        gossip = Gossip.decode(data)
        assert _again(Gossip.decode, gossip.encode()) == gossip


def _again(decode, encoded):
    try:
        return decode(encoded)
    except ProtocolError as error:
        raise AssertionError("what was accepted once is refused when it is passed on") from error


_EPOCHS = (Epoch(1, 0), Epoch(3, 200))
_PROPERTIES = b"TAGS\x01a\x02KEYS\x01k1 k2\x02UNIQ_KEY\x01U\x02"
_RECORDS = [
    encode_record(b"t", 1, 2, 0, 0, 0, 3, bytes(n), 4, bytes(n), 0, b"body", _PROPERTIES) for n in (8, 20)
]
_HEARTBEAT = (
    b'{"clientID":"c","consumerDataSet":[{"groupName":"g","subscriptionDataSet":'
    b'[{"topic":"t","subString":"a||b","subVersion":1,"expressionType":"TAG"}]}]}'
)
_GROUP = GroupState(
    name="g",
    master="a",
    incarnation="i",
    epoch=1,
    in_sync={"a": "A"},
    version=2,
    min_in_sync=1,
    addresses=("h:1",),
)
_STATE = ClusterState(
    cluster_id="c",
    format_version=1,
    segment_size_bytes=SEGMENT_BYTES,
    voters={"a": "A"},
    groups={"g": _GROUP},
    elections=(Election("g", 1, "a", "first", 5),),
)
_REPORT = Report(
    name="a",
    directory_id="A",
    group="g",
    incarnation="i",
    store_address="h:1",
    last_epoch=1,
    log_end=9,
    proposal=Proposal(version=2, in_sync={"a": "A"}, reason="why"),
)
_TIP = raft.Tip(1, 2)

TARGETS = {
    "record": (
        check_record,
        [*_RECORDS, encode_blank(SEGMENT_BYTES), encode_batch([(0, b"a", _PROPERTIES)])],
    ),
    "frame": (
        check_frame,
        [
            Command(34, {"a": "b"}, _HEARTBEAT, 7, remark="r", binary=binary).encode()
            for binary in (False, True)
        ],
    ),
    "sql": (
        check_sql,
        [
            b"(a BETWEEN -1 AND 2e3 OR b NOT IN ('x', 'y''z')) AND NOT (c IS NULL)\0a\x011\x02c\x010x1p3\x02",
            b"a > b /* c */ OR a STARTSWITH '1' OR b <> TRUE OR a = 3000000000L\0a\x011.5f\x02b\x01NaN\x02",
        ],
    ),
    "ha": (
        check_ha,
        [
            bytes([stream.WELCOME]) + stream.Welcome(LogShape(0, 300, _EPOCHS), True).encode(),
            b"".join((bytes([stream.DATA]), *stream.Data(0, 200, 0, _RECORDS[0]).encode())),
            bytes([stream.ACK]) + stream.Ack(2, 1, False).encode(),
            bytes([stream.RANGE_REQUEST]) + stream.RangeRequest(1, 2).encode(),
        ],
    ),
    "raft": (
        check_raft,
        [
            raft.encode(raft.Append(1, _TIP, True, raft.Entry(_TIP, _STATE))),
            raft.encode(raft.Vote(2, _TIP)),
            Gossip(_REPORT, Standing("A.v", "c", True, SEGMENT_BYTES)).encode(),
        ],
    ),
}
