"""Read single sends straight from a connection's bytes, and write their answers from a template.

Invariant: what is read here, `FrameReader` would read the same way, and an answer is byte for byte
what `Command.encode` would give. Anything unusual is left to those two.
"""

from collections.abc import Iterable, Iterator, Mapping
from struct import Struct
from typing import Annotated

import msgspec

from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import Command
from kerolox.protocol.limits import MAX_BODY_BYTES

MAX_HEADER_BYTES = 8 * 1024  # So the properties are far below their own limit.

_PREFIX = Struct(">II")
_OPENING_BYTES = 11
_Natural32 = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Natural64 = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class SendFields(msgspec.Struct, gc=False):
    topic: str = msgspec.field(name="b")
    queue_id: _Natural32 = msgspec.field(name="e")
    sys_flag: _Natural32 = msgspec.field(name="f")
    born_ms: _Natural64 = msgspec.field(name="g")
    flag: _Natural32 = msgspec.field(name="h")
    properties: str = msgspec.field(name="i")
    reconsume_times: _Natural32 = msgspec.field(name="j", default=0)
    batch: str = msgspec.field(name="m", default="false")
    group: str = msgspec.field(name="n", default="")  # The replica group, which either of these may name.
    bname: str = ""


class _LongFields(SendFields, gc=False):
    topic: str = msgspec.field(name="topic")
    queue_id: _Natural32 = msgspec.field(name="queueId")
    sys_flag: _Natural32 = msgspec.field(name="sysFlag")
    born_ms: _Natural64 = msgspec.field(name="bornTimestamp")
    flag: _Natural32 = msgspec.field(name="flag")
    properties: str = msgspec.field(name="properties")
    reconsume_times: _Natural32 = msgspec.field(name="reconsumeTimes", default=0)
    batch: str = msgspec.field(name="batch", default="false")


class _Header(msgspec.Struct, gc=False):
    code: int
    fields: SendFields = msgspec.field(name="extFields")
    opaque: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]
    flag: int


class _LongHeader(_Header, gc=False):
    fields: _LongFields = msgspec.field(name="extFields")


# By how a header begins, as Java, Go and we write it. Without `strict`, numbers are read from their text.
_PARSERS = {
    (b'{"code":%d,' % code)[:_OPENING_BYTES]: (int(code), msgspec.json.Decoder(kind, strict=False).decode)
    for code, kind in ((RequestCode.SEND_MESSAGE_V2, _Header), (RequestCode.SEND_MESSAGE, _LongHeader))
}


def leading_sends(data: bytes) -> Iterator[tuple[int, int, SendFields, bytes]]:
    """The whole frames with which `data` begins, for as long as each is one message that wants an answer.

    Yield each frame's end, `opaque`, fields and body.
    """
    if not (parser := _PARSERS.get(data[_PREFIX.size : _PREFIX.size + _OPENING_BYTES])):
        return
    (code, parse), unpack = parser, _PREFIX.unpack_from
    end, available = 0, len(data)
    while end + 8 <= available:
        length, header_size = unpack(data, end)
        header_start, end = end + 8, end + 4 + length
        body_start = header_start + header_size
        if end > available or header_size > MAX_HEADER_BYTES or not 0 < end - body_start <= MAX_BODY_BYTES:
            return
        try:
            header = parse(data[header_start:body_start])
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            return
        if header.code != code or header.flag or header.fields.batch != "false":
            return
        yield end, header.opaque, header.fields, data[body_start:end]


class Answers:
    """Successful responses whose fields differ only where `fields` has a placeholder for `%`."""

    def __init__(self, fields: Mapping[str, str]) -> None:
        header = Command(0).reply(0, dict(fields)).encode()[_PREFIX.size :]
        self._template = header.replace(b'"opaque":0', b'"opaque":%d')

    def encode(self, values: Iterable[tuple[object, ...]]) -> bytes:
        """Each tuple has the placeholders' values, which need no escaping in JSON, and last the `opaque`."""
        headers, pack = map(self._template.__mod__, values), _PREFIX.pack
        return b"".join([pack(len(header) + 4, len(header)) + header for header in headers])
