from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from beer_flwr.core.topology import named_topology
from beer_flwr.protocol.graph import groups, links_among, pair


def planned(name, nodes):
    weights = named_topology(name, nodes).weights
    return {pair(str(a), str(b)): weight for (a, b), weight in weights.items()}


def loads(links):
    total = Counter()
    for ends, weight in links.items():
        total.update(dict.fromkeys(ends, weight))
    return total


@given(
    st.sampled_from(["ring", "star", "grid", "torus", "regular:3", "complete"]),
    st.sets(st.integers(0, 23).map(str), min_size=1),
)
def test_bridges_keep_the_rest_connected_and_no_node_heavier(name, present):
    plan = planned(name, 24)
    links = links_among(present, plan, bridge=True)
    assert groups(present, links) == [present]
    assert all(links[ends] == weight for ends, weight in plan.items() if set(ends) <= present)
    assert all(load <= loads(plan)[node] + 1e-12 for node, load in loads(links).items())


def test_a_gap_is_bridged_in_proportion_to_the_freed_weights():
    plan = {("a", "x"): 0.1, ("b", "x"): 0.2, ("x", "y"): 0.3, ("c", "y"): 0.2}
    assert links_among({"a", "b", "c"}, plan, bridge=True) == pytest.approx(
        {("a", "b"): 0.04, ("a", "c"): 0.04, ("b", "c"): 0.08}
    )


def test_a_large_hubs_leaves_get_few_links_each():
    leaves = {str(i) for i in range(1, 300)}
    links = links_among(leaves, planned("star", 300), bridge=True)
    assert max(Counter(node for ends in links for node in ends).values()) <= 8
