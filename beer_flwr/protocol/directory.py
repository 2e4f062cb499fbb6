"""A membership, indexed for a relay's use."""

from collections import defaultdict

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
            self.neighbours[link.a].append(
                pb.Neighbour(link=link.id, name=link.b, weight=link.weight)
            )
            self.neighbours[link.b].append(
                pb.Neighbour(link=link.id, name=link.a, weight=link.weight)
            )

    def member(self, name: str, session: int) -> pb.Member | None:
        member = self._members.get(name)
        return member if member and member.session == session else None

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
            mean_examples=membership.mean_examples,
            checkpoint_rounds=checkpoint_rounds,
        )
