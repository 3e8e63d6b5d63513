import struct
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerolox.protocol.address import Address
from kerolox.protocol.batch import ItemCursor, encode_batch
from kerolox.protocol.errors import ProtocolError
from kerolox.protocol.properties import decode_properties, encode_properties
from kerolox.protocol.record import (
    Damaged,
    Record,
    SegmentEnd,
    decode_record,
    decode_records,
    encode_record,
    record_size,
)
from kerolox.protocol.record_layout import (
    RecordBuilder,
    RecordCursor,
    checksum_holds,
    encode_blank,
    revised,
    without_checksum,
)
from tests.fuzz.targets import checksum_pair

V4, V6 = Address("10.0.0.1", 10911).pack(), Address("2001:db8::1", 10911).pack()
INT32, OFFSETS = st.integers(-(2**31), 2**31 - 1), st.integers(0, 2**63 - 1)
texts = st.text(st.characters(codec="utf-8", exclude_characters="\x01\x02"), min_size=1, max_size=8)
contents = st.fixed_dictionaries(
    {
        "topic": st.text("abcXYZ09%|_-", min_size=1, max_size=127),
        "queue_id": INT32,
        "queue_offset": OFFSETS,
        "log_offset": OFFSETS,
        "flag": INT32,
        "sys_flag": INT32,
        "born_ms": OFFSETS,
        "born_host": st.sampled_from([V4, V6]),
        "store_ms": OFFSETS,
        "store_host": st.sampled_from([V4, V6]),
        "reconsume_times": INT32,
        "body": st.binary(max_size=40),
        "properties": st.dictionaries(texts, texts, max_size=3),
        "prepared_offset": OFFSETS,
    }
)


def encode(content):
    encoded = {"topic": content["topic"].encode(), "properties": encode_properties(content["properties"])}
    return encode_record(**content | encoded)


def laid_out(*, topic=b"T", body=b"hello", properties=b"", magic=0xDAA320A7, born=V4, store=V4, sys_flag=0):
    """A record built field by field from RocketMQ's layout, sharing no code with the codec."""
    rest = struct.pack(">IIiiqqi", magic, zlib.crc32(body) & 0x7FFFFFFF, 3, -1, 7, 4096, sys_flag)
    rest += struct.pack(">q", 1000) + born + struct.pack(">q", 2000) + store + struct.pack(">iq", 2, 0)
    rest += len(body).to_bytes(4) + body + len(topic).to_bytes(1 if magic == 0xDAA320A7 else 2) + topic
    rest += len(properties).to_bytes(2) + properties
    return (4 + len(rest)).to_bytes(4) + rest


def test_the_checksums_ten_digits_are_masked_and_written_lowest_first():
    crcs = []
    for number in range(64):
        record = encode_record(b"T", 3, number, 4096, -1, 0, 1000, V4, 2000, V4, 2, b"hello", b"")
        crcs.append(zlib.crc32(record[:-20]))
        assert record[-20:] == checksum_pair(crcs[-1])
    assert any(crc >= 2**31 for crc in crcs) and any(crc % 2**31 < 10**9 for crc in crcs)
    assert checksum_pair(123456789) == b"__CRC32#\x019876543210\x02"


@pytest.mark.parametrize(
    ("born", "store", "sys_flag"), [(V4, V4, 0), (V6, V4, 0x10), (V4, V6, 0x20), (V6, V6, 0x30)]
)
def test_a_record_is_written_in_rocketmqs_layout(born, store, sys_flag):
    covered = laid_out(properties=b"TAGS\x01a\x02" + bytes(20), born=born, store=store, sys_flag=sys_flag)[
        :-20
    ]
    digits = f"{zlib.crc32(covered) & 0x7FFFFFFF:010d}"[::-1].encode()
    written = encode_record(b"T", 3, 7, 4096, -1, 0, 1000, born, 2000, store, 2, b"hello", b"TAGS\x01a\x02")
    assert written == covered + b"__CRC32#\x01" + digits + b"\x02"


def test_a_record_of_rocketmqs_is_read_by_its_bodys_crc_only_where_that_is_allowed():
    data = laid_out(properties="TAGS\x01订单\x02KEYS\x01a  b\x02UNIQ_KEY\x01AB".encode())
    (record,) = decode_records(data)
    assert (record.tag, record.keys, record.unique_key) == ("订单", ["a", "b"], "AB")
    assert str(record.id) == "0A00000100002A9F0000000000001000"
    assert isinstance(decode_record(data), Damaged)
    with pytest.raises(ProtocolError, match="CRC"):
        decode_records(data.replace(b"hello", b"jello"))


def test_a_v2_record_has_a_two_byte_topic_length():
    topic = b"%RETRY%" + b"g" * 248
    (record,) = decode_records(laid_out(topic=topic, magic=0xDAA320AB))
    assert (record.topic, record.body) == (topic.decode(), b"hello")


def test_a_senders_own_stale_checksum_does_not_spoil_a_record_of_rocketmqs():
    (record,) = decode_records(laid_out(properties=b"__CRC32#\x010000000000\x02CLUSTER\x01c\x02"))
    assert record.properties == {"CLUSTER": "c"}


def test_a_blank_holds_the_bytes_left_and_its_magic():
    assert encode_blank(100) == bytes.fromhex("00000064 CBD43194")
    assert decode_record(encode_blank(100)) == SegmentEnd(100)
    assert isinstance(decode_record(encode_blank(7)), Damaged)
    with pytest.raises(ProtocolError, match="blank"):
        decode_records(encode_blank(8))


def test_unwritten_space_is_not_a_record():
    assert isinstance(decode_record(bytes(200)), Damaged)


@given(st.lists(contents, min_size=1, max_size=3))
def test_records_round_trip_and_their_hosts_decide_the_ipv6_flags(written):
    for content, record in zip(written, decode_records(b"".join(map(encode, written))), strict=True):
        flags = 0x10 * (content["born_host"] == V6) | 0x20 * (content["store_host"] == V6)
        expected = content | {"sys_flag": content["sys_flag"] & ~0x30 | flags}
        assert record == Record(size=len(encode(content)), **expected)


@given(contents)
def test_a_records_size_is_known_before_it_is_encoded(content):
    parts = content["topic"].encode(), content["body"], encode_properties(content["properties"])
    assert record_size(content["born_host"], content["store_host"], *parts) == len(encode(content))


@settings(max_examples=40)
@given(contents, st.integers(1, 255))
def test_any_flipped_byte_is_noticed(content, mask):
    data = encode(content)
    assert checksum_holds(data)
    for at in range(len(data)):
        flipped = data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :]
        assert not checksum_holds(flipped)
        assert isinstance(decode_record(flipped + data), Damaged)


@settings(max_examples=40)
@given(contents, st.integers(1, 255))
def test_a_client_notices_any_flipped_byte_of_a_body(content, mask):
    data = encode(content)
    body_start = 72 + len(content["born_host"]) + len(content["store_host"])
    for at in range(body_start, body_start + len(content["body"])):
        with pytest.raises(ProtocolError):
            decode_records(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :])


@settings(max_examples=20)
@given(contents)
def test_a_record_cut_anywhere_is_damaged(content):
    data = encode(content)
    assert all(isinstance(decode_record(data[:size]), Damaged) for size in range(len(data)))


@given(st.binary(min_size=83, max_size=200), st.sampled_from([0xDAA320A7, 0xDAA320AB]))
def test_arbitrary_bytes_are_damaged_even_behind_a_good_size_and_magic(noise, magic):
    assert isinstance(decode_record(struct.pack(">II", 8 + len(noise), magic) + noise), Damaged)
    assert not isinstance(decode_record(noise), Record)


@given(contents, st.lists(st.tuples(INT32, st.binary(max_size=9), st.sampled_from([b"", b"a\x01b\x02"]))))
def test_a_batch_is_encoded_as_its_records_would_be_one_by_one(content, items):
    names = ("queue_id", "sys_flag", "born_ms", "born_host", "store_ms", "store_host", "reconsume_times")
    shared = {name: content[name] for name in names} | {"topic": content["topic"].encode()}
    expected = []
    for flag, body, properties in items:
        place = {"queue_offset": 7 + len(expected), "log_offset": 100 + sum(map(len, expected))}
        expected.append(encode_record(**shared, **place, flag=flag, body=body, properties=properties))
    builder, item = RecordBuilder(shared.pop("store_host")), ItemCursor()
    store_ms = shared.pop("store_ms")
    builder.begin(**shared, prepared_offset=0)
    item.open(encode_batch(items))
    while item.advance():
        builder.add(item, 6 + item.count, 100 + builder.output.size, store_ms)
    assert builder.output.take() == b"".join(expected)


@given(
    st.lists(st.sampled_from([b"TAGS", b"XTAGS", b"\x01", b"\x02", b"a", b"T"]), max_size=14).map(b"".join)
)
def test_a_property_is_found_as_it_would_be_decoded(properties):
    cursor = RecordCursor(laid_out(body=b"\x02TAGS\x01body\x02", properties=properties))
    assert cursor.move_to(0)
    expected = decode_properties(properties).get("TAGS", "").encode()
    assert cursor.find_property(b"TAGS\x01") == bool(expected)
    assert cursor.data.cut(cursor.value_start, cursor.value_end) == expected


def test_a_revised_record_keeps_its_kind_of_checksum():
    ours = encode_record(b"T", 3, 7, 4096, -1, 0, 1000, V4, 2000, V4, 2, b"hello", b"")
    assert without_checksum(ours) == laid_out()
    for record, has_checksum in ((ours, True), (laid_out(), False)):
        cursor = RecordCursor(record)
        assert cursor.move_to(0)
        changed = revised(record, 9, 0xC, b"jello", cursor.properties())
        (found,) = decode_records(changed)
        assert (found.queue_offset, found.sys_flag, found.body) == (9, 0xC, b"jello")
        assert checksum_holds(changed) == has_checksum
        with pytest.raises(ValueError, match="keeps its size"):
            revised(record, 9, 0, b"longer", cursor.properties())
