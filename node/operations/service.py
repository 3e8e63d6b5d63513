"""Serve operators' questions on a master, each in a task of its own, so that none waits for another.

Invariant: an order is refused before anything is staged, or answered once its changes are confirmed,
or answered with *unknown*. A question that the mastership's end cuts short goes to the next master.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from kerolox.node.broker.call import Call
from kerolox.node.broker.counters import Figures
from kerolox.node.broker.errors import Refusal, invalid, unknown_outcome
from kerolox.node.operations import requests as questions
from kerolox.node.operations.context import Context, Plan
from kerolox.node.operations.copies import Copies
from kerolox.node.operations.dead_letters import DeadLetters
from kerolox.node.operations.groups import GroupOperations
from kerolox.node.operations.known_groups import Roster
from kerolox.node.operations.messages import Messages
from kerolox.node.operations.paging import Pace
from kerolox.node.operations.results import RecordPage
from kerolox.node.operations.stats import Stats
from kerolox.node.operations.topics import Topics
from kerolox.node.operations.warnings import Hazards
from kerolox.node.remoting.session import as_refusal
from kerolox.protocol.codes import ResponseCode

MAX_RUNNING = 512  # Most are tails that wait.
TAIL_HOLD_S = 1.0  # An operation has about 2 s. The node that asked repeats it for a longer wait.

StartTask = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
Check = Callable[[Awaitable[Any]], Awaitable[Any]]  # Keeps a master in doubt from denying anything.
Serve = Callable[[Any, Pace], Awaitable[Any]]


class Desk:
    def __init__(self, context: Context, figures: Figures, start_task: StartTask, check: Check) -> None:
        self._check = check
        self._context = context
        self._start_task = start_task
        self.roster = roster = Roster(context)
        self.stats = Stats(context, roster, figures)
        self._messages = messages = Messages(context)
        self._running: dict[asyncio.Task[None], Call] = {}
        self._counting: asyncio.Task[None] | None = None
        self._tails: dict[asyncio.Event, str] = {}  # Each with its topic.
        self.groups = groups = GroupOperations(context, roster)
        topics = Topics(context, roster)
        dead_letters, copies = DeadLetters(context, roster), Copies(context)
        served: dict[type[questions.Question[Any]], Serve] = {
            questions.ListTopics: topics.page,
            questions.ShowTopic: topics.show,
            questions.CreateTopic: topics.create,
            questions.ChangeTopic: topics.change,
            questions.DeleteTopic: topics.delete,
            questions.ListQueues: topics.queues,
            questions.ListGroups: groups.page,
            questions.ShowGroup: groups.show,
            questions.ListOffsets: groups.offsets,
            questions.Seek: groups.seek,
            questions.DeleteGroup: groups.delete,
            questions.ListFates: groups.fates,
            questions.FindRetries: copies.retries,
            questions.FollowParked: copies.parked,
            questions.SpanDeadLetters: dead_letters.span,
            questions.WhichResent: dead_letters.which_resent,
            questions.ResendDeadLetters: dead_letters.resend,
            questions.ListHazards: Hazards(context, roster).page,
            questions.ListSamples: self.stats.samples,
            questions.ListMessages: messages.find,
            questions.Search: messages.search,
            questions.Tail: self._tail,
        }
        self.handlers = {kind.__name__: partial(self._accept, kind, serve) for kind, serve in served.items()}

    def each_second(self) -> None:
        self.roster.save()
        self.stats.sample()
        if self.stats.lag_is_stale:
            self._counting = self._start_task(self._count_lag())

    def settle(self) -> None:
        self.roster.save()

    def wake(self, queues: Collection[tuple[str, int]]) -> None:
        if self._tails:
            topics = {topic for topic, _ in queues}
            for news, topic in self._tails.items():
                if topic in topics:
                    news.set()

    def close(self) -> None:
        running, self._running = self._running, {}
        for task, call in running.items():
            task.cancel()
            call.caller.retry(call)
        if self._counting:
            self._counting.cancel()

    def _accept(self, kind: type[questions.Question[Any]], serve: Serve, call: Call) -> None:
        self._context.appender.state()  # Until a new master knows its tables, this holds the call.
        if len(self._running) >= MAX_RUNNING:
            cause = f"the master is already answering {MAX_RUNNING} operators' requests"
            raise Refusal(ResponseCode.SERVICE_NOT_AVAILABLE, "busy", cause, "Make fewer at once")
        try:
            question = msgspec.msgpack.decode(call.request.body, type=kind)
        except msgspec.DecodeError as fault:
            raise invalid("invalid_parameter", str(fault), "Run the same version on every node") from None
        self._running[self._start_task(self._answer(call, serve, question))] = call

    async def _answer(self, call: Call, serve: Serve, question: questions.Question[Any]) -> None:
        try:
            async with asyncio.timeout_at(call.deadline):
                outcome = await self._check(serve(question, Pace()))
            if not isinstance(outcome, Plan):
                call.answer(body=msgspec.msgpack.encode(outcome))
            elif isinstance(question, questions.Order) and not question.dry_run:
                self._carry_out(call, outcome)
            else:
                call.answer(body=msgspec.msgpack.encode(outcome.answer))
        except TimeoutError:
            remedy = "Retry, or ask for less, such as one queue; if it goes on, check the master's disk"
            call.refuse(
                Refusal(ResponseCode.SERVICE_NOT_AVAILABLE, "too_slow", "the master ran out of time", remedy)
            )
        except Exception as error:
            call.refuse(as_refusal(error))
        finally:
            if task := asyncio.current_task():
                self._running.pop(task, None)

    def _carry_out(self, call: Call, plan: Plan[Any]) -> None:
        appender = self._context.appender
        writer = appender.writer()
        began_at = writer.end
        try:
            plan.stage_first()
            appender.change(plan.changes, call, msgspec.msgpack.encode(plan.answer))
        except Refusal as refusal:
            if writer.end > began_at:
                raise unknown_outcome(refusal.error, refusal.cause) from None
            raise
        plan.once_staged()

    async def _tail(self, question: questions.Tail, pace: Pace) -> RecordPage:
        """With nothing to give, it waits for news and answers empty, so that the next call finds it."""
        news = asyncio.Event()
        self._tails[news] = question.topic
        try:
            page, has_caught_up = await self._messages.tail(question, pace)
            if has_caught_up and not page.records and question.wait_ms:
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(TAIL_HOLD_S, question.wait_ms / 1000)):
                        await news.wait()
            return page
        finally:
            del self._tails[news]

    async def _count_lag(self) -> None:
        with suppress(Refusal):  # The tables are not known yet, or a topic has just gone.
            await self.stats.count_lag()
