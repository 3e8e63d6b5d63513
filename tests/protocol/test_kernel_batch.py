import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerolox.protocol.batch import decode_batch, encode_batch
from kerolox.protocol.errors import ProtocolError
from kerolox.protocol.properties import decode_properties, encode_properties, without_property

items = st.tuples(st.integers(-(2**31), 2**31 - 1), st.binary(max_size=30), st.binary(max_size=30))
texts = st.text(st.characters(codec="utf-8", exclude_characters="\x01\x02"), min_size=1, max_size=8)
separator_soup = st.lists(st.sampled_from([b"\x01", b"\x02", b"a", b"ab", b"\xff", b"\xe8"])).map(b"".join)


def test_a_batch_item_has_rocketmqs_layout():
    data = bytes.fromhex("0000001c 00000000 00000000 00000005 00000002 6869 0004 6b017602")
    assert encode_batch([(5, b"hi", b"k\x01v\x02")]) == data
    assert decode_batch(data) == [(5, b"hi", b"k\x01v\x02")]


@given(st.lists(items, max_size=5))
def test_a_batch_round_trips(batch):
    assert decode_batch(encode_batch(batch)) == batch


@given(items, items)
def test_a_batch_cut_inside_an_item_is_refused(first, second):
    data = encode_batch([first, second])
    for size in range(len(encode_batch([first])) + 1, len(data)):
        with pytest.raises(ProtocolError, match="item 2"):
            decode_batch(data[:size])


@given(items, st.integers(1, 255))
def test_a_flipped_byte_in_an_items_own_size_is_noticed_and_no_other_flip_crashes(item, mask):
    data = encode_batch([item])
    for at in range(len(data)):
        flipped = data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :]
        try:
            decoded = decode_batch(flipped)
        except ProtocolError:
            continue
        assert at >= 4
        assert len(encode_batch(decoded)) == len(data)


@given(st.binary(max_size=80))
def test_arbitrary_bytes_are_a_whole_batch_or_a_protocol_error(data):
    try:
        decoded = decode_batch(data)
    except ProtocolError:
        return
    assert len(encode_batch(decoded)) == len(data)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", {}),
        (b"a\x011\x02b\x012", {"a": "1", "b": "2"}),
        (b"a\x01\x02\x011\x02\x02b\x02", {}),
        (b"a\x011\x02a\x012\x02", {"a": "2"}),
        (b"a\x011\x012\x02", {"a": "1\x012"}),
        (b"a\x01\xff\x02b\x012\x02", {"a": "\ufffd", "b": "2"}),
    ],
)
def test_properties_are_read_as_rocketmq_reads_them(data, expected):
    assert decode_properties(data) == expected


@given(st.dictionaries(texts, texts, max_size=5))
def test_properties_round_trip(properties):
    assert decode_properties(encode_properties(properties)) == properties


@given(separator_soup)
def test_removing_a_property_keeps_the_others_and_leaves_room_to_append(data):
    others = {name: value for name, value in decode_properties(data).items() if name != "a"}
    assert decode_properties(without_property(data, "a") + b"z\x011\x02") == others | {"z": "1"}
