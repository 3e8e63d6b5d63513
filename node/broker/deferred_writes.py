"""Finish writes that must first read from the disk.

An errand belongs to the broker and not to its connection, since a one-way request's sender may be gone.
Invariant: an errand waits for nothing once it has written. So one that is cut short has stored nothing.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from kerolox.node.broker.call import Call
from kerolox.node.broker.errors import NotYet, Refusal
from kerolox.node.remoting.session import as_refusal
from kerolox.protocol.codes import ResponseCode
from kerolox.store import StoreError

MAX_ERRANDS = 64  # Each may hold a message of 4 MiB.
RETRY_S = 0.01

Work = Callable[[], Awaitable[None]]


class Errands:
    def __init__(
        self,
        start_task: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        checked: Callable[[Awaitable[None]], Awaitable[None]],
        on_room: Callable[[], None],
    ) -> None:
        self._start_task = start_task
        self._checked = checked
        self._on_room = on_room
        self.running: dict[int, tuple[Call, asyncio.Task[None]]] = {}  # By the call's identity.

    def start(self, call: Call, work: Work) -> None:
        """`work` is repeated for as long as it raises NotYet."""
        if len(self.running) >= MAX_ERRANDS:
            raise NotYet("overloaded", "requests arrive faster than the disk can be read", "Send more slowly")
        self.running[id(call)] = (call, self._start_task(self._run(call, work)))

    def close(self) -> None:
        running, self.running = self.running, {}
        for call, task in running.values():
            task.cancel()
            call.caller.retry(call)

    async def _run(self, call: Call, work: Work) -> None:
        refusal: Refusal = NotYet("slow_disk", "the message could not be read in time", "Retry")
        try:
            async with asyncio.timeout_at(call.deadline):
                while True:
                    try:
                        return await self._checked(work())
                    except NotYet as obstacle:
                        refusal = obstacle
                    await asyncio.sleep(RETRY_S)
        except TimeoutError:
            call.refuse(refusal)
        except StoreError as error:
            call.refuse(Refusal(ResponseCode.SYSTEM_ERROR, "store_error", str(error).rstrip("."), "Retry"))
        except Exception as error:
            call.refuse(as_refusal(error))
        finally:
            self.running.pop(id(call), None)
            self._on_room()
