"""The controller with more nodes than voters."""

from collections import Counter

import pytest

from kerolox.replication.controller import voters as voting
from tests.simulation.scale import Cluster, measure, run_quietly


@pytest.mark.parametrize("groups", [5, pytest.param(25, marks=pytest.mark.soak)])
def test_many_groups_elect_only_where_a_master_is_lost(groups):
    """`measure` fails if any group is left without a master, or loses one that lives. Times are simulated."""
    figures = run_quietly(measure, groups)
    assert figures.failover_s < 0.5
    assert figures.zone_failover_s < 2.5


def test_votes_are_spread_over_groups_and_witnesses():
    nodes = {f"{group}{replica}": group for group in "abcd" for replica in "123"} | {"w": None}
    assert voting.first_voters(nodes) == ["a1", "a2", "b1", "b2", "c1", "d1", "w"]
    assert voting.first_voters(dict(list(nodes.items())[:7])) == list(nodes)[:7]


def test_votes_move_to_groups_that_are_added():
    def scenario():
        cluster = Cluster(2)
        cluster.until_all_know_live_masters()
        assert len(cluster.state.voters) == 6
        cluster.add_groups(5)
        cluster.until_all_know_live_masters()
        cluster.run_for(2)
        return Counter(cluster.groups[name] for name in cluster.state.voters), cluster.state

    voters, state = run_quietly(scenario)
    assert list(voters.values()) == [1] * 7
    assert {group.epoch for group in state.groups.values()} == {1}
