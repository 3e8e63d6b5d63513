"""Read a peer's JSON into a struct. Anything of the wrong shape is a ProtocolError.

A field that the struct lacks is skipped, so a later release may add one to any message.
"""

from typing import Annotated, TypeVar

import msgspec

from kerolox.protocol.errors import ProtocolError

T = TypeVar("T")

MAX_NUMBER = 2**62  # Leaves room to count upwards from any accepted number, within 64 bits.
Number = Annotated[int, msgspec.Meta(ge=0, le=MAX_NUMBER)]


class Versioned(msgspec.Struct):
    """Read this first, since another format may have another shape."""

    format_version: int


def decode(payload: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(payload, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ProtocolError(str(error)) from None


def convert(value: object, kind: type[T]) -> T:
    """The same for JSON that is already parsed."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ProtocolError(str(error)) from None
