"""Decide where each request goes: to this node's broker, to the master, or on hold until there is one.

Invariant: forwarding is one hop. A request that came from another node is never passed on.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

from kerolox.node.broker.broker import Broker
from kerolox.node.broker.call import ANSWER_WITHIN_S, OPERATE, Call
from kerolox.node.broker.counters import Figures
from kerolox.node.broker.errors import OPERATE_ONCE, WRITES, NotYet, Refusal, unknown_request
from kerolox.node.broker.pulls import PULLS, answer_empty
from kerolox.node.cluster.forwarding import MAX_DIALS, Upstream
from kerolox.node.cluster.replica_reads import StandIn
from kerolox.node.remoting.auth import Guard
from kerolox.node.remoting.registrations import REGISTERING, Registrations
from kerolox.node.remoting.session import Pipe, Session
from kerolox.protocol.frames import Command
from kerolox.replication.peer.peers import Peers

MAX_SESSIONS = 20_000
RESERVED_DESCRIPTORS = 512  # For the store, which fails if it cannot open a file, and for the peers.
MAX_PARTIAL_BYTES = 512 * 1024 * 1024  # Of frames that have begun to arrive, on all connections together.
IDLE_S = 120  # As in RocketMQ; clients send a heartbeat every 30 s.
IDLE_CHECK_S = 10


class Origin(Enum):
    CLIENT = auto()
    PEER = auto()  # Another node's client, or its own calls.
    NODE = auto()


class Mastership(NamedTuple):
    node: str
    epoch: int


class Switchboard:
    def __init__(
        self,
        name: str,
        group: str,
        peers: Peers,
        stand_in: StandIn,
        why_no_master: Callable[[], str],
        guard: Guard | None,
    ) -> None:
        self.name = name
        self.group = group
        self.peers = peers
        self.stand_in = stand_in
        self.why_no_master = why_no_master
        self.broker: Broker | None = None
        self.masters: dict[str, Mastership] = {}  # By replica group.
        self.several_groups = False
        # By request code: says whether it has taken the call, which then goes to no group.
        self.for_the_cluster: dict[int, Callable[[Call], bool]] = {}
        self.lines: dict[Line, None] = {}
        self.holding: dict[Line, None] = {}
        self.dials = asyncio.Semaphore(MAX_DIALS)
        self.partial_bytes = 0
        self.figures = Figures()
        self._max_sessions = MAX_SESSIONS
        self.quiet = False  # The master is handing over, so it holds what it would have served.
        self.closing = False
        self.on_quiet: Callable[[bool], None] = lambda quiet: None
        self._guard = guard
        self._tasks: asyncio.TaskGroup | None = None
        self._release_due = False
        self._loop = asyncio.get_running_loop()

    @property
    def running(self) -> bool:
        return self._tasks is not None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            try:
                while True:
                    await asyncio.sleep(IDLE_CHECK_S)
                    for line in list(self.lines):
                        if self._loop.time() - line.session.last_heard_at > IDLE_S:
                            line.session.abort()
            finally:
                self.closing = True
                self.update(None, {})
                for line in list(self.lines):
                    line.session.finish()
                self._tasks = None

    def fit_descriptors(self, limit: int) -> None:
        """A session takes two descriptors when it is forwarded."""
        self._max_sessions = min(MAX_SESSIONS, (limit - min(RESERVED_DESCRIPTORS, limit // 2)) // 2)

    def connect(self, pipe: Pipe, born_host: bytes, origin: Origin, group: str = "") -> "Line":
        check = self._guard.check if self._guard and origin is Origin.CLIENT else None
        line = Line(self, Session(pipe, born_host, self.start_task, check), group or self.group, origin)
        line.session.courier, line.session.refusals = line, self.figures.refusals
        self.lines[line] = None
        if self._tasks is None:
            line.session.abort()
        elif len(self.lines) > self._max_sessions:
            line.session.abort(
                f"this node already has {self._max_sessions:,} connections, "
                "the most that it or its limit on open files allows"
            )
        return line

    def update(self, broker: Broker | None, masters: dict[str, Mastership]) -> None:
        old_broker, old_masters = self.broker, self.masters
        self.broker, self.masters, self.several_groups = broker, masters, len(masters) > 1
        if old_broker and old_broker is not broker:
            old_broker.close()
        if old_broker is not broker or old_masters != masters:
            for line in list(self.lines):
                line.on_master_change(old_broker)
        self.release_soon()

    def release_soon(self) -> None:
        """Held calls may pass now. They are tried from a fresh stack, never from inside the store."""
        if self.holding and not self._release_due:
            self._release_due = True
            self._loop.call_soon(self._release)

    def set_quiet(self, quiet: bool) -> None:
        self.quiet = quiet
        self.on_quiet(quiet)
        self.release_soon()

    def has_forwarded_lines(self) -> bool:
        return any(line.forwarded for line in self.lines)

    def has_writes_under_way(self) -> bool:
        return any(call.request.code in WRITES for line in self.lines for call in line.waiting_calls())

    def start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        if self._tasks is None:
            raise RuntimeError("the switchboard is not running")
        return self._tasks.create_task(work)

    def _release(self) -> None:
        self._release_due = False
        holding, self.holding = self.holding, {}
        for line in holding:
            line.session.release()
            if line.session.held:
                self.holding[line] = None


class Line:
    """One session's way to its group's master. It is the session's Courier.

    A client's request that names another replica group takes a branch: a further Line of the same session.
    """

    def __init__(self, board: Switchboard, session: Session, group: str, origin: Origin) -> None:
        self.session = session
        self._board = board
        self._group = group
        self._origin = origin
        self.forwarded = origin is Origin.PEER
        self.from_client = origin is Origin.CLIENT
        self._registrations = Registrations()
        self._upstream: Upstream | None = None
        self._upstream_task: asyncio.Task[None] | None = None
        self._mastership = board.masters.get(group)
        self._broker = self._local_broker()
        self._partial_bytes = 0
        self._branches: dict[str, Line] = {}
        self._pinned = False

    def pin(self, replica: str) -> None:
        self._mastership, self._pinned = Mastership(replica, 0), True

    def receive(self, data: bytes) -> None:
        session, board = self.session, self._board
        session.receive(data)
        if not session.closed and (grown := session.reader.buffered_bytes - self._partial_bytes):
            self._partial_bytes += grown
            board.partial_bytes += grown
            if grown > 0 and board.partial_bytes > MAX_PARTIAL_BYTES:
                session.abort(f"unfinished frames take over {MAX_PARTIAL_BYTES:,} bytes on this node")

    def deliver(self, call: Call) -> None:
        code = call.request.code
        if code in REGISTERING and not self.forwarded:
            self._registrations.note(call)
            for branch in self._branches.values():
                branch._register()
        elif code in (OPERATE, OPERATE_ONCE) and self._origin is Origin.CLIENT:
            raise unknown_request(code)
        elif code in self._board.for_the_cluster and self._board.for_the_cluster[code](call):
            return
        try:
            if self._board.several_groups and (other := self._branch_for(call)):
                other._forward(call)
            elif self._broker:
                if self._board.quiet and not self.forwarded:
                    raise NotYet(
                        "handing_over", "the master is stopping or handing over", "Retry in a moment"
                    )
                self._broker.handle(call)
            elif not (self._group == self._board.group and self._board.stand_in.answers_first(call)):
                self._forward(call)
        except NotYet:
            self._board.holding[self] = None
            raise

    def take_sends(self, data: bytes) -> int:
        if self._broker is None or (self._board.quiet and not self.forwarded):
            return 0
        return self._broker.express.take(self.session, data, self.session.last_heard_at + ANSWER_WITHIN_S)

    def last_resort(self, call: Call, refusal: Refusal) -> None:
        if self._board.closing and call.request.code in PULLS and call.request.language == "GO":
            # It would ask again at once on this connection, and wait 30 s for that. An error costs it 3 s.
            call.refuse(refusal)
        elif self._group == self._board.group and not self._branch_for(call):
            self._board.stand_in.answer_instead(
                call, refusal, self._mastership.node if self._mastership else None
            )
        elif call.request.code in PULLS:
            answer_empty(call)
        else:
            call.refuse(refusal)

    def expire(self, now: float) -> None:
        for branch in self._branches.values():
            branch.expire(now)
        if upstream := self._upstream:
            upstream.expire(now)
            self.session.wake_at(
                min((entry.due for entry in upstream.in_flight.values()), default=float("inf"))
            )

    def set_reading(self, reading: bool) -> None:
        for upstream in self._upstreams():
            upstream.set_reading(reading)

    def waiting_calls(self) -> list[Call]:
        in_flight = (entry for upstream in self._upstreams() for entry in upstream.in_flight.values())
        return [*(call for call, _ in self.session.held), *(entry.call for entry in in_flight)]

    def on_master_change(self, old_broker: Broker | None) -> None:
        for branch in self._branches.values():
            branch.on_master_change(old_broker)
        mastership, broker = self._board.masters.get(self._group), self._local_broker()
        if self._pinned or (mastership, broker) == (self._mastership, self._broker):
            return
        self._mastership, self._broker = mastership, broker
        if self.forwarded and old_broker:
            self.session.finish()  # Its node finds the new master by itself.
            return
        self._drop_upstream()
        self._board.holding[self] = None
        self._register()

    def close(self) -> None:
        for branch in self._branches.values():
            branch.close()
        self._drop_upstream(flush=True)
        if self._broker:
            self._broker.forget(self.session)
        self._board.lines.pop(self, None)
        self._board.holding.pop(self, None)
        self._board.partial_bytes -= self._partial_bytes
        self._partial_bytes = 0

    def _upstreams(self) -> list[Upstream]:
        return [line._upstream for line in (self, *self._branches.values()) if line._upstream]

    def _branch_for(self, call: Call) -> "Line | None":
        fields = call.request.fields
        group = fields.get("bname") or fields.get("n")  # The second is a compact send's.
        if group == self._group or group not in self._board.masters or not self.from_client:
            return None
        if group not in self._branches:
            self._branches[group] = Line(self._board, self.session, group, self._origin)
            self._branches[group]._registrations = self._registrations
        return self._branches[group]

    def _local_broker(self) -> Broker | None:
        return self._board.broker if self._group == self._board.group else None

    def _register(self) -> None:
        """Tell a new master, or a new link, of this client's consumers, before any held pull."""
        for command in self._registrations.replay():
            with suppress(Refusal):  # If the link is not up yet, this dials it, and is repeated then.
                self._repeat(command)

    def _repeat(self, command: Command) -> None:
        call = Call(self.session, command, asyncio.get_running_loop().time())
        (self._broker.handle if self._broker else self._forward)(call)

    def _forward(self, call: Call) -> None:
        if self._upstream is None:
            if self.forwarded or self._mastership is None or self._mastership.node == self._board.name:
                is_own = self._group == self._board.group
                cause = self._board.why_no_master() if is_own else f"{self._group} has no master yet"
                raise NotYet("no_master", cause, "Retry in a moment")
            self._upstream = Upstream(
                self.session, self._mastership.node, self._board.peers, self.session.release
            )
            self._upstream_task = self._board.start_task(self._keep_upstream(self._upstream))
        if due := self._upstream.forward(call):
            self.session.wake_at(due)

    async def _keep_upstream(self, upstream: Upstream) -> None:
        await upstream.run(self._board.dials, self._resume)
        self._upstream = self._upstream_task = None
        self._resume()

    def _resume(self) -> None:
        self._register()
        self.session.release()

    def _drop_upstream(self, *, flush: bool = False) -> None:
        upstream, task, self._upstream, self._upstream_task = self._upstream, self._upstream_task, None, None
        if upstream and task:
            task.cancel()
            upstream.close(flush=flush)
