"""Raft cores with a network and disks that a test works by hand. Every step checks Raft's invariants.

A value holds the list of all the writes that led to it, so a lost write shows as a broken prefix.
"""

from msgspec.structs import replace

from kerolox.replication.controller.raft import messages
from kerolox.replication.controller.raft.core import Raft
from kerolox.replication.controller.raft.messages import (
    NO_TIP,
    Append,
    AppendReply,
    Vote,
    VoteReply,
)
from kerolox.replication.controller.state import ClusterState, HardState
from kerolox.replication.controller.voters import Voter


class Violation(AssertionError):
    pass


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


def history(entry):
    return entry.state.unknown["history"]


def extends(entry, earlier):
    return history(entry)[: len(history(earlier))] == history(earlier)


class Member:
    def __init__(self, name):
        self.me = Voter(name, f"{name}1")
        self.raft = None
        self.disk = HardState()
        self.unsaved = []
        self.shown = NO_TIP


class World:
    def __init__(self, names, core=Raft, through_codec=False):
        self.members = {name: Member(name) for name in names}
        self.in_flight = []  # (sender, recipient's name, message)
        self.commits = {}
        self._core = core
        self._through_codec = through_codec
        self._leaders = {}
        self._votes = {}
        self._ever_saved = set()
        self._writes = 0
        for name in names:
            self.start(name)

    def raft(self, name):
        return self.members[name].raft

    @property
    def newest(self):
        return self.commits[max(self.commits)]

    def start(self, name):
        member = self.members[name]
        member.raft = self._core(member.me, [peer for peer in self.members if peer != name], member.disk)
        self.act(name, Raft.start)

    def crash(self, name, *, just_after_saving=False):
        member = self.members[name]
        if just_after_saving and member.unsaved:
            member.disk = member.unsaved[0]
            self._ever_saved.add((member.me, member.disk.tip))
        member.raft, member.unsaved = None, []

    def wipe(self, name):
        number = int(self.members[name].me.id[1:]) + 1
        self.members[name] = Member(name)
        self.members[name].me = Voter(name, f"{name}{number}")

    def found(self, name, voters):
        ids = {voter: self.members[voter].me.id for voter in voters}
        state = ClusterState("cluster", 1, 2**20, ids, {}, (), unknown={"history": []})
        self.act(name, lambda raft: raft.found(state))

    def write(self, name, voters=None):
        entry = self.raft(name).hard.entry
        self._writes += 1
        state = replace(
            entry.state,
            voters=entry.state.voters if voters is None else voters,
            unknown={"history": [*history(entry), self._writes]},
        )
        self.act(name, lambda raft: raft.write(state))

    def save(self, name, index=0):
        """Finish a save, skipping those before it as the driver may."""
        member = self.members[name]
        member.disk = member.unsaved[index]
        del member.unsaved[: index + 1]
        self._ever_saved.add((member.me, member.disk.tip))
        self.act(name, lambda raft: raft.on_saved(member.disk))

    def deliver(self, sender, name, message):
        if self._through_codec:
            message = messages.decode(messages.encode(message))
        if self.raft(name):
            self.act(name, lambda raft: raft.step(sender, message))

    def act(self, name, call):
        member = self.members[name]
        effects = call(member.raft)
        if effects.persist:
            member.unsaved.append(effects.persist)
        for to, message in effects.send:
            self._check_message(member, to, message)
            self.in_flight.append((member.me, to, message))
        self._check_leader(member)
        self._check_commit(member)

    def _check_message(self, member, to, message):
        disk, who = member.disk, member.me.id
        require(message.term <= disk.term, f"{who} sent {message} before it saved the term")
        if isinstance(message, Vote) or (isinstance(message, VoteReply) and message.granted):
            choice = member.me.name if isinstance(message, Vote) else to
            first = self._votes.setdefault((who, message.term), choice)
            require(first == choice, f"{who} voted for {first} and {choice} in term {message.term}")
        if isinstance(message, Append):
            require(message.tip <= disk.tip, f"{who} offered {message.tip} before it saved it")
        if isinstance(message, AppendReply):
            require(message.saved <= disk.tip, f"{who} acknowledged {message.saved} before it saved it")

    def _check_leader(self, member):
        raft, who = member.raft, member.me.id
        if not raft.leading:
            return
        first = self._leaders.setdefault(raft.hard.term, who)
        require(first == who, f"{first} and {who} both led in term {raft.hard.term}")
        if earlier := [tip for tip in self.commits if tip.term <= raft.hard.term]:
            require(
                extends(raft.hard.entry, self.commits[max(earlier)]), f"{who} leads without a committed write"
            )
        if raft.writable:
            require(raft.committed.tip.term == raft.hard.term, f"{who} may act before it commits in its term")

    def _check_commit(self, member):
        entry, who = member.raft.committed, member.me.id
        if entry is None:
            return
        require(member.shown <= entry.tip, f"{who} went back from {member.shown} to {entry.tip}")
        member.shown = entry.tip
        if entry.tip in self.commits:
            require(self.commits[entry.tip] == entry, f"two values were committed at {entry.tip}")
            return
        voters = entry.state.voters
        holders = [voter for voter in voters.items() if (voter, entry.tip) in self._ever_saved]
        require(2 * len(holders) > len(voters), f"{who} committed {entry.tip}, which only {holders} saved")
        for other in self.commits.values():
            older, newer = sorted((entry, other), key=lambda each: each.tip)
            require(extends(newer, older), f"{newer.tip} was committed without the writes of {older.tip}")
        self.commits[entry.tip] = entry
