import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerolox.protocol.buffers import Builder, Bytes

DATA = st.binary(max_size=12)
PLACES = st.integers(-3, 15) | st.sampled_from([-(2**62), 2**31, 2**62])


@given(DATA, PLACES, st.integers(1, 8))
def test_a_number_is_read_inside_the_buffer_and_refused_outside(data, at, width):
    if 0 <= at <= len(data) - width:
        assert Bytes(data).read_int(at, width) == int.from_bytes(data[at : at + width], signed=True)
        assert width > 4 or Bytes(data).read_uint(at, width) == int.from_bytes(data[at : at + width])
        assert Bytes(data).byte(at) == data[at]
    else:
        with pytest.raises(IndexError):
            Bytes(data).read_int(at, width)


@given(DATA, PLACES, PLACES)
def test_a_range_is_used_inside_the_buffer_and_refused_outside(data, start, end):
    view, builder = Bytes(memoryview(bytearray(data))), Builder()
    uses = (
        view.cut,
        view.crc,
        lambda *span: view.find(b"\0", *span),
        lambda *span: builder.add_from(view, *span),
    )
    if 0 <= start <= end <= len(data):
        piece = data[start:end]
        assert [use(start, end) for use in uses] == [piece, zlib.crc32(piece), data.find(0, start, end), None]
        assert builder.take() == piece
    else:
        for use in uses:
            with pytest.raises(IndexError):
                use(start, end)


@given(st.text("ab", max_size=9), st.text("ab", min_size=1, max_size=3), st.integers(0, 9), PLACES)
def test_a_word_counts_only_if_it_lies_whole_in_the_range(text, word, end, at):
    data, word, end = text.encode(), word.encode(), min(end, len(text))
    assert Bytes(data).find(word, 0, end) == data.find(word, 0, end)
    assert Bytes(data).has(word, at) == (at >= 0 and data.startswith(word, at))


@given(st.lists(st.tuples(st.binary(max_size=700), st.integers(-(2**63), 2**63 - 1), st.integers(1, 8))))
def test_a_builder_gives_what_was_added_and_starts_again(steps):
    builder = Builder()
    for _ in range(2):
        expected = b""
        for data, number, width in steps:
            builder.add(data)
            builder.add_number(number, width)
            expected += data + number.to_bytes(8, signed=True)[-width:]
        assert (builder.size, builder.crc_from(0)) == (len(expected), zlib.crc32(expected))
        assert builder.take() == expected


def test_a_length_is_filled_in_only_where_there_is_a_place_for_it():
    builder = Builder()
    builder.add(b"abcd")
    builder.set_number(1, 0x3132, 2)
    for at in (-1, 3):
        with pytest.raises(IndexError):
            builder.set_number(at, 0, 2)
    assert builder.take() == b"a12d"
