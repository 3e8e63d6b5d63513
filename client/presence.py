"""Be known to every master as a producer, so that brokers can call us: with check-backs, or with replies."""

import asyncio
import logging
import os
import secrets
from collections.abc import Callable
from functools import partial

import orjson

from kerolox.client.connection import DEAD_AFTER_S, Connection
from kerolox.client.directory import Directory
from kerolox.client.errors import Unreachable
from kerolox.client.masters import Masters
from kerolox.client.routes import CLUSTER
from kerolox.client.tasks import Tasks, gather_faults, now, wait_for_event
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.errors import KeroloxError
from kerolox.protocol.frames import Command

log = logging.getLogger("kerolox.client")

HEARTBEAT_EVERY_S = 5.0
RETRY_AFTER_S = 0.25


def new_client_id() -> str:
    return f"python@{os.getpid()}#{secrets.token_hex(8)}"


class Presence:
    def __init__(
        self, directory: Directory, group: str, code: int, on_call: Callable[[Connection, Command], None]
    ) -> None:
        """`on_call` gets the brokers' requests that have `code`."""
        self.client_id = new_client_id()
        self.masters = Masters(directory)  # Its own connections: a broker knows a producer by its socket.
        self.masters.pool.on_open = self._adopt
        self._group = group
        self._code, self._on_call = code, on_call
        self._due = asyncio.Event()
        self._is_known = asyncio.Event()
        self._tasks = Tasks()

    async def open(self, deadline: float) -> None:
        self.masters.open()
        while True:
            try:
                await self._announce()
                break
            except Unreachable:
                if now() + RETRY_AFTER_S >= deadline:
                    raise
                await asyncio.sleep(RETRY_AFTER_S)
        self._tasks.start(self._keep_announcing())

    async def close(self) -> None:
        try:
            await self._tasks.close()
        finally:
            await self.masters.close()

    async def wait_until_known(self) -> None:
        """After a failover, give the new master a moment to learn of us."""
        if not self._is_known.is_set():
            await wait_for_event(self._is_known, DEAD_AFTER_S)

    async def _keep_announcing(self) -> None:
        while True:
            await wait_for_event(self._due, HEARTBEAT_EVERY_S)
            try:
                await self._announce()
            except KeroloxError as fault:
                log.debug("Still trying: %s", fault)
                await asyncio.sleep(RETRY_AFTER_S)
                self._due.set()

    async def _announce(self) -> None:
        """One replica group that is down must not hide us from the others."""
        self._due.clear()
        deadline = now() + DEAD_AFTER_S
        cluster = await self.masters.directory.refresh(CLUSTER, deadline)
        if not (cluster and any(cluster.masters.values())):
            raise Unreachable("the cluster has no master; see `kerolox cluster status`")
        groups = [{"groupName": self._group}]
        body = orjson.dumps({"clientID": self.client_id, "producerDataSet": groups, "consumerDataSet": []})
        action = f"join the producer group {self._group!r}"
        faults = await gather_faults(
            self.masters.insist(CLUSTER, group, Command(RequestCode.HEART_BEAT, body=body), action, deadline)
            for group, master in cluster.masters.items()
            if master
        )
        if faults[0] and all(faults):
            raise faults[0]
        self._is_known.set()

    def _adopt(self, connection: Connection) -> None:
        connection.on_request = partial(self._on_request, connection)
        connection.on_close = self._on_close

    def _on_close(self) -> None:
        self._is_known.clear()
        self._due.set()

    def _on_request(self, connection: Connection, request: Command) -> None:
        if request.code == self._code:
            self._on_call(connection, request)
        else:
            connection.decline(request)
