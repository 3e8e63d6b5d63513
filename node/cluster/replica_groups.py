"""The cluster's replica groups as one node sees them: which exist, which are out, and what each answers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from kerolox.node.broker.errors import Refusal, invalid, quoted
from kerolox.node.cluster.layout import Layout
from kerolox.node.cluster.master_client import Operator
from kerolox.node.operations.requests import Question
from kerolox.protocol.codes import NOT_STORED, UNKNOWN, ResponseCode
from kerolox.protocol.frames import Command
from kerolox.replication.controller import Controller, Report
from kerolox.replication.controller.gossip import listing

A = TypeVar("A")

OUT_AFTER_S = 3.0  # Without a master that answers. An election takes less, so nobody is sent away by one.
MAX_NAMED = 8
UNREACHABLE = "replica_group_unreachable"

_ABSENT = ("no_such_topic", "no_such_queue", "no_such_group")


@dataclass
class Replies(Generic[A]):
    """Each is by replica group, in the order of asking."""

    answers: dict[str, A] = field(default_factory=dict)
    absent: dict[str, Refusal] = field(default_factory=dict)  # It does not have the thing.
    refused: dict[str, Refusal] = field(default_factory=dict)
    unreachable: dict[str, Refusal] = field(default_factory=dict)

    def add_refusal(self, group: str, refusal: Refusal) -> None:
        if refusal.code == ResponseCode.SERVICE_NOT_AVAILABLE or refusal.outcome == UNKNOWN:
            self.unreachable[group] = refusal
        else:
            (self.absent if refusal.error in _ABSENT else self.refused)[group] = refusal

    def refusal(self) -> Refusal:
        """A thing is called missing only if every group says so."""
        if self.unreachable and not self.refused:
            return unreachable(self.unreachable)
        return next(iter((self.refused or self.absent).values()))

    def require_any(self) -> list[A]:
        if self.refused or not self.answers:
            raise self.refusal()
        return list(self.answers.values())

    def require_all(self) -> list[A]:
        answers = self.require_any()
        if self.unreachable:
            raise unreachable(self.unreachable)
        return answers


class ReplicaGroups:
    def __init__(
        self,
        own: str,
        layout: Layout,
        controller: Controller,
        operator: Operator,
        wall_ms: Callable[[], int],
    ) -> None:
        self.wall_ms = wall_ms
        self.own = own  # A witness's is the first.
        self.masters: dict[str, Report] = {}  # Of those that answered at the last `look`.
        self.operator = operator
        self._layout = layout
        self._controller = controller
        self._answered_at: dict[str, float] = {}
        self._loop = asyncio.get_running_loop()

    def names(self) -> list[str]:
        """A group that is listed but has never had a master holds nothing, so nobody misses it."""
        state = self._controller.state or self._controller.stored
        founded = state.groups if state else {}
        return sorted(name for name in self._layout.cluster.groups() if name in founded or name == self.own)

    def oldest(self) -> str:
        state = self._controller.state or self._controller.stored
        return next(iter(state.groups if state else ()), self.own)

    @property
    def are_several(self) -> bool:
        return len(self.names()) > 1

    def require(self, group: str) -> str:
        if group not in (names := self.names()):
            cause = f"there is no replica group {quoted(group)}"
            raise invalid("no_such_replica_group", cause, f"Name one of {named(names)}")
        return group

    def look(self) -> None:
        """Call this several times a second, and before a decision that must see a new master."""
        state, reports, now = self._controller.state, self._controller.reports(), self._loop.time()
        self.masters = {
            group.name: report
            for group in (state.groups.values() if state else ())
            if (report := reports.get(group.master or ""))
            and (report.status.get("role"), report.status.get("epoch")) == ("master", group.epoch)
        }
        self._answered_at = {
            name: now if name in self.masters else self._answered_at.get(name, now) for name in self.names()
        }

    def is_out(self, group: str) -> bool:
        silent_s = self._loop.time() - self._answered_at.get(group, self._loop.time())
        return group not in self.masters and silent_s > OUT_AFTER_S

    def takes_writes(self, group: str) -> bool:
        return group in self.masters and not self.masters[group].status.get("unready")

    def answering_replicas(self, group: str) -> list[str]:
        return [name for name, report in self._controller.reports().items() if report.group == group]

    def other_masters(self) -> list[Callable[[Command], Awaitable[Command]]]:
        self.look()
        return [partial(self.operator.ask, group) for group in self.masters if group != self.own]

    async def ask_all(self, question: Question[A], groups: Iterable[str] | None = None) -> Replies[A]:
        return await self.ask_each(dict.fromkeys(self.names() if groups is None else groups, question))

    async def ask_each(self, questions: Mapping[str, Question[A]]) -> Replies[A]:
        """Side by side. A question outlasts an election, but does not wait for a group that is out."""
        self.look()
        outcomes = await asyncio.gather(*(self._ask(*each) for each in questions.items()))
        replies: Replies[A] = Replies()
        for group, outcome in zip(questions, outcomes, strict=True):
            if isinstance(outcome, Refusal):
                replies.add_refusal(group, outcome)
            else:
                replies.answers[group] = outcome
        return replies

    async def _ask(self, group: str, question: Question[Any]) -> Any:
        if self.is_out(group):
            return no_master()
        try:
            return await self.operator.put_question(group, question)
        except Refusal as refusal:
            return refusal


def no_master() -> Refusal:
    return Refusal(ResponseCode.SERVICE_NOT_AVAILABLE, "no_master", "it has no master that answers", "Retry")


def unreachable(faults: Mapping[str, Refusal]) -> Refusal:
    group, first = next(iter(faults.items()))
    why = f"{group}: {first.cause}" if len(faults) > 1 else first.cause
    cause = f"this needs an answer from the replica {'groups' if len(faults) > 1 else 'group'} "
    outcome = UNKNOWN if any(fault.outcome == UNKNOWN for fault in faults.values()) else NOT_STORED
    remedy = "Retry when `kerolox cluster status` shows every group at work"
    return Refusal(
        ResponseCode.SERVICE_NOT_AVAILABLE, UNREACHABLE, f"{cause}{named(faults)} ({why})", remedy, outcome
    )


def named(groups: Iterable[str]) -> str:
    names = list(groups)
    return listing(
        names if len(names) <= MAX_NAMED else [*names[:MAX_NAMED], f"{len(names) - MAX_NAMED} more"]
    )
