"""Raft for one value: pre-vote, check-quorum, and a log that is a single entry. No I/O, no clock.

Each entry holds the whole value, so a follower replaces its entry with any of a higher tip, as if
it had installed a snapshot. The voters are those of a node's newest entry, committed or not.

Invariants:
- No message leaves while the term or the vote is unsaved, and none vouches for an unsaved entry.
- A leader has at most one uncommitted entry, and its first is the old value stamped with its term.
- `committed` never goes back, and is never ahead of this node's disk.

Every call returns Effects. The driver saves `persist`, in order, and reports it with `on_saved`;
it may skip a state that a later one has overtaken. `send` is always safe to transmit at once.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kerolox.replication.controller import timing
from kerolox.replication.controller.raft.messages import (
    Append,
    AppendReply,
    Message,
    PreVote,
    PreVoteReply,
    Relay,
    Resign,
    Vote,
    VoteReply,
)
from kerolox.replication.controller.state import NO_TIP, ClusterState, Entry, HardState, Tip
from kerolox.replication.controller.voters import Voter


class Effects(NamedTuple):
    persist: HardState | None
    send: Sequence[tuple[str, Message]]


@dataclass
class _Follower:
    id: str | None = None
    saved: Tip = NO_TIP
    silent_ticks: int = 0
    entry_sent: bool = False  # In this tick.


class Raft:
    def __init__(self, me: Voter, peers: Iterable[str], saved: HardState) -> None:
        self.me = me
        self.hard = self.saved = self._asked_to_save = saved
        self.leader: str | None = None
        self.committed: Entry | None = None
        self.retired = False  # Set it, and this node never campaigns again.
        self._peers = sorted(peers)
        self._lost: set[str] = set()
        self._committed_unsaved: Entry | None = None
        self._favourite: str | None = None  # The leader, or the candidate that has our vote.
        self._favourite_silent_ticks = 0
        self._pre_votes: set[Voter] | None = None  # While polling, which a candidate may do too.
        self._votes: set[Voter] | None = None  # While a candidate.
        self._followers: dict[str, _Follower] = {}  # While the leader.
        self._saving_ticks = self._last_save_ticks = 0
        self._outbox: dict[tuple[str, type], Message] = {}  # The newest of each type, so it is bounded.
        self._wait_ticks = 1 + self._stagger()  # Until we poll.

    @property
    def voters(self) -> Mapping[str, str]:
        return self.hard.entry.state.voters if self.hard.entry else {}

    @property
    def leading(self) -> bool:
        return self.leader == self.me.name

    @property
    def writable(self) -> bool:
        return self.leading and self.committed is self.hard.entry

    def is_current(self, node: Voter) -> bool:
        """Whether, as far as this leader knows, the node is alive and has saved the newest entry."""
        follower = self._followers.get(node.name)
        return (
            follower is not None
            and (follower.id, follower.saved) == (node.id, self.hard.tip)
            and follower.silent_ticks < timing.QUORUM_TICKS
        )

    def start(self) -> Effects:
        if self._is_majority({self.me}):
            self._campaign()
        return self._effects()

    def found(self, state: ClusterState) -> Effects:
        if self.hard.entry is not None:
            raise RuntimeError("a node that has an entry cannot found a cluster")
        self.hard = self.hard._replace(entry=Entry(Tip(0, 1), state))
        self._campaign()
        return self._effects()

    def write(self, state: ClusterState) -> Effects:
        if not self.writable:
            raise RuntimeError("only a leader whose entry is committed may write")
        if len(state.voters.items() ^ self.voters.items()) > 1:
            raise RuntimeError(f"voters change one at a time, not from {self.voters} to {state.voters}")
        self._stamp(state)
        return self._effects()

    def go_on_alone(self, state: ClusterState) -> Effects:
        """The caller knows that the only other voter has lost its vote, and that we hold every commit."""
        self.hard = self.hard._replace(entry=Entry(Tip(self.hard.tip.term, self.hard.tip.number + 1), state))
        self._campaign()
        return self._effects()

    def set_peers(self, peers: Iterable[str]) -> None:
        """Whom we can talk to. Who votes is for the entry alone to say."""
        self._peers = sorted(peers)
        self._lost &= set(self._peers)
        if self.leading:
            self._followers = {name: self._followers.get(name) or _Follower() for name in self._peers}

    def resign(self) -> Effects:
        if self.leading:
            self._resign()
        return self._effects()

    def tick(self) -> Effects:
        self._saving_ticks += self.saved is not self.hard
        if self.leading:
            self._tick_leader()
        else:
            self._tick_follower()
        return self._effects()

    def step(self, sender: Voter, message: Message) -> Effects:
        if message.term > self.hard.term and not isinstance(message, PreVote):
            self._enter_term(message.term)
        match message:
            case Append():
                self._on_append(sender, message)
            case AppendReply():
                self._on_append_reply(sender, message)
            case PreVote():
                self._on_pre_vote(sender, message)
            case PreVoteReply():
                self._on_pre_vote_reply(sender, message)
            case Vote():
                self._on_vote(sender, message)
            case VoteReply():
                self._on_vote_reply(sender, message)
            case Resign() if message.term == self.hard.term:
                self._lose(sender.name)
            case Relay():
                self._accept(message.entry, message.entry.tip, committed=True)
        return self._effects()

    def on_saved(self, saved: HardState) -> Effects:
        entry_is_new = saved.tip != self.saved.tip
        self.saved = saved
        self._last_save_ticks, self._saving_ticks = self._saving_ticks, 0
        self._publish()
        if entry_is_new and self.leading:
            self._try_commit()
            for name in self._peers:
                self._append(name, with_entry=True)
        elif entry_is_new and self.leader is not None:
            self._acknowledge(self.leader)
        return self._effects()

    def on_peer_lost(self, name: str) -> Effects:
        """Its connections closed, which is as good as a long silence."""
        self._lost.add(name)
        self._lose(name)
        return self._effects()

    def on_peer_found(self, name: str) -> None:
        self._lost.discard(name)

    # Following.

    def _tick_follower(self) -> None:
        if self.saved is not self.hard:
            return  # Our own slow disk is nobody else's fault, and we could not campaign anyway.
        self._favourite_silent_ticks += 1
        self._wait_ticks -= 1
        if self._wait_ticks <= 0:
            self._poll()
        elif self._votes is not None:
            self._ask_voters(Vote(self.hard.term, self.hard.tip))

    def _on_append(self, sender: Voter, append: Append) -> None:
        if append.term == self.hard.term:
            if self.leading:
                raise RuntimeError(f"{sender.name} and {self.me.name} both lead in term {append.term}")
            self.leader, self._votes = sender.name, None
            self._accept(append.entry, append.tip, append.committed)
            self._favour(sender.name)
        self._acknowledge(sender.name)

    def _accept(self, entry: Entry | None, tip: Tip, committed: bool) -> None:
        if entry is not None and tip > self.hard.tip:
            self.hard = self.hard._replace(entry=entry)
        if committed and tip == self.hard.tip:
            self._committed_unsaved = self.hard.entry
            self._publish()

    def _publish(self) -> None:
        if self._committed_unsaved and self._committed_unsaved.tip <= self.saved.tip:
            self.committed, self._committed_unsaved = self._committed_unsaved, None

    def _acknowledge(self, name: str) -> None:
        self._send(name, AppendReply(self.hard.term, self.hard.tip, self.saved.tip))

    def _favour(self, name: str) -> None:
        self._favourite, self._favourite_silent_ticks, self._pre_votes = name, 0, None
        self._wait_ticks = timing.LEADER_SILENCE_TICKS + self._stagger(without=name)

    def _lose(self, name: str) -> None:
        if name == self._favourite:
            self.leader = self._favourite = None
            self._wait_ticks = self._stagger(without=name)
            if self._wait_ticks == 0:
                self._poll()

    def _enter_term(self, term: int) -> None:
        if self.leading:
            self._wait_ticks = 1  # If the new term has no leader, we are its best candidate.
        self.hard = HardState(term, None, self.hard.entry)
        self.leader = self._favourite = self._votes = self._pre_votes = None
        self._followers = {}

    def _stagger(self, without: str | None = None) -> int:
        """Voters campaign in name order, which avoids split votes better than chance does.

        Each fruitless term doubles the gaps, until they outlast however slow the disks and links are.
        """
        fruitless = min(max(0, self.hard.term - self.hard.tip.term - 1), timing.MAX_STAGGER_DOUBLINGS)
        ahead = [name for name in self.voters if name < self.me.name and name != without]
        return (timing.STAGGER_TICKS << fruitless) * sum(name not in self._lost for name in ahead)

    # Voting.

    def _on_pre_vote(self, sender: Voter, request: PreVote) -> None:
        if sender.name == self.leader and request.term >= self.hard.term:
            self.leader = None  # It would not ask if it still led.
        loyal = self.leading or (
            self._favourite not in (None, sender.name) and self._favourite_silent_ticks < timing.LOYALTY_TICKS
        )
        granted = not loyal and request.term >= self.hard.term and request.tip >= self.hard.tip
        self._send(sender.name, PreVoteReply(self.hard.term, request.term, granted))
        if not loyal and request.tip < self.hard.tip and self._votes is None and self._pre_votes is None:
            self._poll()  # It cannot win, so do not wait for its turn to pass.
        if self.committed and request.committed < self.committed.tip >= request.tip:
            self._send(sender.name, Relay(self.committed.tip.term, self.committed))

    def _on_vote(self, sender: Voter, request: Vote) -> None:
        current = request.term == self.hard.term
        if current and self.hard.voted_for is None and self.leader is None and request.tip >= self.hard.tip:
            self.hard = self.hard._replace(voted_for=sender.id)
            self._favour(sender.name)
        elif (
            current and self._votes is not None and (self.hard.tip, sender.name) > (request.tip, self.me.name)
        ):
            self._wait_ticks = 1  # The vote is split, and of us two we retry first.
        self._send(sender.name, VoteReply(self.hard.term, current and self.hard.voted_for == sender.id))

    # Campaigning.

    def _poll(self) -> None:
        self.leader = self._favourite = None
        if self.retired or self.saved is not self.hard or not self._may_stand():
            return
        self._pre_votes = self._pre_votes or {self.me}
        known = self.committed.tip if self.committed else NO_TIP
        self._ask_voters(PreVote(self.hard.term, self.hard.tip, known))
        if self._is_majority(self._pre_votes):
            self._campaign()

    def _may_stand(self) -> bool:
        """A node that holds its own removal may have to commit it: those without it cannot get its vote."""
        entry, directory_id = self.hard.entry, self.me.id.rpartition(".")[0]
        if entry and entry.state.removed.get(self.me.name) == directory_id:
            return self.committed is not entry
        return self.voters.get(self.me.name) == self.me.id

    def _on_pre_vote_reply(self, sender: Voter, reply: PreVoteReply) -> None:
        if self._pre_votes is None or reply.asked_term != self.hard.term:
            return
        (self._pre_votes.add if reply.granted else self._pre_votes.discard)(sender)
        if self._is_majority(self._pre_votes) and not self.retired:
            self._campaign()

    def _campaign(self) -> None:
        self._enter_term(self.hard.term + 1)
        self.hard = self.hard._replace(voted_for=self.me.id)
        self._votes = {self.me}
        self._wait_ticks = timing.CANDIDACY_TICKS + self._stagger()
        self._ask_voters(Vote(self.hard.term, self.hard.tip))
        self._count_votes()

    def _on_vote_reply(self, sender: Voter, reply: VoteReply) -> None:
        if self._votes is not None and reply.granted and reply.term == self.hard.term:
            self._votes.add(sender)
            self._count_votes()

    def _count_votes(self) -> None:
        if self._votes and self._is_majority(self._votes) and self.hard.entry:
            self.leader, self._votes, self._pre_votes = self.me.name, None, None
            self._followers = {name: _Follower() for name in self._peers}
            self._stamp(self.hard.entry.state)
            for name in self._peers:
                self._append(name)

    def _ask_voters(self, request: Message) -> None:
        for name in self._peers:
            if name in self.voters:
                self._send(name, request)

    def _is_majority(self, nodes: Iterable[tuple[str, str | None]]) -> bool:
        voters = self.voters
        return 2 * sum(name in voters and voters[name] == id for name, id in nodes) > len(voters)

    # Leading.

    def _tick_leader(self) -> None:
        heard: list[tuple[str, str | None]] = [self.me]
        for name, follower in self._followers.items():
            follower.silent_ticks += 1
            follower.entry_sent = False
            if follower.silent_ticks < timing.QUORUM_TICKS:
                heard.append((name, follower.id or self.voters.get(name)))
        stalled = self._saving_ticks > max(timing.STALL_TICKS, 2 * self._last_save_ticks)
        if not self._is_majority(heard) or (stalled and len(self.voters) > 1):
            self._resign()
            return
        for name in self._peers:
            self._append(name)

    def _stamp(self, state: ClusterState) -> None:
        self.hard = self.hard._replace(entry=Entry(Tip(self.hard.term, self.hard.tip.number + 1), state))

    def _append(self, name: str, *, with_entry: bool = False) -> None:
        entry = self.saved.entry
        if entry is None or entry.tip.term != self.hard.term:
            self._send(name, Append(self.hard.term, NO_TIP, False))
            return
        self._followers[name].entry_sent |= with_entry
        self._send(
            name, Append(self.hard.term, entry.tip, entry is self.committed, entry if with_entry else None)
        )

    def _on_append_reply(self, sender: Voter, reply: AppendReply) -> None:
        follower = self._followers.get(sender.name)
        if follower is None or reply.term != self.hard.term:
            return
        follower.id, follower.saved, follower.silent_ticks = sender.id, reply.saved, 0
        if self._try_commit():
            for name in self._peers:
                self._append(name)
        if reply.held < self.saved.tip and self.saved.tip.term == self.hard.term and not follower.entry_sent:
            self._append(sender.name, with_entry=True)

    def _try_commit(self) -> bool:
        tip = self.hard.tip
        if self.committed is self.hard.entry or self.saved.tip != tip:
            return False
        holders = [(name, follower.id) for name, follower in self._followers.items() if follower.saved == tip]
        if not self._is_majority([self.me, *holders]):
            return False
        self.committed, self._committed_unsaved = self.hard.entry, None
        return True

    def _resign(self) -> None:
        self.leader, self._followers = None, {}
        self._wait_ticks = timing.STAGGER_TICKS * len(self.voters)  # Last in line.
        for name in self._peers:
            self._send(name, Resign(self.hard.term))

    def _send(self, name: str, message: Message) -> None:
        self._outbox[name, type(message)] = message

    def _effects(self) -> Effects:
        persist = None if self.hard is self._asked_to_save else self.hard
        self._asked_to_save = self.hard
        if (self.hard.term, self.hard.voted_for) != (self.saved.term, self.saved.voted_for):
            return Effects(persist, ())
        outbox, self._outbox = self._outbox, {}
        return Effects(persist, [(name, message) for (name, _), message in outbox.items()])
