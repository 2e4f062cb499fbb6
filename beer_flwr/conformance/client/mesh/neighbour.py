"""Another member of the mesh, for the length of one era."""

from dataclasses import replace

import numpy as np

from beer_flwr.conformance.client.mesh.mirror import Held, MeshMirror
from beer_flwr.conformance.client.mirror import Delta, applied, checksum, f32
from beer_flwr.conformance.client.neighbour import Neighbour
from beer_flwr.conformance.client.sizes import code_of, norm
from beer_flwr.wire.codec import NOTHING


class Member(Neighbour):
    _mirror: MeshMirror
    held: Held  # from its offer on
    buffer_scale: float = 1

    def invent(self, round_: int, *, tracker: bool = True) -> Delta:
        mirror, delta = self._mirror, super().invent(round_)
        q = applied(mirror.codec, delta.q, np.zeros_like(mirror.x))
        length = code_of(norm(q)) if mirror.recipe.guard else 0
        return replace(delta, b=f32(self.buffer_scale) * delta.b, length=length)

    def pass_round(self, round_: int, weight: float) -> None:
        self._deltas[round_] = Delta(round_, NOTHING, NOTHING, np.zeros(0, f32), weight)

    def _publish(self, delta: Delta) -> Delta:
        """Its checksum shows whether the subject has the right `G`, in every round."""
        mirror = self._mirror
        level = mirror.has_round and delta.round == mirror.round + 1
        return replace(delta, checksum=checksum(mirror.G)) if level else delta
