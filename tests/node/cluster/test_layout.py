"""What a wrong or half-written cluster.toml can and cannot do to a running node."""

from dataclasses import replace

from msgspec import structs

from kerolox.node.cluster.layout import Layout
from kerolox.node.config.model import lone_node
from tests.replication.controller.test_decide import cluster


def file(**groups):
    lone = lone_node()
    nodes = {name: replace(lone.nodes["a"], name=name, group=group) for name, group in groups.items()}
    return replace(lone, nodes=nodes)


THREE = file(a="g", b="g", c="g")


def test_a_node_without_the_value_drops_no_peer_and_so_founds_no_cluster_of_its_own():
    layout = Layout(THREE, "a")
    news = layout.on_file(file(a="g"))
    assert layout.linked == THREE.nodes and "until it has joined" in news[-1]
    layout.on_state(cluster("ab", voters="ab"))
    assert list(layout.linked) == ["a", "b"]


def test_a_lost_group_line_neither_lowers_the_minimum_nor_moves_a_replica_that_counts():
    for state in (None, cluster(), cluster("ab"), cluster(voters="")):
        layout = Layout(THREE, "a")
        layout.on_state(state)
        news = layout.on_file(file(a="g", b="g", c=None))
        assert (layout.linked, layout.cluster.required_in_sync("g")) == (THREE.nodes, 2)
        assert "c stays in g" in news[-1]
    layout.on_state(structs.replace(cluster("ab", voters="ab"), removed={"c": "dir-c"}))
    assert layout.linked["c"].group is None


def test_a_witness_may_become_a_replica():
    layout = Layout(file(a="g", b="g", c=None), "a")
    layout.on_state(cluster("ab"))
    assert layout.on_file(THREE) == ["c has changed"] and layout.linked == THREE.nodes
