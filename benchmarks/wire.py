"""The generators' end of a connection. It reads headers, and leaves bodies where they are."""

import mmap
from struct import Struct
from typing import Any

import orjson

from benchmarks.broker import OPEN, Access
from benchmarks.errors import BenchmarkError
from kerolox.protocol.address import Address
from kerolox.protocol.frames import FrameReader

RECEIVE_BUFFER_BYTES = 512 * 1024  # Several times the largest response, a pull of 32.

_unpack_prefix = Struct(">II").unpack_from
_HEADER_SIZE_MASK = 0xFFFFFF
Header = dict[str, Any]


class Connection:
    def __init__(self, address: Address, access: Access = OPEN) -> None:
        self.socket = access.connect(address)
        self.socket.settimeout(None)  # With a time-out, Python polls before every read and write.
        self._buffer = mmap.mmap(-1, RECEIVE_BUFFER_BYTES, mmap.MAP_PRIVATE)  # Its slices are bytes.
        self._used = self._filled = 0

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def receive_heads(self, heads: list[bytes]) -> int:
        """One read. Appends each response that it completes, less its body, and returns their count."""
        buffer, filled = self._buffer, self._filled - self._used
        if filled:
            buffer.move(0, self._used, filled)
            received = self.socket.recv_into(memoryview(buffer)[filled:])
        else:
            received = self.socket.recv_into(buffer)
        if not received:
            raise BenchmarkError("the broker closed a connection under load")
        filled += received
        position = count = 0
        while position + 8 <= filled:
            length, mark = _unpack_prefix(buffer, position)
            if (end := position + 4 + length) > filled:
                break
            heads.append(buffer[position : position + 8 + (mark & _HEADER_SIZE_MASK)])
            position = end
            count += 1
        self._used, self._filled = position, filled
        return count

    def receive(self) -> list[tuple[Header, memoryview]]:
        """One read. Gives each response that it completes. The bodies last until the next read."""
        heads: list[bytes] = []
        self.receive_heads(heads)
        responses, end = [], 0
        for head in heads:
            header, body_bytes = parse_head(head)
            end += len(head) + body_bytes
            responses.append((header, memoryview(self._buffer)[end - body_bytes : end]))
        return responses


def parse_head(head: bytes) -> tuple[Header, int]:
    """A response's header, and the size of its body."""
    length, mark = _unpack_prefix(head)
    body_bytes = 4 + length - len(head)
    if mark <= _HEADER_SIZE_MASK:
        return orjson.loads(head[8:]), body_bytes
    (binary,) = FrameReader().feed(head + bytes(body_bytes))
    return {"code": binary.code, "opaque": binary.opaque, "extFields": binary.fields}, body_bytes
