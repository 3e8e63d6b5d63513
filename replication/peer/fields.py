"""Read typed fields from JSON that a peer sent. Anything of the wrong shape is a ProtocolError."""

from typing import Any, TypeVar

import orjson

from kerolox.protocol.errors import ProtocolError

T = TypeVar("T")

# Leaves room to count upwards from any accepted number, within JSON's 64 bits.
MAX_NUMBER = 2**62


class Fields:
    """A JSON object whose fields are taken one by one. What nobody took is `rest`."""

    def __init__(self, value: Any) -> None:
        if type(value) is not dict:
            raise ProtocolError(f"expected a JSON object, not {type(value).__name__}")
        self.rest: dict[str, Any] = dict(value)

    @classmethod
    def parse(cls, payload: bytes) -> "Fields":
        try:
            return cls(orjson.loads(payload))
        except orjson.JSONDecodeError as error:
            raise ProtocolError(f"expected JSON: {error}") from None

    def take(self, key: str, kind: type[T]) -> T:
        return _checked(key, self.rest.pop(key, None), kind)

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.rest.pop(key, None)
        return None if value is None else _checked(key, value, kind)

    def sequence(self, key: str, kind: type[T]) -> tuple[T, ...]:
        return tuple(_checked(key, item, kind) for item in self.take(key, list))

    def mapping(self, key: str, kind: type[T]) -> dict[str, T]:
        return {name: _checked(key, item, kind) for name, item in self.take(key, dict).items()}


def _checked(key: str, value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ProtocolError(f"the field {key!r} must hold {kind.__name__}, not {type(value).__name__}")
    if isinstance(value, int) and not 0 <= value <= MAX_NUMBER:
        raise ProtocolError(f"the field {key!r} is out of range: {value}")
    return value
