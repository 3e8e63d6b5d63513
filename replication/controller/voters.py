"""Who votes when there are many nodes. No I/O, no clock.

Votes are spread over the replica groups, since a group's nodes tend to fail together. A witness counts
as a group of its own, and comes first.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

MAX_VOTERS = 7  # Any three may fail. More would slow every commit and election, for little more safety.

Nodes = Mapping[str, str | None]  # Each node's group.


class Voter(NamedTuple):
    name: str
    id: str


def first_voters(nodes: Nodes) -> list[str]:
    """The founder, which is the first by name, is one of them."""
    voters = [min(nodes)]
    while len(voters) < MAX_VOTERS and (name := next_voter(nodes, voters, nodes)):
        voters.append(name)
    return sorted(voters)


def next_voter(nodes: Nodes, voters: Iterable[str], candidates: Iterable[str]) -> str | None:
    voting = set(voters)
    votes = _votes_by_group(nodes, voting)
    waiting = (name for name in candidates if name not in voting)
    return min(waiting, key=lambda name: (votes[nodes[name]], nodes[name] is not None, name), default=None)


def voter_to_replace(
    nodes: Nodes, voters: Iterable[str], movable: Iterable[str], candidate: str
) -> str | None:
    """A voter whose group has at least two votes more than the candidate's."""
    votes = _votes_by_group(nodes, voters)
    richest = max(movable, key=lambda name: (votes[nodes[name]], name), default=None)
    return richest if richest and votes[nodes[richest]] >= votes[nodes[candidate]] + 2 else None


def _votes_by_group(nodes: Nodes, voters: Iterable[str]) -> Counter[str | None]:
    return Counter(group for name in voters if (group := nodes.get(name)))
