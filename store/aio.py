"""Have the kernel sync a file in the background, through Linux's asynchronous I/O.

It is the same fdatasync as a thread would make. But it starts at once and ends as an event of the
loop, with no thread to wake and no wait for the GIL at either end.
"""

import asyncio
import ctypes
import os
import platform
from collections.abc import Callable
from struct import Struct

# The numbers of io_setup, io_destroy, io_submit and io_getevents, which the C library does not wrap.
_SYSTEM_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}
_REQUEST = Struct("=16xH2xI32xII")  # struct iocb: the operation, its file, flags, and the eventfd to signal.
_EVENT = Struct("=16xq8x")  # struct io_event: the result, which is 0 or a negated errno.
_FDSYNC, _SIGNAL_EVENTFD = 3, 1

_brief_call = ctypes.PyDLL(None).syscall  # Keeps the GIL.
_blocking_call = ctypes.CDLL(None).syscall
_ONE = ctypes.c_long(1)


class AioSync:
    """One sync at a time. `on_done` gets its error, if any."""

    def __init__(self, on_done: Callable[[OSError | None], None]) -> None:
        self._on_done = on_done
        self._loop = asyncio.get_running_loop()
        self._context = ctypes.c_ulong(0)  # Stays 0 where the kernel, or a sandbox, refuses.
        self._request = ctypes.create_string_buffer(_REQUEST.size)
        self._requests = (ctypes.c_void_p * 1)(ctypes.addressof(self._request))
        self._event = ctypes.create_string_buffer(_EVENT.size)
        if calls := _SYSTEM_CALLS.get(platform.machine()):
            set_up, self._destroy, self._submit, self._get_events = map(ctypes.c_long, calls)
            self._signal = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            if _brief_call(set_up, _ONE, ctypes.byref(self._context)) == 0:
                self._loop.add_reader(self._signal, self._finish)
            else:
                os.close(self._signal)

    def start(self, descriptor: int) -> bool:
        """False if the kernel did not take it. Nothing has happened then, and a thread must sync instead."""
        if not self._context:
            return False
        _REQUEST.pack_into(self._request, 0, _FDSYNC, descriptor, _SIGNAL_EVENTFD, self._signal)
        return bool(_brief_call(self._submit, self._context, _ONE, self._requests) == 1)

    def close(self) -> Callable[[], object]:
        """No sync may be in flight. Returns the rest of the job, which blocks for some milliseconds."""
        context, self._context = self._context, ctypes.c_ulong(0)
        if not context:
            return lambda: None
        self._loop.remove_reader(self._signal)
        os.close(self._signal)
        return lambda: _blocking_call(self._destroy, context)

    def _finish(self) -> None:
        os.eventfd_read(self._signal)
        if _brief_call(self._get_events, self._context, _ONE, _ONE, self._event, None) != 1:
            self._on_done(OSError("the kernel did not tell how a sync ended"))
        elif error := -_EVENT.unpack(self._event)[0]:
            self._on_done(OSError(error, os.strerror(error)))
        else:
            self._on_done(None)
