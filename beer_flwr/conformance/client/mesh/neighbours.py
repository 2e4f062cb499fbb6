"""The subject's neighbours in the mesh's tree."""

from dataclasses import replace

from beer_flwr.conformance.client.mesh.mirror import MeshMirror
from beer_flwr.conformance.client.neighbour import EXAMPLES, SIZE, Noise, PlayedNeighbour
from beer_flwr.conformance.client.process import Process
from beer_flwr.core.step.aggregation import Input
from beer_flwr.core.step.clipping import Typical
from beer_flwr.core.step.decision import Proposal
from beer_flwr.core.step.mesh import Sum
from beer_flwr.core.step.state import Delta
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel, encode_delta, encode_sum


def noisy_sum(noise: Noise, mirror: MeshMirror, weight: float) -> Sum:
    """A sum for the next round. Odd rounds have two payloads, and every third has no buffers."""
    round_, model = mirror.round + 1, mirror.model
    count = (1 + round_ % 2) * bool(weight)
    payloads = tuple(noise.payload(mirror.common.codec, model.x.size, weight) for _ in range(count))
    buffers = noise.vector(model.buffers.size * bool(round_ % 3 and weight))
    typical = Typical(SIZE, SIZE, mirror.weight) if mirror.recipe.guard else Typical()
    return Sum(round_, payloads, weight, buffers, weight * bool(buffers.size), typical, Proposal())


class PlayedParent(PlayedNeighbour):
    """The subject's aggregator, as the runner plays it.

    Its numbered parcels are the receipts for the subject's inputs, which count from 1.
    """

    def __init__(self, process: Process, link: int, receipts: list[pb.Receipt]) -> None:
        """`receipts` has one for each of the subject's inputs, whether or not it has been sent."""
        super().__init__(process, link)
        self.entry.kin, self.entry.aggregates = self.entry.KIN_PARENT, True
        self.receipts, self.has_synced = receipts, False
        self.supplied = self.held = 0  # `held` is the last input that has come along this link.

    def sync(self, *, ask: bool) -> pb.Sync:
        self.has_synced = True
        return pb.Sync(ask=ask, holds=self.receipts[-1].serial if self.held > self.supplied else 0)

    def parcel(self, number: int) -> Parcel:
        return Parcel.of(pb.Header(receipt=self.receipts[number - 1]))

    def invent(self, number: int) -> Parcel:
        parcel = self.parcel(number)
        parcel.header.receipt.kept = 0.25
        return parcel


class PlayedChild(PlayedNeighbour):
    """A node below the subject. Its numbered parcels are deltas, or sums if it aggregates."""

    def __init__(self, process: Process, link: int, mirror: MeshMirror) -> None:
        super().__init__(process, link)
        self.entry.kin, self._mirror = self.entry.KIN_CHILD, mirror
        self.entry.aggregates = self.name == "c"
        self.examples = mirror.recipe.weight(self.name, EXAMPLES[self.name])
        self.scale = self.buffer_scale = 1.0
        self.proposal, self.is_slow = Proposal(), False
        self.inputs: dict[int, Input] = {}
        self.receipts: dict[int, pb.Receipt] = {}  # that it has had, by their serials
        self.supplied = self.summed = 0
        self.kept = self.weight = 0.0  # of the last input that has been summed

    def sync(self, *, ask: bool) -> pb.Sync:
        return pb.Sync(ask=ask)

    def parcel(self, number: int) -> Parcel:
        if number not in self.inputs:
            self.inputs[number] = self._input()
        return self._encoded(self.inputs[number], number)

    def invent(self, number: int) -> Parcel:
        return self._encoded(self._input(), number)

    def _input(self) -> Input:
        mirror, noise, weight = self._mirror, self.noise, self.examples
        if self.entry.aggregates:
            return replace(noisy_sum(noise, mirror, 3 * weight), proposal=self.proposal)
        if not weight:
            return Delta.passing(mirror.round + 1)
        return Delta(
            mirror.round + 1,
            noise.payload(mirror.common.codec, mirror.model.x.size, self.scale * weight),
            None,
            noise.vector(mirror.model.buffers.size, self.buffer_scale),
            weight,
            SIZE if mirror.recipe.guard else 0,
            proposal=self.proposal,
        )

    def _encoded(self, input_: Input, serial: int) -> Parcel:
        if isinstance(input_, Sum):
            return encode_sum(input_, serial)
        parcel = encode_delta(input_)
        parcel.header.delta.MergeFrom(pb.Delta(serial=serial, slow=self.is_slow))
        return parcel
