import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerolox.protocol.buffers import Bytes
from kerolox.store.views.index_file import ENTRY
from kerolox.store.views.index_links import count_used, empty_slots, fill_entries, linked, words_of
from kerolox.store.views.scan import KEY


@given(st.lists(st.tuples(st.integers(0, 2**32 - 1), st.integers(0, 2**62), st.integers(-5, 2**50))))
def test_entries_and_slots_agree_with_a_plain_dictionary(keys):
    entries, slots = bytearray(len(keys) * ENTRY.size), empty_slots(7)
    end_ms = fill_entries(words_of(entries), Bytes(b"".join(KEY.pack(*key) for key in keys)), 1000, 2500)
    wanted, newest, latest_ms = [], {}, 2500
    for number, (key_hash, offset, time_ms) in enumerate(keys, 3):
        latest_ms = max(latest_ms, time_ms)
        wanted.append((key_hash, offset, min(latest_ms // 1000 - 1, 2**31 - 1), newest.get(key_hash % 7, 0)))
        newest[key_hash % 7] = number
    assert (list(ENTRY.iter_unpack(linked(entries, slots, 3))), end_ms) == (wanted, latest_ms)
    assert struct.unpack(">7I", slots) == tuple(newest.get(slot, 0) for slot in range(7))
    assert count_used(slots) == len(newest)


def test_too_few_keys_or_no_slots_are_errors():
    with pytest.raises(IndexError):
        fill_entries(words_of(bytearray(2 * ENTRY.size)), Bytes(bytes(2 * KEY.size - 1)), 0, 0)
    with pytest.raises(ZeroDivisionError):
        linked(bytes(ENTRY.size), words_of(bytearray()), 1)
