"""Counting bytes with the codec of the real nodes. It packs each payload, and frames each size."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial

import numpy as np

from beer_flwr.core.compressors import Payload
from beer_flwr.core.layout import Array, Layout, Role
from beer_flwr.core.recipe import Recipe
from beer_flwr.core.step import Compressors, Delta
from beer_flwr.core.topology import Topology
from beer_flwr.protocol.node import CHECKSUM_ROUNDS
from beer_flwr.protocol.relay import EPOCHS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.packing import may_pack, pack
from beer_flwr.wire.parcels import encode_delta

_REMEMBERED_SIZES = 4096
_ROUND = 128  # a power of two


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
        self._degrees = np.bincount(self._from, minlength=topology.nodes).tolist()
        self._framing = lru_cache(_REMEMBERED_SIZES)(self._encoded_framing)

    def count(self, round_: int, payloads: Sequence[Payload], senders: Array | None) -> None:
        """A node that is not among `senders` sends a message without a payload."""
        if round_ == self._recipe.last_round and not self._server:
            return  # nobody has a use for the last delta
        sizes = np.zeros((2, len(self.sent)), np.int64)
        compressor = self._compressors[round_]
        for own, rows in zip(sizes, payloads, strict=False):
            own[:] = compressor.size
            if may_pack(compressor):
                own[:] = [pack(row, compressor).size for row in rows]
        if senders is not None:
            sizes *= senders
        # A header's length depends on the round only through the length of its varint.
        number = 1 << (round_.bit_length() - 1) // 7 * 7
        checksum = round_ % CHECKSUM_ROUNDS == 0 and not self._server
        frames = cache(partial(self._frames, number, checksum))  # many nodes send the same sizes
        q_h, q_g = sizes.tolist()
        delivered = np.array(list(map(frames, q_h, q_g)))
        if self._server:
            self.sent += delivered
            self.received += frames(4 * self._layout.size(), 0)
            return
        sent = np.array(list(map(frames, q_h, q_g, self._degrees)))
        self.sent += sent
        np.add.at(self.received, self._to, delivered[self._from])
        if round_ > self._recipe.rounds:
            self.closing_sent += sent

    def _frames(self, round_: int, checksum: bool, q_h: int, q_g: int, links: int = 1) -> int:
        if not links:
            return 0
        # Framing grows in rare steps. If it is the same for round sizes on both sides, that is it.
        framing = self._framing(round_, checksum, q_h & -_ROUND, q_g & -_ROUND, links)
        if framing != self._framing(round_, checksum, -(-q_h & -_ROUND), -(-q_g & -_ROUND), links):
            framing = self._framing(round_, checksum, q_h, q_g, links)
        return q_h + q_g + framing

    def _encoded_framing(self, round_: int, checksum: bool, q_h: int, q_g: int, links: int) -> int:
        """All that a delta's frames hold besides the two payloads."""
        buffers = np.zeros(self._layout.size(Role.BUFFER), np.float32)
        delta = Delta(round_, np.zeros(q_h, np.uint8), np.zeros(q_g, np.uint8), buffers)
        total = 0
        for chunk in encode_delta(delta, 0 if checksum else None).chunks(serial=round_):
            chunk.links[:] = [EPOCHS[0]] * links  # the ids of links count up from an epoch
            total += pb.NodeFrame(chunk=chunk).ByteSize()
        return total - q_h - q_g
