"""Seeded runs of the Raft core under loss, reordering, slow disks, crashes, wipes and voter changes."""

from collections import Counter
from random import Random

import pytest

from kerolox.replication.controller.raft.core import Effects, Raft
from kerolox.replication.controller.raft.messages import NO_TIP, Vote, VoteReply
from tests.replication.controller.raft.world import Violation, World, extends, require

STEPS = 2500
TICKS_TO_RECOVER = 30


class Run:
    def __init__(self, seed, core=Raft):
        self.random = random = Random(seed)
        self.names = "abcde"[: random.choice((2, 3, 3, 3, 4, 5, 5))]
        self.world = World(self.names, core)
        self.world.found("a", self.names[: random.choice((1, len(self.names), len(self.names)))])
        self.cut = set()
        self.counts = Counter()
        self.loss = random.choice((0, 0.05, 0.3))
        self.reordering = random.choice((0, 0.1, 0.6))
        self.crash_after_vote = random.choice((0, 0.3, 0.7))
        self.weights = {
            self.deliver: 100,
            self.save: random.choice((8, 40)),
            self.tick: random.choice((10, 30)),
            self.write: 10,
            self.change_voters: 5,
            self.restart: 4,
            self.suspect: random.choice((1, 10)),
            self.crash: random.choice((0.2, 1)),
            self.repartition: random.choice((0, 0.5)),
            self.wipe: random.choice((0, 0, 0.2)),
        }

    def storm(self):
        for action in self.random.choices(list(self.weights), list(self.weights.values()), k=STEPS):
            name = self.random.choice(self.names)
            if action in (self.deliver, self.restart) or self.world.raft(name):
                action(name)

    def deliver(self, _):
        flying, random = self.world.in_flight, self.random
        if not flying:
            return
        index = random.randrange(len(flying)) if random.random() < self.reordering else 0
        sender, to, message = flying[index] if random.random() < 0.02 else flying.pop(index)
        if (sender.name, to) in self.cut or random.random() < self.loss:
            return
        self.world.deliver(sender, to, message)
        if isinstance(message, Vote) and self.world.raft(to) and random.random() < self.crash_after_vote:
            # The moment at which a forgotten vote would be cast again.
            if random.random() < 0.8 and self.world.members[to].unsaved:
                self.world.save(to, len(self.world.members[to].unsaved) - 1)
            self.world.crash(to)
            self.world.start(to)
            self.counts["crashes after a vote"] += 1

    def save(self, name):
        if unsaved := self.world.members[name].unsaved:
            self.world.save(name, self.random.randrange(len(unsaved)))

    def tick(self, name):
        self.world.act(name, lambda raft: raft.tick())

    def write(self, name):
        if self.world.raft(name).writable:
            self.world.write(name)

    def change_voters(self, name, *, remove=True):
        raft = self.world.raft(name)
        other = self.world.members[self.random.choice(self.names)].me
        if not raft.writable or other.name == name:
            return
        voters = dict(raft.voters)
        if other.name not in voters and raft.is_current(other):
            voters[other.name] = other.id
        elif other.name in voters and (
            voters[other.name] != other.id or (remove and self.random.random() < 0.3)
        ):
            del voters[other.name]
        else:
            return
        self.world.write(name, voters)
        self.counts["voter changes"] += 1

    def suspect(self, name):
        """A connection may close though its peer lives."""
        other = self.random.choice([each for each in self.names if each != name])
        self.world.act(name, lambda raft: raft.on_peer_lost(other))
        self.world.raft(name).on_peer_found(other)

    def crash(self, name):
        self.world.crash(name, just_after_saving=self.random.random() < 0.3)

    def restart(self, name):
        if not self.world.raft(name):
            self.world.start(name)

    def wipe(self, name):
        self.world.wipe(name)
        self.counts["wipes"] += 1

    def repartition(self, _):
        share = self.random.choice((0, 0.2, 0.5))
        self.cut = {(a, b) for a in self.names for b in self.names if self.random.random() < share}

    def can_recover(self):
        """Wipes may have taken a majority for good, or a crash the founder's unsaved first entry."""
        members = self.world.members.values()
        alive = {member.me for member in members}
        entries = [hard.entry for member in members for hard in (member.disk, *member.unsaved) if hard.entry]
        return entries and all(
            2 * len(alive & entry.state.voters.items()) > len(entry.state.voters) for entry in entries
        )

    def calm(self):
        world = self.world
        for name in self.names:
            self.restart(name)
        for _ in range(TICKS_TO_RECOVER):
            for name in self.random.sample(self.names, len(self.names)):
                self.tick(name)
                self.change_voters(name, remove=False)
            while world.in_flight or any(member.unsaved for member in world.members.values()):
                flying, world.in_flight = world.in_flight, []
                for parcel in flying:
                    world.deliver(*parcel)
                for name in self.names:
                    self.save(name)
        require(sum(world.raft(name).writable for name in self.names) == 1, "no leader emerged")
        for name in self.names:
            require(world.raft(name).committed == world.newest, f"{name} did not converge")
        require(all(extends(world.newest, entry) for entry in world.commits.values()), "a write was lost")


def simulate(seeds):
    counts = Counter()
    for seed in seeds:
        run = Run(seed)
        try:
            run.storm()
            if run.can_recover():
                run.calm()
                counts["recoveries"] += 1
        except Exception as error:
            error.add_note(f"Replay: .venv/bin/python -c 'from {__name__} import *; simulate([{seed}])'")
            raise
        counts += run.counts + Counter(commits=len(run.world.commits))
        counts["terms with a commit"] += len({tip.term for tip in run.world.commits})
    return counts


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 2000), marks=pytest.mark.soak)], ids=str
)
def test_votes_and_commits_survive_every_fault_and_a_leader_returns_afterwards(seeds):
    counts = simulate(seeds)
    for what in ("commits", "terms with a commit", "voter changes", "crashes after a vote"):
        assert counts[what] > len(seeds), counts
    assert counts["wipes"] > len(seeds) / 4
    assert counts["recoveries"] > len(seeds) / 2


@pytest.mark.parametrize("names", ["abc", "abcde"])
@pytest.mark.parametrize(("save_ticks", "delay_ticks"), [(0, 3), (4, 0), (12, 0), (30, 0), (10, 3)])
def test_slow_disks_and_links_delay_an_election_but_do_not_prevent_it(names, save_ticks, delay_ticks):
    for seed in range(20):
        random, world = Random(seed), World(names)
        world.found("a", names)
        flying, saving, killed = [], {}, None
        for now in range(40 + 40 * (save_ticks + delay_ticks)):
            alive = [name for name in random.sample(names, len(names)) if world.raft(name)]
            for name in alive:
                world.act(name, lambda raft: raft.tick())
                if unsaved := world.members[name].unsaved:
                    due, index = saving.setdefault(
                        name, (now + save_ticks * random.uniform(0.7, 1.3), len(unsaved) - 1)
                    )
                    if due <= now:
                        del saving[name]
                        world.save(name, index)
                flying += [(now + delay_ticks, parcel) for parcel in world.in_flight]
                world.in_flight = []
                while flying and flying[0][0] <= now:
                    world.deliver(*flying.pop(0)[1])
            if leader := next((name for name in alive if world.raft(name).writable), None):
                if killed:
                    break
                world.crash(killed := leader)
        else:
            pytest.fail(f"seed {seed} elected no {'second' if killed else 'first'} leader")


class ForgetsItsVote(Raft):
    def __init__(self, me, peers, saved):
        super().__init__(me, peers, saved._replace(voted_for=None))


class VotesBeforeSaving(Raft):
    def step(self, sender, message):
        effects = super().step(sender, message)
        if isinstance(message, Vote) and self.hard.voted_for == sender.id:
            return Effects(effects.persist, [(sender.name, VoteReply(self.hard.term, True))])
        return effects


class VotesForAnOlderEntry(Raft):
    def step(self, sender, message):
        if isinstance(message, Vote):
            message = Vote(message.term, max(message.tip, self.hard.tip))
        return super().step(sender, message)


class CountsAWipedVoter(Raft):
    def _is_majority(self, nodes):
        return 2 * len({name for name, _ in nodes if name in self.voters}) > len(self.voters)


class TakesAnyEntry(Raft):
    def _accept(self, entry, tip, committed):
        if entry is not None:
            self.hard = self.hard._replace(entry=entry)
        super()._accept(entry, tip, committed)


class KeepsTheOldTermOnItsEntry(Raft):
    def _stamp(self, state):
        if state is self.hard.entry.state and self.hard.tip != NO_TIP:
            self.committed = self.hard.entry
        else:
            super()._stamp(state)


@pytest.mark.parametrize(
    "core",
    [
        ForgetsItsVote,
        VotesBeforeSaving,
        VotesForAnOlderEntry,
        CountsAWipedVoter,
        TakesAnyEntry,
        KeepsTheOldTermOnItsEntry,
    ],
)
def test_the_simulation_catches_a_planted_bug(core):
    with pytest.raises(Violation):
        for seed in range(1000):
            Run(seed, core).storm()
