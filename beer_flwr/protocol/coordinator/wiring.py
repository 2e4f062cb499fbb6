"""The links of the next membership: their ids, their spanning tree, and the era that they make."""

from collections.abc import Mapping, Set

from beer_flwr.protocol.graph import Pair, spanning_tree
from beer_flwr.wire import beer_pb2 as pb


def rewire(
    old: pb.Membership,
    new: pb.Membership,
    weights: Mapping[Pair, float],
    to_reopen: Set[int],
) -> None:
    """Gives `new` the links in `weights` that join its members. Unchanged ones keep their ids."""
    before = {member.name: member for member in old.members}
    members = {member.name for member in new.members}
    stayed = {member.name for member in new.members if before.get(member.name) == member}
    wanted = [(a, b, w) for (a, b), w in sorted(weights.items()) if a in members and b in members]
    kept = {
        (link.a, link.b, link.weight): link.id
        for link in old.links
        if link.a in stayed and link.b in stayed and link.id not in to_reopen
    }
    same = old.members == new.members and len(old.links) == len(kept) and [*kept] == wanted
    if same:
        return
    parents = spanning_tree(ends[:2] for ends in wanted) if new.recipe.closes else {}
    del new.links[:]
    for a, b, weight in wanted:
        new.version += (a, b, weight) not in kept
        parent = a if parents.get(b) == a else b if parents.get(a) == b else ""
        new.links.add(
            id=kept.get((a, b, weight), new.version), a=a, b=b, weight=weight, parent=parent
        )
    new.version += 1
    new.era = new.version
