"""Run one seed: form a cluster, load it under faults, let it heal, audit it, and judge the history."""

import asyncio
import gc
import logging
import sys
import warnings
from asyncio.events import _set_running_loop
from collections import Counter
from contextlib import contextmanager
from functools import partial
from random import Random
from typing import NamedTuple
from zlib import crc32

from kerolox.protocol.codes import RequestCode, ResponseCode
from kerolox.protocol.message_id import MessageId
from kerolox.testing.checker import check
from kerolox.testing.errors import ClusterError
from kerolox.testing.history import History
from kerolox.testing.workload import Workload
from tests.simulation.faults import Faults
from tests.simulation.invariants import Invariants
from tests.simulation.machine import Machine
from tests.simulation.network import Network, NetworkLoop
from tests.simulation.parked_rules import doom_topics
from tests.simulation.plan import draw_plan
from tests.simulation.world import Loop, Violation, World

HEAL_WITHIN_S = 15
AUDITED_LOOKUPS = 3
_SENDS = (RequestCode.SEND_MESSAGE_V2, RequestCode.SEND_BATCH_MESSAGE)


class Result(NamedTuple):
    seed: int
    violation: Violation | None
    digest: int
    counts: Counter
    trace: list

    def lines(self, last=None):
        """The plan, and the trace or its last lines."""
        shown = self.trace[:1] + self.trace[1:][-last:] if last else self.trace
        return [f"{time:10.4f}  {who}  {what}" for time, who, what in shown]

    def report(self, last=None):
        outcome = f"violates {self.violation.rule}" if self.violation else "passes"
        replay = f".venv/bin/python -m tests.simulation --seeds {self.seed} --trace"
        return "\n".join([*self.lines(last), f"Seed {self.seed} {outcome}. Replay it with: {replay}"])


def run_seed(seed, simulation_class=None):
    with _hermetic():
        return (simulation_class or Simulation)(seed).run()


class Simulation:
    def __init__(self, seed):
        self.seed = seed
        random = Random(seed)
        self.plan = plan = self.draw_plan(random)
        self.world = world = World()
        self.history = History(early_answers=plan.answers_early)

        def fork():
            return Random(random.getrandbits(64))

        self.network = network = Network(
            world,
            fork(),
            latency_s=plan.latency_s,
            window_bytes=plan.window_bytes,
            slice_chance=plan.slice_chance,
        )
        self.machines = {name: Machine(world, network, plan, name, fork()) for name in plan.cluster.nodes}
        self.replicas = [machine for machine in self.machines.values() if machine.config.group]
        self.invariants = self.invariants_class(world, plan, self.machines, self.history)
        self.faults = Faults(world, network, plan, self.machines, self.invariants, fork())
        self._clients = _ClientLoop(self)
        self._workload_random = fork()
        for machine in self.machines.values():
            machine.on_start, machine.on_end = self._on_start, self._on_end
            machine.on_dying = lambda process: process.loop.after_turn()

    draw_plan = staticmethod(draw_plan)
    invariants_class = Invariants

    def run(self):
        world = self.world
        world.note("-", str(self.plan))
        for machine in self.machines.values():
            machine.start()
        self._clients.create_task(self._drive()).add_done_callback(self._finish)
        loops = [self._clients]
        try:
            with _logs_to(self._on_log):
                world.run()
            loops += [machine.process.loop for machine in self.machines.values() if machine.process]
            for loop in loops:
                loop.report_forgotten_errors()
        finally:
            for loop in loops:
                loop.alive = False
        world.counts["simulated seconds"] = world.now
        world.counts["loop turns"] = world.turns
        return Result(self.seed, world.violation, world.digest, world.counts, world.trace)

    async def do_harm(self, prepared):
        if not self.plan.faults_from_birth:
            await prepared.wait()
        self.faults.begin()
        await asyncio.sleep(self.plan.fault_s)
        self.faults.end()

    async def _drive(self):
        addresses = {name: machine.config.client for name, machine in self.machines.items()}
        workload = Workload(
            self.history,
            addresses,
            self._workload_random,
            rate=self.plan.rate,
            patience_s=HEAL_WITHIN_S + 10,
            waits=self.plan.waits,
            features=self.plan.features,
        )
        prepared = asyncio.Event()
        harm = asyncio.create_task(self.do_harm(prepared))
        harm.add_done_callback(lambda _: workload.stop())
        try:
            await workload.prepare()
        except ClusterError as error:
            self.world.fail("not-resumed", str(error))
            return
        prepared.set()
        if self.plan.waits:
            doom = asyncio.create_task(doom_topics(self.history, addresses, self._workload_random))
            harm.add_done_callback(lambda _: doom.cancel())
        await workload.run()
        await harm
        await self._until_converged()
        await workload.audit(AUDITED_LOOKUPS)
        await self._until_converged()
        self._judge()

    async def _until_converged(self):
        deadline = self.world.now + HEAL_WITHIN_S
        while obstacle := self._obstacle_to_convergence():
            if self.world.now > deadline:
                self.world.fail("converged", f"after {HEAL_WITHIN_S} s, {obstacle}")
            await asyncio.sleep(0.02)

    def _obstacle_to_convergence(self):
        state, group = self.invariants.raft.state, self.invariants.raft.group
        for name, machine in self.machines.items():
            if not machine.member or machine.process.stopping or machine.process.node.store._health.error:
                return f"{name} is not running"
            if not group or (name, machine.voter_id) not in state.voters.items():
                return f"{name} is no voter: {machine.member.controller.waiting_for()}"
        for machine in self.replicas:
            store, end = machine.process.node.store, len(self.invariants.ledger)
            if (machine.name, machine.directory_id) not in group.in_sync.items():
                return f"{machine.name} is not in sync"
            if not store.dispatched == store.log_end == end:
                return (
                    f"{machine.name} has dispatched {store.dispatched} of {store.log_end}; {end} is confirmed"
                )
            start = self.invariants.trimmed_to
            if machine.flipped and machine.log_bytes(start, end) != self.invariants.ledger[start:]:
                return f"{machine.name} has not mended its log"
        if (ticket := self.invariants.parked.overdue(self.machines[group.master].wall_ms())) is not None:
            return f"ticket {ticket} is overdue"
        return None

    def _judge(self):
        start, end = self.invariants.trimmed_to, len(self.invariants.ledger)
        for machine in self.replicas:
            self.history.log_digests[machine.name] = f"{crc32(machine.log_bytes(start, end)):08x}"
        verdict = check(self.history)
        self.world.counts.update(
            {
                "messages acknowledged": verdict.acknowledged,
                "lock held": len(self.history.features.holds),
                "message fanned out": len(self.history.features.acknowledged),
                "reply delivered": len(self.history.features.replies_acknowledged),
                "messages refused": verdict.not_stored,
                "messages of unknown outcome": verdict.unknown,
                "messages lost as async settings allow": verdict.lost_as_allowed,
            }
        )
        if not verdict.ok:
            self.world.fail(verdict.violations[0].rule, str(verdict))

    def _finish(self, task):
        if task.exception():
            self._clients.crash(task.exception())
        self.world.stop()

    def _on_start(self, process):
        self.invariants.watch(process)
        # A client's next packet to a rebooted host would bring a reset. Waiting for it proves nothing.
        for socket in list(self._clients.sockets):
            if socket.remote[0] == process.machine.host and socket.peer:
                socket.reset()

    def _on_end(self, machine):
        self.invariants.check_disk_again(machine)
        self.faults.restart_later(machine)

    def _on_log(self, record):
        loop = self.world.loop
        if not (loop and loop.alive):
            return
        self.world.note(loop.name, record.getMessage())
        if record.getMessage().startswith(("Mended", "Rebuilt")):
            self.world.counts[
                "mended log" if record.getMessage().startswith("M") else "rebuilt queue or index"
            ] += 1
        if record.exc_info:
            loop.crash(record.exc_info[1])
        elif record.levelno >= logging.ERROR and not self.machines[loop.name].may_complain:
            self.world.fail("error-log", f"{loop.name} logged: {record.getMessage()}")


class _ClientLoop(NetworkLoop):
    """Runs the workload, and shows the invariants each send's answer."""

    def __init__(self, simulation):
        super().__init__(simulation.world, "clients", simulation.plan.turn_s, simulation.network, "10.0.1.1")
        self._invariants = simulation.invariants
        self._machines = simulation.machines

    async def create_connection(self, factory, host, port):
        socket, connection = await super().create_connection(factory, host, port)
        connection.call = partial(self._call, connection.call, socket.peer.loop)
        return socket, connection

    async def _call(self, call, node_loop, request, **options):
        if request.code not in _SENDS:
            response = await call(request, **options)
            if response.code == ResponseCode.SUCCESS:
                self._invariants.parked.check_answered(request)
            return response
        began = self.world.now
        try:
            response = await call(request, **options)
        finally:
            self._invariants.check_answer_time(node_loop, began)
        if response.code == ResponseCode.SUCCESS:
            self._invariants.check_acknowledged(MessageId.parse(response.fields["msgId"].rpartition(",")[2]))
            self._invariants.moment("ack", self._machines[self._invariants.raft.group.master])
        return response


@contextmanager
def _logs_to(receive):
    logger, handler = logging.getLogger("kerolox"), logging.Handler()
    handler.handle = receive
    before = (logger.level, logger.handlers, logger.propagate)
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [handler], False
    try:
        yield
    finally:
        level, logger.handlers, logger.propagate = before
        logger.setLevel(level)


@contextmanager
def _hermetic():
    """Collect no garbage during a run, and all of it afterwards, where dying coroutines can reach nothing."""
    gc.disable()
    hook = sys.unraisablehook
    try:
        yield
    finally:
        nowhere = Loop(World(), "nowhere", 0)
        nowhere.alive = False
        sys.unraisablehook = lambda _: None
        _set_running_loop(nowhere)
        with warnings.catch_warnings(action="ignore"), _logs_to(lambda _: None):
            gc.collect(0)
            gc.collect(1)
        _set_running_loop(None)
        sys.unraisablehook = hook
        gc.enable()
