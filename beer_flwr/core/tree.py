"""The shape of the mesh's tree of aggregators, as members come and go."""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

MOST_CHILDREN = 32  # of an aggregator


def grow_tree(
    members: Collection[str],
    aggregators: Sequence[str],
    candidates: Sequence[str],
    parents: Mapping[str, str],
) -> tuple[list[str], dict[str, str]]:
    """The aggregators, of which the first is the leader, and every other member's parent.

    The best `candidates` are added while there are too few aggregators. A member keeps its parent
    for as long as that aggregates, so a join or a leave touches one branch.
    """
    needed = math.ceil((len(members) - 1) / MOST_CHILDREN)
    chosen = [*dict.fromkeys([*aggregators, *candidates])][: max(needed, len(aggregators))]
    leader, aggregating = chosen[0], set(chosen)
    parents = {
        child: parent
        for child, parent in parents.items()
        if child in members and parent in aggregating and child != leader
    }
    loads = Counter(parents.values())

    def is_rooted(name: str) -> bool:
        while name in parents:
            name = parents[name]
        return name == leader

    for name in (each for each in chosen[1:] if each not in parents):
        rooted = [each for each in chosen if is_rooted(each)]
        parents[name] = min(rooted, key=lambda each: max(loads[each], MOST_CHILDREN - 1))
        loads[parents[name]] += 1
    # Spread evenly, each aggregator has enough deltas for its guard to compare.
    lightest = sorted((loads[name], name) for name in chosen)
    for name in sorted(set(members) - parents.keys() - {leader}):
        load, parents[name] = lightest[0]
        heapq.heapreplace(lightest, (load + 1, parents[name]))
    return chosen, parents
