"""Give each call of a handler its own `contextvars`, so that no message sees the values of another."""

import types
from collections.abc import Callable, Coroutine, Generator
from contextvars import copy_context
from typing import Any


@types.coroutine
def in_own_context(work: Coroutine[Any, Any, None]) -> Generator[Any, Any, None]:
    """As a task would, but without its trips through the event loop, which cost more than a message does."""
    context = copy_context()
    step: Callable[[Any], Any] = work.send
    given: Any = None
    while True:
        try:
            awaited = context.run(step, given)
        except StopIteration:
            return
        try:
            step, given = work.send, (yield awaited)
        except BaseException as thrown:
            step, given = work.throw, thrown
