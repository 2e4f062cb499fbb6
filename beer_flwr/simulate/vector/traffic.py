"""Counting bytes by encoding each kind of message once, with the codec of the real nodes."""

from functools import cache

import numpy as np

from beer_flwr.core.layout import Array, Layout, Role
from beer_flwr.core.recipe import Recipe
from beer_flwr.core.step import Compressors, Delta
from beer_flwr.core.topology import Topology
from beer_flwr.protocol.node import CHECKSUM_ROUNDS
from beer_flwr.protocol.relay import EPOCHS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import encode_delta


class Traffic:
    """Each node's bytes so far. The few small messages that open a link are not counted."""

    def __init__(self, recipe: Recipe, layout: Layout, topology: Topology, *, server: bool) -> None:
        self.sent = np.zeros(topology.nodes, np.int64)
        self.received = self.sent.copy()
        self.closing_sent = self.sent.copy()
        self._recipe, self._layout, self._server = recipe, layout, server
        self._compressors = Compressors(recipe, layout)
        edges = np.array(topology.edges, np.intp).reshape(-1, 2)
        self._from, self._to = np.concatenate([edges, edges[:, ::-1]]).T
        self._degrees = np.bincount(self._from, minlength=topology.nodes)
        self._frames = cache(self._encoded_size)
        self._uploads = cache(self._upload_sizes)

    def count(self, round_: int, senders: Array | None = None) -> None:
        """A node that is not among `senders` sends a message without a payload."""
        recipe, size = self._recipe, self._compressors[round_].size
        # A header's length depends on the round only through the length of its varint.
        number = 1 << (round_.bit_length() - 1) // 7 * 7
        if self._server:
            self.sent += self._frames(number, False, size, 0)
            self.received += self._frames(number, False, 4 * self._layout.size(), 0)
        elif round_ < recipe.last_round:  # nobody has a use for the last delta
            tracker = size if recipe.sends_tracker(round_) and round_ > 1 else 0
            header = (number, round_ % CHECKSUM_ROUNDS == 0)
            sent = self._uploads(*header, size, tracker)
            received = self._degrees * self._frames(*header, size, tracker)
            if senders is not None:
                sent = np.where(senders, sent, self._uploads(*header, 0, 0))
                silent = np.bincount(self._to[~senders[self._from]], minlength=len(sent))
                received -= silent * (self._frames(*header, size, 0) - self._frames(*header, 0, 0))
            self.sent += sent
            self.received += received
            if round_ > recipe.rounds:
                self.closing_sent += sent

    def _upload_sizes(self, round_: int, checksum: bool, q_h: int, q_g: int) -> Array:
        degrees, which = np.unique(self._degrees, return_inverse=True)
        sizes = [self._frames(round_, checksum, q_h, q_g, int(degree)) for degree in degrees]
        return np.array(sizes)[which]

    def _encoded_size(self, round_: int, checksum: bool, q_h: int, q_g: int, links: int = 1) -> int:
        buffers = np.zeros(self._layout.size(Role.BUFFER), np.float32)
        delta = Delta(round_, np.zeros(q_h, np.uint8), np.zeros(q_g, np.uint8), buffers)
        total = 0
        for chunk in encode_delta(delta, 0 if checksum else None).chunks(serial=round_):
            chunk.links[:] = [EPOCHS[0]] * links  # the ids of links count up from an epoch
            total += pb.NodeFrame(chunk=chunk).ByteSize()
        return total if links else 0
