import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerolox.node.broker.errors import IllegalMessage, TooLarge
from kerolox.node.broker.send_items import MAX_BATCH_MESSAGES, PropertyScan, cleaned_batch
from kerolox.protocol.batch import decode_batch, encode_batch
from kerolox.protocol.properties import decode_properties

SPECIAL = {"DELAY", "TIMER_DELAY_MS", "TRAN_MSG", "__CRC32#", "KEROLOX_SOURCE", "INNER_MULTI_DISPATCH"}
pieces = st.sampled_from([*sorted(SPECIAL), "UNIQ_KEY", "TAGS", "\x01", "\x02", "é", "0"])
properties = st.lists(pieces, max_size=12).map(lambda parts: "".join(parts).encode())


@given(properties)
def test_a_scan_sees_what_decoding_would(encoded):
    scan, decoded = PropertyScan(), decode_properties(encoded)
    assert scan.read(encoded) == decoded.get("UNIQ_KEY", "")
    assert scan.is_special or not SPECIAL & decoded.keys()


@given(st.lists(properties, max_size=3))
def test_a_batch_that_is_not_special_needs_no_cleaning(each):
    scan, batch = PropertyScan(), encode_batch((0, b"DELAY\x011\x02", encoded) for encoded in each)
    scan.read_batch(batch)
    if not scan.is_special:
        cleaned = [decode_properties(item[2]) for item in decode_batch(cleaned_batch(batch))]
        assert cleaned == [decode_properties(encoded) for encoded in each]


def test_ordinary_properties_are_not_special():
    scan, usual = PropertyScan(), b"KEYS\x01DELAY\x02UNIQ_KEY\x01A1\x02WAIT\x01true\x02TAGS\x01paid\x02"
    assert (scan.read(usual), scan.is_special) == ("A1", False)
    scan.read_batch(encode_batch([(0, b"x", usual), (0, b"y", b"")]))
    assert not scan.is_special


def test_a_batch_is_refused_if_it_is_cut_short_or_too_long():
    item = encode_batch([(0, b"x", b"")])
    with pytest.raises(IllegalMessage, match="item 2"):
        PropertyScan().read_batch(item + item[:-1])
    PropertyScan().read_batch(item * MAX_BATCH_MESSAGES)
    with pytest.raises(TooLarge):
        PropertyScan().read_batch(item * (MAX_BATCH_MESSAGES + 1))
