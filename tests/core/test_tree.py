"""The mesh's tree of aggregators."""

from collections import Counter

import pytest

from beer_flwr.core.tree import grow_tree


def named(count):
    return [f"node-{index}" for index in range(count)]


@pytest.mark.parametrize(("nodes", "needed"), [(1, 1), (33, 1), (34, 2), (10_000, 313)])
def test_the_tree_has_every_node_once_and_at_most_32_below_each(nodes, needed):
    names = named(nodes)
    aggregators, parents = grow_tree(names, names[:1], names, {})
    loads = Counter(parents.values())
    assert len(aggregators) == needed and sorted([aggregators[0], *parents]) == sorted(names)
    assert all(min(16, nodes - 1) <= loads[name] <= 32 for name in aggregators)
    assert all(parents[name] in aggregators[:at] for at, name in enumerate(aggregators) if at)


def test_only_the_candidates_aggregate():
    assert grow_tree(named(99), ["node-7"], ["node-7"], {})[0] == ["node-7"]


def test_a_join_or_a_leave_changes_no_other_members_parent():
    names = named(100)
    aggregators, parents = grow_tree(names, names[:1], names, {})
    _, later = grow_tree([*names[:-1], "newcomer"], aggregators, names, parents)
    assert later.pop("newcomer") in aggregators
    assert later == {name: parents[name] for name in names[1:-1]}
