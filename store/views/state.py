"""The replicated tables as a view. They are small, so the checkpoint itself holds them."""

from collections.abc import Iterator
from typing import Any

from kerolox.store.log.tables import Put, State, Tables
from kerolox.store.log.writer import Writer
from kerolox.store.views.scan import Scan
from kerolox.store.views.view import Save, View


class StateView(View):
    name = "tables"
    state: State

    def load(self, saved: Any) -> None:
        self.state = State(saved)

    def reset(self) -> None:
        self.state = State()

    def apply(self, scan: Scan) -> None:
        for operation in scan.operations:
            self.state.apply(operation)

    def checkpoint(self, *, complete: bool) -> Save:
        tables = self.state.copy_tables()

        async def save() -> Tables:
            return tables

        return save

    def restate(self, writer: Writer) -> Iterator[Put]:
        for name in list(writer.state.table_names()):
            for key in list(writer.state.table(name)):
                if key in (table := writer.state.table(name)):
                    yield Put(name, key, table[key])
