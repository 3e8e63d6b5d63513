"""Give up a mastership on purpose, for a switchover or a stop, without failing a single write.

The master holds its own clients' requests, asks the other nodes to hold theirs, and lets every write
under way be answered. Only then does it ask for an election. Safety never rests on these steps:
each has a time limit, and past it a switchover is called off, and a stop is an ordinary failover.
"""

import asyncio
from collections.abc import Callable

from kerolox.node.broker.broker import Broker
from kerolox.node.broker.call import Call, Internal, Read
from kerolox.node.broker.errors import CannotServe, quoted
from kerolox.node.cluster.router import Origin, Router
from kerolox.replication.controller import Controller, GroupState
from kerolox.replication.ha.replica import Replica
from kerolox.replication.tasks import wait_until

DRAIN_S = 0.75
ELECTION_S = 1.25
LAST_WRITES_S = 0.5


class SwitchOver(Internal, Read[None]):
    """It writes nothing, and to repeat it changes nothing."""

    during_takeover = True

    to: str
    dry_run: bool = False


class HandOver:
    def __init__(
        self,
        router: Router,
        controller: Controller,
        replica: Replica,
        group: Callable[[], GroupState | None],
    ) -> None:
        self.successor: str | None = None  # Set while the controller is asked to elect it.
        self._router = router
        self._name = router.name
        self._controller = controller
        self._replica = replica
        self._group = group
        self._turn = asyncio.Lock()

    async def leave(self) -> None:
        """Give up mastership, the in-sync set and leadership, so that nobody waits for a time-out."""
        async with self._turn:
            if self._router.broker:
                await self._drain(self._router.broker)
            self._replica.leave()
            await wait_until(lambda: not self._can_be_relieved(), ELECTION_S)
            await self._controller.step_down()
            if self._router.broker is None:
                self._router.set_quiet(False)
                await wait_until(lambda: not self._router.has_writes_under_way(), LAST_WRITES_S)

    def switch_over(self, request: SwitchOver, call: Call) -> None:
        """Answer once it has begun. Whoever asked watches the controller for the result."""
        if request.to != self._name:
            self._check_successor(request.to)
            if not request.dry_run:
                self._router.start_task(self._switch(request.to, self._router.broker))

    def _check_successor(self, name: str) -> None:
        report, group = self._controller.reports().get(name), self._group()
        if self._turn.locked():
            fault, remedy = "another hand-over is under way", "Wait for it to end"
        elif self._controller.leader is None:
            fault, remedy = "the controller has no leader", "Start a majority of the nodes"
        elif report is None:
            fault, remedy = "it does not answer", "Start it, or choose another replica"
        elif group is None or group.in_sync.get(name) != report.directory_id:
            fault, remedy = "it is not in sync", "Wait for it to catch up, or choose another replica"
        elif report.unfit:
            fault, remedy = f"it {report.unfit}", "Choose another replica"
        elif report.unclean:
            fault, remedy = "it has not caught up since it crashed", "Wait, or choose another replica"
        else:
            return
        cause = f"{quoted(name)} cannot take over {self._router.group}: {fault}"
        raise CannotServe("cannot_switch_over", cause, remedy)

    async def _switch(self, successor: str, broker: Broker | None) -> None:
        async with self._turn:
            if broker is None or broker is not self._router.broker:
                return
            try:
                await self._drain(broker)
                if not broker.settle():
                    return  # With an async setting, going on could discard sends that were answered.
                self.successor = successor
                self._controller.report_now()
                await wait_until(lambda: broker is not self._router.broker, ELECTION_S)
            finally:
                self.successor = None
                self._router.set_quiet(False)

    async def _drain(self, broker: Broker) -> None:
        router = self._router
        router.set_quiet(True)
        await wait_until(lambda: not router.count(Origin.PEER) and broker.settle(), DRAIN_S)

    def _can_be_relieved(self) -> bool:
        group = self._group()
        if group is None or self._controller.leader is None or self._name not in group.in_sync:
            return False
        fit = [name for name, report in self._controller.reports().items() if not report.unfit]
        if group.master == self._name:
            return any(name in group.in_sync for name in fit)
        return group.master in fit and len(group.in_sync) > group.min_in_sync
