"""The links of the next membership. One keeps its id for as long as it and both its ends stay."""

from collections.abc import Mapping, Set

from beer_flwr.core.tree import grow_tree
from beer_flwr.protocol.graph import Pair, spanning_tree
from beer_flwr.wire import beer_pb2 as pb


def wire_graph(
    old: pb.Membership, new: pb.Membership, weights: Mapping[Pair, float], to_reopen: Set[int]
) -> None:
    """Gives `new` the links in `weights` that join its members, and a new era if they differ."""
    members = {member.name for member in new.members}
    wanted = [(a, b, w) for (a, b), w in sorted(weights.items()) if a in members and b in members]
    standing = (link for link in _standing(old, new) if link.id not in to_reopen)
    kept = {(link.a, link.b, link.weight): link.id for link in standing}
    if old.members == new.members and len(old.links) == len(kept) and [*kept] == wanted:
        return
    parents = spanning_tree(ends[:2] for ends in wanted) if new.recipe.closes else {}
    del new.links[:]
    for a, b, weight in wanted:
        id_ = kept.get((a, b, weight)) or next_id(new)
        parent = a if parents.get(b) == a else b if parents.get(a) == b else ""
        new.links.add(id=id_, a=a, b=b, weight=weight, parent=parent)
    new.era = next_id(new)


def wire_tree(
    old: pb.Membership,
    new: pb.Membership,
    aggregators: list[str],
    fit: list[str],
    to_reopen: Set[int],
) -> list[str]:
    """Links the members of `new` under the first of `aggregators`, with more of those from `fit`.

    It returns all that aggregate. A link's `a` is the parent.
    """
    standing = _standing(old, new)
    members, parents = {each.name for each in new.members}, {each.b: each.a for each in standing}
    aggregators, parents = grow_tree(members, aggregators, fit, parents)
    kept = {(link.a, link.b): link.id for link in standing if link.id not in to_reopen}
    for child, parent in sorted(parents.items()):
        id_ = kept.get((parent, child)) or next_id(new)
        new.links.add(id=id_, a=parent, b=child, parent=parent)
    return aggregators


def next_id(membership: pb.Membership) -> int:
    """A number that the epoch has not seen, for an incarnation, a link, an era or a snapshot."""
    membership.version += 1
    return membership.version


def _standing(old: pb.Membership, new: pb.Membership) -> list[pb.Link]:
    """The links of `old` whose two incarnations are in `new`."""
    before = {member.incarnation for member in old.members}
    stayed = {member.name for member in new.members if member.incarnation in before}
    return [link for link in old.links if link.a in stayed and link.b in stayed]
