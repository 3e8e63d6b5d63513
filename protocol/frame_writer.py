"""Write frames field by field into one buffer, with no object for each."""

import msgspec

from kerolox.protocol.buffers import Builder

# RocketMQ 5.5.0. Java clients withhold features from a broker that reports an old version.
VERSION = 513

_VERSION, _RESPONSE, _PYTHON = VERSION, 1, 3
_JSON_END = b'},"flag":%d,"language":"PYTHON","version":%d,"opaque":' % (_RESPONSE, VERSION)


class FrameWriter:
    """For each frame: begin it, add its fields, and `end` it."""

    def __init__(self) -> None:
        self.output = Builder()

    def begin_response(self, code: int, opaque: int, binary: bool) -> None:
        """It reads as what `Command.reply` makes."""
        if binary:
            self.begin_binary(code, _PYTHON, _VERSION, opaque, _RESPONSE, b"")
            return
        output = self.output
        self._start, self._opaque, self._binary = output.size, opaque, False
        output.add(b'\0\0\0\0\0\0\0\0{"code":')  # `end` fills in both lengths.
        output.add_decimal(code)
        output.add(b',"extFields":{')
        self._fields_start = output.size

    def begin_binary(
        self, code: int, language: int, version: int, opaque: int, flag: int, remark: bytes
    ) -> None:
        output = self.output
        self._start, self._binary = output.size, True
        output.add(b"\0\0\0\0\1\0\0\0")
        output.add_number(code, 2)
        output.add_number(language, 1)
        output.add_number(version, 2)
        output.add_number(opaque, 4)
        output.add_number(flag, 4)
        output.add_number(len(remark), 4)
        output.add(remark)
        output.add_number(0, 4)
        self._fields_start = output.size

    def add(self, name: bytes, value: bytes) -> None:
        """Neither needs an escape in JSON."""
        self.open_field(name)
        self.output.add(value)
        self.close_field()

    def add_count(self, name: bytes, value: int) -> None:
        self.open_field(name)
        self.output.add_decimal(value)
        self.close_field()

    def add_text(self, name: bytes, value: str) -> None:
        encoded = value.encode("utf-8")
        self.add(name, encoded if self._binary or encoded.isalnum() else msgspec.json.encode(value)[1:-1])

    def end(self, body_size: int) -> None:
        """The body, if any, is the caller's to add."""
        output = self.output
        if self._binary:
            output.set_number(self._fields_start - 4, output.size - self._fields_start, 4)
        else:
            output.add(_JSON_END)
            output.add_decimal(self._opaque)
            output.add(b"}")
        header_size = output.size - self._start - 8
        output.set_number(self._start, 4 + header_size + body_size, 4)
        output.set_number(self._start + 5, header_size, 3)

    def open_field(self, name: bytes) -> None:
        """Add the value to `output`, and then call `close_field`."""
        output = self.output
        if self._binary:
            output.add_number(len(name), 2)
            output.add(name)
            output.add_number(0, 4)
            self._value_start = output.size
        else:
            output.add(b'"' if output.size == self._fields_start else b',"')
            output.add(name)
            output.add(b'":"')

    def close_field(self) -> None:
        if self._binary:
            self.output.set_number(self._value_start - 4, self.output.size - self._value_start, 4)
        else:
            self.output.add(b'"')
