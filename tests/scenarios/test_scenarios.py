"""Raft's elections and repairs as scripts. `pytest tests/scenarios --rewrite` replaces their expected output.

A line that starts with `>` is a command: a method of `Stage`, and its arguments. Indented lines
are its output. Messages and saves settle after each command, but for those that it holds back.
"""

from pathlib import Path

import pytest
from msgspec.structs import asdict

from kerolox.replication.controller.raft.messages import Relay
from kerolox.replication.controller.state import Tip
from tests.replication.controller.raft.world import World, history


def show_tip(tip):
    return f"{tip.term}.{tip.number}"


def show_message(message):
    words = [type(message).__name__]
    for name, value in asdict(message).items():
        if name == "entry":
            words += ["+entry"] * (value is not None)
        elif isinstance(value, bool):
            words.append(name if value else f"not-{name}")
        else:
            words.append(f"{name}={show_tip(value) if isinstance(value, Tip) else value}")
    return " ".join(words)


class Stage:
    def __init__(self):
        self.lines = []
        self._cut = set()
        self._stalled = set()
        self._frozen = set()
        self._roles = {}
        self._tracing = False

    def nodes(self, *names):
        self.world = World(names, through_codec=True)

    def found(self, founder, *others):
        self.world.found(founder, (founder, *others))

    def trace(self, switch):
        self._tracing = switch == "on"

    def tick(self, count, *names):
        for number in range(1, int(count) + 1):
            before = len(self.lines)
            for name in names or self._awake():
                self.world.act(name, lambda raft: raft.tick())
            self.settle()
            if len(self.lines) > before:
                self.lines.insert(before, f"tick {number}:")

    def write(self, name):
        self.world.write(name)

    def add(self, leader, name):
        self.world.write(leader, {**self.world.raft(leader).voters, name: self.world.members[name].me.id})

    def remove(self, leader, name):
        self.world.write(leader, {n: id for n, id in self.world.raft(leader).voters.items() if n != name})

    def retire(self, name):
        self.world.raft(name).retired = True
        self.world.act(name, lambda raft: raft.resign())

    def kill(self, name):
        """Its peers see its connections close."""
        self.world.crash(name)
        self._roles.pop(name, None)
        for other in self._awake():
            self.world.act(other, lambda raft: raft.on_peer_lost(name))

    def wipe(self, name):
        self.world.wipe(name)

    def start(self, name):
        self.world.start(name)
        for other in self._awake():
            self.world.raft(other).on_peer_found(name)

    def freeze(self, name):
        self._frozen.add(name)

    def stall(self, *names):
        """Their disks."""
        self._stalled |= set(names)

    def unstall(self, *names):
        self._stalled -= set(names)

    def cut(self, *directions):
        """Each is two names, as in `ab` for what a sends to b."""
        self._cut |= set(directions)

    def heal(self):
        self._cut, self._frozen = set(), set()

    def status(self):
        for name, member in self.world.members.items():
            if not (raft := member.raft):
                self.lines.append(f"{name}: down")
                continue
            known = raft.committed
            self.lines.append(
                f"{name}: term={raft.hard.term} vote={raft.hard.voted_for} leader={raft.leader} "
                f"saved={show_tip(member.disk.tip)} voters={','.join(sorted(raft.voters.values()))} "
                + (f"committed={show_tip(known.tip)} writes={history(known)}" if known else "committed=?")
            )

    def settle(self):
        world = self.world
        while True:
            self._note_roles()
            saving = [n for n in self._awake() if world.members[n].unsaved and n not in self._stalled]
            if world.in_flight:
                self._deliver(*world.in_flight.pop(0))
            elif saving:
                self._save(saving[0])
            else:
                return

    def _deliver(self, sender, to, message):
        if sender.name + to in self._cut or to not in self._awake():
            return
        if self._tracing or isinstance(message, Relay):
            self.lines.append(f"{sender.name} -> {to}  {show_message(message)}")
        self.world.deliver(sender, to, message)

    def _save(self, name):
        unsaved = self.world.members[name].unsaved
        if self._tracing:
            hard = unsaved[-1]
            self.lines.append(
                f"{name} saves term={hard.term} vote={hard.voted_for} entry={show_tip(hard.tip)}"
            )
        self.world.save(name, len(unsaved) - 1)

    def _note_roles(self):
        for name in self._awake():
            raft = self.world.raft(name)
            role = f"leads in term {raft.hard.term}" if raft.leading else None
            if role != self._roles.get(name):
                self.lines.append(f"* {name} {role or 'no longer leads'}")
            self._roles[name] = role

    def _awake(self):
        return [name for name in self.world.members if self.world.raft(name) and name not in self._frozen]


def play(script):
    stage, transcript = Stage(), []
    for line in script.splitlines():
        if not line.startswith(" "):
            transcript.append(line)
        if line.startswith(">"):
            command, *arguments = line[1:].split()
            getattr(stage, command)(*arguments)
            stage.settle()
            transcript += [f"    {output}" for output in stage.lines]
            stage.lines.clear()
    return "\n".join(transcript) + "\n"


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*.txt")), ids=lambda path: path.stem)
def test_scenario(path, request):
    transcript = play(path.read_text())
    if request.config.getoption("--rewrite", default=False):
        path.write_text(transcript)
    assert transcript == path.read_text()
