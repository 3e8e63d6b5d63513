"""The requests that a node has put to one client, and whose answers it awaits."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from kerolox.protocol.frames import Command

MAX_OPEN_REQUESTS = 4096

OnAnswer = Callable[[Command | None], None]


class _Open(NamedTuple):
    on_answer: OnAnswer
    timer: asyncio.TimerHandle


class ClientRequests:
    def __init__(self, send: Callable[[Command], None]) -> None:
        self._send = send
        self._open: dict[int, _Open] = {}
        self._opaque = 0

    def ask(self, request: Command, due: float, on_answer: OnAnswer) -> bool:
        if len(self._open) >= MAX_OPEN_REQUESTS:
            return False
        opaque = self._opaque = self._opaque % (2**31 - 1) + 1  # Never 0, which one-way requests carry.
        timer = asyncio.get_running_loop().call_at(due, self._settle, opaque, None)
        self._open[opaque] = _Open(on_answer, timer)
        self._send(replace(request, opaque=opaque))
        return True

    def take_answer(self, response: Command) -> None:
        self._settle(response.opaque, response)

    def close(self) -> None:
        for opaque in list(self._open):
            self._settle(opaque, None)

    def _settle(self, opaque: int, response: Command | None) -> None:
        if waiting := self._open.pop(opaque, None):
            waiting.timer.cancel()
            waiting.on_answer(response)
