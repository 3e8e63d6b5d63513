"""One request on its way through a node, and the connection that waits for its answer."""

from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol

from kerolox.node.broker.errors import Refusal, quoted
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.frames import ONE_WAY, Command

# A stock Java client gives a send 3 s. We promise an answer in 2.5 s, and this leaves room for our timers.
ANSWER_WITHIN_S = 2.3

# Nodes ask each other for operators' work with this request code. No client may send it.
OPERATE = 9000
OPERATION = "operation"  # The header field that says which. Each must be safe to repeat.

INT32 = range(-(2**31), 2**31)
INT64 = range(-(2**63), 2**63)

OnAnswer = Callable[[Command | None], None]


class Caller(Protocol):
    born_host: bytes
    refusals: Counter[str]  # The whole node's.

    @property
    def congested(self) -> bool:
        """It cannot take a large answer now."""

    def send(self, command: Command) -> None: ...

    def send_frames(self, frames: bytes) -> None: ...

    def ask(self, request: Command, due: float, on_answer: OnAnswer) -> bool:
        """Put a request to the client, if there is room. `on_answer` gets None unless it answers by `due`."""

    def spawn(self, call: "Call", work: Coroutine[Any, Any, None]) -> None:
        """Finish a call in the background. A Refusal from `work` becomes its answer."""

    def retry(self, call: "Call") -> None:
        """Take back a call that is safe to repeat, and give it to whoever is master now."""


@dataclass(slots=True)
class Call:
    caller: Caller
    request: Command
    deadline: float  # On the event loop's clock.

    @property
    def size_bytes(self) -> int:
        """About what it costs to keep the request."""
        request = self.request
        header = len(request.remark) + sum(map(len, request.fields)) + sum(map(len, request.fields.values()))
        return header + len(request.body)

    def shed(self) -> None:
        """Keep only what an answer needs. Writes that wait for one are bounded by count, not by size."""
        request = self.request
        request.fields, request.body, request.remark = {}, b"", ""

    def answer(self, fields: dict[str, str] | None = None, body: bytes = b"", code: int = 0) -> None:
        if not self.request.flag & ONE_WAY:
            self.caller.send(self.request.reply(code, fields, body))

    def refuse(self, refusal: Refusal) -> None:
        self.caller.refusals[refusal.error] += 1
        if not self.request.flag & ONE_WAY:
            self.caller.send(refusal.response_to(self.request))

    def text(self, name: str) -> str:
        try:
            return self.request.fields[name]
        except KeyError:
            cause = f"request {self.request.code} lacks the header field {name!r}"
            raise Refusal(ResponseCode.SYSTEM_ERROR, "missing_field", cause, "Add it") from None

    def number(self, name: str, default: int | None = None, legal: range = INT64) -> int:
        if default is not None and not self.request.fields.get(name):
            return default
        text = self.text(name)
        try:
            if (value := int(text)) in legal:
                return value
        except ValueError:
            pass
        cause = f"the header field {name!r} is {quoted(text)}"
        remedy = f"Give a whole number from {legal.start:,} to {legal.stop - 1:,}"
        raise Refusal(ResponseCode.SYSTEM_ERROR, "bad_field", cause, remedy)

    def flag(self, name: str, default: bool = False) -> bool:
        """Some C++ clients write booleans as 1 and 0."""
        text = self.request.fields.get(name)
        return text.lower() in ("true", "1") if text else default
