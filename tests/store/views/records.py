"""Logs in memory, for the compiled modules."""

from kerolox.protocol.properties import encode_properties
from kerolox.protocol.record import encode_record
from kerolox.store.views.scan import Scanner
from tests.store.helpers import HOST


def record(log_offset, properties=b"", topic="T", queue=0, place=0, body=b"x", sys_flag=0, store_ms=5):
    if isinstance(properties, dict):
        properties = encode_properties(properties)
    name = topic.encode()
    return encode_record(
        name, queue, place, log_offset, 0, sys_flag, 1, HOST, store_ms, HOST, 0, body, properties
    )


def log_of(*messages):
    """Return the bytes and each record's log offset."""
    data, offsets = b"", []
    for message in messages:
        offsets.append(len(data))
        data += record(len(data), **message)
    return data, offsets


def scan_of(data, log_offset=0):
    return Scanner(2**30, True).scan(data, log_offset, log_offset, log_offset + len(data))
