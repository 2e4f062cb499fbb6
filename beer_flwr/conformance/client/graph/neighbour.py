"""A neighbour on a graph, which has a public state of its own."""

from beer_flwr.conformance.client.graph.mirror import GraphMirror
from beer_flwr.conformance.client.neighbour import EXAMPLES, SIZE, PlayedNeighbour
from beer_flwr.conformance.client.process import Process
from beer_flwr.core.step import links
from beer_flwr.core.step.closing import Mean
from beer_flwr.core.step.state import Delta, PublicCopy
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel, encode_delta

_WEIGHTS = {"a": 0.3, "b": 0.2, "c": 0.15, "z": 0.1, "Y": 0.12}


class GraphNeighbour(PlayedNeighbour):
    """A neighbour on a graph that the runner plays. Its numbered parcels are its deltas."""

    def __init__(self, process: Process, link: int, mirror: GraphMirror) -> None:
        super().__init__(process, link)
        recipe, model, noise = mirror.recipe, mirror.model, self.noise.vector
        self.entry.weight = _WEIGHTS[self.name]
        if recipe.closes:
            self.entry.kin = self.entry.KIN_CHILD
        self.examples = recipe.weight(self.name, EXAMPLES[self.name])
        h, g = noise(model.x.size), noise(model.x.size * recipe.tracking)
        h[::7] = -0.0  # A sparse payload must turn these into 0.0.
        self.first = PublicCopy(0, h, g, noise(model.buffers.size), self.examples)
        self.publics: dict[int, PublicCopy] = {}
        self.offer: pb.Offer | None = None
        self.subject_offer: pb.Offer | None = None
        self.holds: list[str] = []  # "x" and "frozen", if it has said that it has the subject's
        self.plain = False  # whether it says that it cannot inflate
        self.probed = self.told_size = False
        self.means: dict[int, Mean] = {}  # what it has sent, by era
        self._mirror, self._end = mirror, links.Neighbour(self.entry.weight, self.first)
        self._deltas: dict[int, Delta] = {}

    @property
    def start(self) -> int | None:
        """The round after which the link counts, once both ends have made their offers."""
        if self.offer is None or self.subject_offer is None:
            return None
        return max(self.offer.round, self.subject_offer.round)

    def as_heard(self, round_: int) -> links.Neighbour:
        """What the subject keeps for this link, once it has heard that round."""
        self._end.public = self.publics[round_]
        return self._end

    def sync(self, *, ask: bool) -> pb.Sync:
        return pb.Sync(offer=self.offer, ask=ask, plain=self.plain)

    def parcel(self, number: int, *, tracker: bool = True) -> Parcel:
        """The neighbour's delta of a round. Its checksum shows if the subject decodes exactly."""
        if number not in self._deltas:
            self._deltas[number], self.told_size = self._delta(number, tracker=tracker), True
            self.publics[number] = self.publics[number - 1].snapshot()
            self.publics[number].absorb(self._deltas[number], self._mirror.compressors)
        return encode_delta(self._deltas[number], self.publics[number].checksum())

    def invent(self, number: int) -> Parcel:
        return encode_delta(self._delta(number))

    def _delta(self, round_: int, *, tracker: bool = True) -> Delta:
        mirror, noise = self._mirror, self.noise
        q, q_g = (noise.payload(codec, mirror.model.x.size) for codec in mirror.compressors)
        return Delta(
            round_,
            q,
            q_g if tracker and mirror.recipe.tracking else None,
            noise.vector(mirror.model.buffers.size),
            self.examples,
            SIZE if mirror.recipe.guard else 0,
        )
