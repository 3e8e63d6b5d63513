import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerolox.replication.controller import GroupState
from kerolox.replication.ha.epochs import Diverged, Epoch, LogShape, Reseed, Resume, plan_alignment
from kerolox.replication.ha.roles import Assignment, ControllerBehind, Role, assignment_for


def shape(epochs, end, start=0):
    return LogShape(start, end, tuple(Epoch(*epoch) for epoch in epochs.items()))


def test_a_slave_truncates_to_the_smaller_end_of_the_newest_shared_epoch():
    master = shape({1: 0, 3: 80}, 200)
    assert plan_alignment(shape({1: 0}, 100), 0, master) == Resume(80)
    assert plan_alignment(shape({1: 0, 2: 50}, 100), 0, master) == Resume(50)
    assert plan_alignment(shape({2: 0}, 100), 0, master) == Resume(0)


def test_a_slave_never_truncates_to_its_own_confirm_offset():
    assert plan_alignment(shape({1: 0}, 100), 40, shape({1: 0, 2: 100}, 100)) == Resume(100)


def test_empty_epochs_are_normal():
    assert plan_alignment(shape({1: 0, 2: 50}, 50), 50, shape({1: 0, 3: 50, 4: 50}, 90)) == Resume(50)


def test_epochs_ahead_of_a_log_do_not_count():
    behind = shape({1: 0, 2: 80}, 60)
    assert behind.last_epoch == 1
    assert behind.with_new_epoch(3) == (Epoch(1, 0), Epoch(3, 60))


def test_a_slave_refuses_a_cut_below_the_confirm_offset_that_it_knows():
    assert plan_alignment(shape({1: 0}, 100), 90, shape({1: 0, 2: 80}, 200)) == Diverged(80)


def test_a_slave_that_is_empty_or_behind_retention_reseeds():
    master = shape({1: 0}, 900, start=512)
    assert plan_alignment(shape({}, 0), 0, master) == Reseed(512)
    assert plan_alignment(shape({1: 0}, 100), 100, master) == Reseed(512)
    assert plan_alignment(shape({1: 0}, 512), 512, master) == Resume(512)


def test_a_slave_that_lost_its_epochs_keeps_what_it_knows_to_be_confirmed():
    assert plan_alignment(shape({}, 100), 70, shape({1: 0, 2: 80}, 200)) == Resume(70)


def test_a_new_master_forgets_the_epochs_that_retention_has_passed():
    assert shape({1: 0, 2: 100, 3: 600}, 900, start=512).with_new_epoch(4) == ((2, 100), (3, 600), (4, 900))


@given(
    st.lists(st.tuples(st.sampled_from(["lead", "copy"]), st.integers(0, 2), st.integers(0, 4)), max_size=40)
)
def test_after_alignment_a_log_is_the_longest_prefix_that_it_shares_with_its_master(steps):
    logs, epochs, master, epoch = (
        [[], [], []],
        [(), (), ()],
        None,
        0,
    )  # A log's item names the epoch that wrote it.
    for action, node, amount in steps:
        own = LogShape(0, len(logs[node]), epochs[node])
        if action == "lead":
            master, epoch = node, epoch + 1
            epochs[node] = own.with_new_epoch(epoch)
            logs[node] += [epoch] * amount
        elif master not in (None, node):
            cut = plan_alignment(own, 0, LogShape(0, len(logs[master]), epochs[master])).offset
            assert logs[node][:cut] == logs[master][:cut]
            assert cut == own.end or logs[node][cut : cut + 1] != logs[master][cut : cut + 1]
            logs[node], epochs[node] = logs[master][: cut + amount], epochs[master]


GROUP = GroupState(
    name="g",
    master="a",
    incarnation="first",
    epoch=5,
    in_sync={"a": "A"},
    version=1,
    min_in_sync=1,
    addresses=(),
)


def test_a_restarted_master_needs_a_new_epoch():
    assert assignment_for(GROUP, "a", "first", 5) == Assignment(Role.MASTER, 5, "a")
    assert assignment_for(GROUP, "a", "second", 5).role is Role.IDLE


def test_a_controller_that_is_behind_the_nodes_epoch_stops_the_node():
    assert assignment_for(GROUP, "b", "any", 5) == Assignment(Role.SLAVE, 5, "a")
    with pytest.raises(ControllerBehind, match="Nothing was cut"):
        assignment_for(GROUP, "b", "any", 6)
