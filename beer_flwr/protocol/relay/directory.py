"""A membership, indexed for a relay's use."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from beer_flwr.protocol.charter import Roll
from beer_flwr.protocol.connections import NodeConnection
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_layout, decode_recipe
from beer_flwr.wire.parcels import Sizes
from beer_flwr.wire.seal import MOST_SEAL_BYTES

_NAMED_ABSENCES = 8  # A run's last view names so many of the nodes that have missed most rounds.


class Directory:
    """Knows who is at the end of each link, and makes each node's view."""

    def __init__(self, membership: pb.Membership) -> None:
        self.membership = membership
        self.most_bytes = self.most_snapshot_bytes = 0  # The first is of a sealed parcel.
        if membership.HasField("recipe"):
            sizes = Sizes(decode_layout(membership.layout), decode_recipe(membership.recipe))
            self.most_bytes = sizes.most_bytes + MOST_SEAL_BYTES
            self.most_snapshot_bytes = sizes.most_snapshot_bytes
        absences = Counter(membership.absences if membership.ended else {})
        self._absences = dict(absences.most_common(_NAMED_ABSENCES))
        self.ends = {link.id: (link.a, link.b) for link in membership.links}
        self._members = {member.name: member for member in membership.members}
        self.sessions = {member.name: member.session for member in membership.members}
        self.neighbours: dict[str, list[pb.Neighbour]] = defaultdict(list)
        for link in membership.links:
            for name, other in ((link.a, link.b), (link.b, link.a)):
                entry = pb.Neighbour(
                    link=link.id,
                    name=other,
                    weight=link.weight,
                    session=self.sessions[other],
                    aggregates=self._members[other].aggregates,
                )
                if link.parent:
                    entry.kin = entry.KIN_PARENT if link.parent == other else entry.KIN_CHILD
                self.neighbours[name].append(entry)

    def member(self, name: str, session: int) -> pb.Member | None:
        member = self._members.get(name)
        return member if member and member.session == session else None

    def far_end(self, link: int, name: str) -> str | None:
        """The node at the other end of a link of `name`, or None if it has no such link."""
        a, b = self.ends.get(link, (None, None))
        return b if name == a else a if name == b else None

    def introductions(self, node: NodeConnection, roll: Roll) -> Iterator[pb.Introduction]:
        """The proofs and keys that the node's view needs, less those that it has had."""
        entries = self.neighbours[node.name] if self.member(node.name, node.session) else []
        if entries and not node.introduced and not self.membership.recipe.mesh:
            yield pb.Introduction(proof=roll.links_proof(node.name))
        if node.name == self.membership.leader and (node.name, 0) not in node.introduced:
            node.introduced.add((node.name, 0))
            yield pb.Introduction(proof=roll.key_proof(node.name))
        for entry in entries:
            if (entry.name, entry.session) not in node.introduced:
                node.introduced.add((entry.name, entry.session))
                yield pb.Introduction(
                    proof=roll.key_proof(entry.name),
                    session=entry.session,
                    credentials=self._members[entry.name].credentials,
                )

    def view(self, name: str, session: int, plan: pb.Plan) -> pb.View:
        """The membership as one node may see it, with no links but its own."""
        membership, member = self.membership, self.member(name, session)
        orders = membership.evaluations.orders
        return pb.View(
            run=membership.run,
            task_digest=membership.task_digest,
            epoch=membership.epoch,
            version=membership.version,
            recipe=membership.recipe if self.most_bytes else None,
            incarnation=member.incarnation if member else 0,
            seed=bool(member and member.seed),
            reopens=bool(member and member.reopens),
            neighbours=self.neighbours[name] if member else [],
            aggregates=bool(member and member.aggregates),
            leading=membership.leading if member and name == membership.leader else None,
            paused=membership.paused,
            notice=membership.notices.get(name, ""),
            ended=membership.ended,
            era=membership.era,
            pace=membership.pace,
            revision=membership.revision,
            checkpoint_rounds=plan.checkpoint_rounds,
            may_skip_checkpoints=plan.may_skip_checkpoints,
            evaluating=orders if orders.ByteSize() else None,
            absences=self._absences,
        )
