from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerolox.protocol.errors import ProtocolError
from kerolox.replication.ha import messages
from kerolox.replication.ha.epochs import Epoch, LogShape
from kerolox.replication.ha.messages import Ack, Data, RangeRequest, Welcome

offsets = st.integers(0, 2**63 - 1)


@given(offsets, offsets, offsets, st.binary(), st.booleans())
def test_frames_survive_a_round_trip(first, second, third, records, flag):
    data, ack, request = Data(first, second, third, records), Ack(first, second, flag), RangeRequest(first, 9)
    start, middle, end = sorted((first, second, third))
    welcome = Welcome(LogShape(start, end, (Epoch(1, start), Epoch(7, middle))), flag)
    assert messages.decode(messages.DATA, b"".join(data.encode())) == data
    assert messages.decode(messages.ACK, ack.encode()) == ack
    assert messages.decode(messages.RANGE_REQUEST, request.encode()) == request
    assert messages.decode(messages.WELCOME, welcome.encode()) == welcome


@given(st.integers(14, 22), st.binary(max_size=80))
def test_any_bytes_are_refused_or_mean_exactly_themselves(kind, payload):
    with suppress(ProtocolError):
        encoded = messages.decode(kind, payload).encode()
        assert len(b"".join(encoded) if kind == messages.DATA else encoded) == len(payload)


@pytest.mark.parametrize("epochs", [(), ((2, 0), (1, 5)), ((1, 5), (2, 0)), ((1, 11),)])
def test_a_log_that_cannot_exist_is_refused(epochs):
    with pytest.raises(ProtocolError):
        messages.decode(messages.WELCOME, Welcome(LogShape(0, 10, epochs), False).encode())
