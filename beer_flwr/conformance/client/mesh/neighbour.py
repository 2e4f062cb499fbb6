"""Another member of the mesh, for the length of one era."""

from dataclasses import replace

from beer_flwr.conformance.client.mesh.mirror import Held, MeshMirror
from beer_flwr.conformance.client.mirror import Delta, checksum
from beer_flwr.conformance.client.neighbour import Neighbour


class Member(Neighbour):
    _mirror: MeshMirror
    held: Held  # from its offer on

    def _publish(self, delta: Delta) -> Delta:
        """Its checksum shows whether the subject has the right `G`, in every round."""
        mirror = self._mirror
        level = mirror.has_round and delta.round == mirror.round + 1
        return replace(delta, checksum=checksum(mirror.G)) if level else delta
