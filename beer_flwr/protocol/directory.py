"""A membership, indexed for a relay's use."""

from collections import defaultdict
from collections.abc import Sequence

from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_layout, decode_recipe
from beer_flwr.wire.parcels import Sizes


class Directory:
    def __init__(self, membership: pb.Membership) -> None:
        self.membership = membership
        self.sizes: Sizes | None = None
        if membership.HasField("recipe"):
            self.sizes = Sizes(decode_layout(membership.layout), decode_recipe(membership.recipe))
        self.ends = {link.id: (link.a, link.b) for link in membership.links}
        self._members = {member.name: member for member in membership.members}
        self.neighbours: dict[str, list[pb.Neighbour]] = defaultdict(list)
        for link in membership.links:
            for name, other in ((link.a, link.b), (link.b, link.a)):
                entry = pb.Neighbour(link=link.id, name=other, weight=link.weight)
                if link.parent:
                    entry.kin = entry.KIN_PARENT if link.parent == other else entry.KIN_CHILD
                self.neighbours[name].append(entry)
        self._everyone = [membership.era] if membership.recipe.mesh else None

    def member(self, name: str, session: int) -> pb.Member | None:
        member = self._members.get(name)
        return member if member and member.session == session else None

    def addressed(self, links: Sequence[int], name: str) -> Sequence[int]:
        """The links that a chunk of `name` is for. On the mesh, the era stands for all of them."""
        return [entry.link for entry in self.neighbours[name]] if links == self._everyone else links

    def far_end(self, link: int, name: str) -> str | None:
        """Where a current link of `name` leads."""
        a, b = self.ends.get(link, (None, None))
        return b if name == a else a if name == b else None

    def view(self, name: str, session: int, checkpoint_rounds: int) -> pb.View:
        """A node learns of its own links alone."""
        membership, member = self.membership, self.member(name, session)
        return pb.View(
            run=membership.run,
            task_digest=membership.task_digest,
            epoch=membership.epoch,
            version=membership.version,
            recipe=membership.recipe if self.sizes else None,
            incarnation=member.incarnation if member else 0,
            seed=bool(member and member.seed),
            neighbours=self.neighbours[name] if member else [],
            paused=membership.paused,
            notice=membership.notices.get(name, ""),
            ended=membership.ended,
            era=membership.era,
            pace=membership.pace,
            checkpoint_rounds=checkpoint_rounds,
        )
