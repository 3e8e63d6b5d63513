"""The items of a send, each of which becomes one record. A batch's body holds them in this form.

An item is: its size (4), an unused magic and CRC (8), flag (4), body size (4), body, properties size (2),
properties. A single send is a batch of one item.
"""

from collections.abc import Iterable

from kerolox.protocol.buffers import Builder, Bytes
from kerolox.protocol.errors import ProtocolError

Item = tuple[int, bytes, bytes]  # The application's flag, the body, the encoded properties.


class ItemCursor:
    """Walks a batch. After `advance`, the fields say where the present item's parts lie in `data`."""

    def __init__(self) -> None:
        self.data = Bytes()
        self.open(b"")

    def open(self, batch: bytes) -> None:
        self.data.open(batch)
        self.count = self.end = 0

    def advance(self) -> bool:
        """False at the batch's end."""
        data, start = self.data, self.end
        if start == data.size:
            return False
        self.count += 1
        self.body_start = start + 20
        if self.body_start <= data.size:
            self.flag = data.read_int(start + 12, 4)
            self.body_end = self.body_start + data.read_uint(start + 16, 4)
            self.properties_start = self.body_end + 2
            if self.properties_start <= data.size:
                self.end = self.properties_start + data.read_uint(self.body_end, 2)
                if self.end == start + data.read_uint(start, 4) and self.end <= data.size:
                    return True
                raise ProtocolError(f"the sizes in item {self.count} of the batch do not add up")
        raise ProtocolError(f"item {self.count} of the batch is cut short")


class ItemWriter:
    def __init__(self) -> None:
        self.output = Builder()

    def add(self, flag: int, body: bytes, properties: bytes) -> None:
        if len(properties) > 0xFFFF:
            raise ProtocolError(f"properties of {len(properties):,} bytes do not fit an item of a batch")
        output = self.output
        output.add_number(22 + len(body) + len(properties), 4)
        output.add_number(0, 8)
        output.add_number(flag, 4)
        output.add_number(len(body), 4)
        output.add(body)
        output.add_number(len(properties), 2)
        output.add(properties)


def encode_batch(items: Iterable[Item]) -> bytes:
    writer = ItemWriter()
    for flag, body, properties in items:
        writer.add(flag, body, properties)
    return writer.output.take()


def decode_batch(batch: bytes) -> list[Item]:
    item, items = ItemCursor(), []
    item.open(batch)
    while item.advance():
        body, properties = batch[item.body_start : item.body_end], batch[item.properties_start : item.end]
        items.append((item.flag, body, properties))
    return items
