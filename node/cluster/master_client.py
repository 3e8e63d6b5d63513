"""Ask a replica group's master for something on behalf of an operator, from whichever node they reached."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from kerolox.node.broker.call import OPERATE, OPERATION
from kerolox.node.broker.errors import OPERATE_ONCE, Refusal, invalid, quoted
from kerolox.node.cluster.hand_over import SWITCHOVER
from kerolox.node.cluster.layout import Layout
from kerolox.node.cluster.router import Switchboard
from kerolox.node.operations.requests import Order, Question, answer_type
from kerolox.node.remoting.connections import OwnConnection
from kerolox.protocol.codes import ERROR, UNKNOWN, ResponseCode
from kerolox.protocol.frames import Command
from kerolox.replication.tasks import wait_until

SWITCHOVER_S = 5.0

A = TypeVar("A")


class Operator:
    def __init__(self, board: Switchboard, layout: Layout, is_ready: Callable[[str], bool]) -> None:
        self._board = board
        self._layout = layout
        self._is_ready = is_ready
        self._connections: dict[tuple[str, str | None], OwnConnection] = {}

    async def ask(self, group: str, request: Command, replica: str | None = None) -> Command:
        """It is forwarded and held like a client's request. An error comes back as a Refusal."""
        connection = self._connections.get((group, replica))
        if connection is None or connection.closed:
            connection = self._connections[group, replica] = OwnConnection(self._board, group, replica)
        response = await connection.call(request)
        if ERROR in response.fields:
            raise Refusal.from_response(response)
        return response

    async def put_question(self, group: str, question: Question[A]) -> A:
        code = OPERATE_ONCE if isinstance(question, Order) and not question.dry_run else OPERATE
        request = Command(code, {OPERATION: type(question).__name__}, msgspec.msgpack.encode(question))
        response = await self.ask(group, request)
        answer: A = msgspec.msgpack.decode(response.body, type=answer_type(type(question)))
        return answer

    async def switch_over(self, group: str, to: str, *, dry_run: bool = False) -> None:
        """Return once `to` takes sends."""
        cluster = self._layout.cluster
        if group not in cluster.groups():
            remedy = f"Name one of {', '.join(cluster.groups())}"
            raise invalid("no_such_replica_group", f"there is no replica group {quoted(group)}", remedy)
        if to not in cluster.replicas(group):
            remedy = f"Name one of {', '.join(cluster.replicas(group))}"
            raise invalid("no_such_replica", f"{quoted(to)} is not a replica of {group}", remedy)
        await self.ask(group, Command(OPERATE, {OPERATION: SWITCHOVER, "to": to, "dry_run": str(dry_run)}))

        def is_done() -> bool:
            master = self._board.masters.get(group)  # None once this node is ending.
            return dry_run or (master is not None and master.node == to and self._is_ready(group))

        await wait_until(is_done, SWITCHOVER_S)
        if not is_done():
            cause = f"{to} did not take over {group} within {SWITCHOVER_S:g} s"
            remedy = "Look at the cluster's status"
            raise Refusal(ResponseCode.SERVICE_NOT_AVAILABLE, "switchover_failed", cause, remedy, UNKNOWN)
