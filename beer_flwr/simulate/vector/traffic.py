"""Counting bytes in the frames of the real nodes."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import repeat

import numpy as np

from beer_flwr.core.layout import Array, Layout, Role
from beer_flwr.core.step.closing import Mean
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.state import Delta
from beer_flwr.core.topology import Topology
from beer_flwr.protocol.relay import EPOCHS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import CHECKSUM_ROUNDS, Parcel, encode_delta, encode_mean

_REMEMBERED_SIZES = 4096
_ROUND = 128  # a power of two
_ID = EPOCHS[0]  # links and eras count up from an epoch


class Traffic:
    """Each node's bytes so far. The few small messages that open a graph's link are not counted."""

    def __init__(self, recipe: Recipe, layout: Layout, topology: Topology) -> None:
        self.sent = np.zeros(topology.nodes, np.int64)
        self.received = self.sent.copy()
        self.closing_sent = self.sent.copy()
        self._recipe, self._layout = recipe, layout
        edges = np.array(topology.edges, np.intp).reshape(-1, 2)
        self._from, self._to = np.concatenate([edges, edges[:, ::-1]]).T
        self._addresses = np.bincount(self._from, minlength=topology.nodes).tolist()
        self._framing = lru_cache(_REMEMBERED_SIZES)(self._encoded_framing)

    def count_deltas(
        self, round_: int, weights: Array, q: Sequence[int], q_g: Sequence[int] = ()
    ) -> None:
        """Each node sends its neighbours payloads of these sizes."""
        frames = cache(partial(self._frames, round_, round_ % CHECKSUM_ROUNDS == 0))
        deltas = (weights != 1).tolist(), q, q_g or repeat(0)
        self.sent += np.array(list(map(frames, *deltas, self._addresses)))
        np.add.at(self.received, self._to, np.array(list(map(frames, *deltas)))[self._from])

    def count_mesh(self, deltas: Sequence[Delta]) -> None:
        checksum = None if deltas[0].round % CHECKSUM_ROUNDS else 0
        sizes = np.array([_framed(encode_delta(each, checksum), each.round, 1) for each in deltas])
        self.sent += sizes * (len(deltas) > 1)
        self.received += sizes.sum() - sizes

    def count_served(
        self, round_: int, weights: Array, uploads: Sequence[int], download: int
    ) -> None:
        frames = cache(partial(self._frames, round_, False))
        sizes = np.array(list(map(frames, (weights != 1).tolist(), uploads, repeat(0))))
        self.sent += sizes * (weights > 0)  # a server leaves a node that rests alone
        self.received += frames(False, download, 0) * (weights > 0)

    def count_offers(self, round_: int) -> None:
        """With which the members of a mesh begin and end."""
        offer = pb.Offer(round=round_, digest=hashlib.sha256().digest())
        size = _framed(Parcel.of(pb.Header(sync=pb.Sync(offer=offer))), round_ + 1, 1)
        self.sent += size * np.minimum(self._addresses, 1)
        np.add.at(self.received, self._to, size)

    def count_mean(self, mean: Mean, sender: int, receivers: list[int]) -> None:
        if receivers:
            parcel, serial = encode_mean(mean, _ID), self._recipe.last_round
            self.sent[sender] += (size := _framed(parcel, serial, len(receivers)))
            self.closing_sent[sender] += size
            self.received[receivers] += _framed(parcel, serial, 1)

    def _frames(
        self, round_: int, checksum: bool, weighted: bool, q: int, q_g: int, addresses: int = 1
    ) -> int:
        if not addresses:
            return 0
        # A header's length depends on the round only through the length of its varint.
        number = 1 << (round_.bit_length() - 1) // 7 * 7
        framing = partial(self._framing, number, checksum, weighted, addresses)
        # Framing grows in rare steps. If it is the same for round sizes on both sides, that is it.
        below, above = (
            framing(q & -_ROUND, q_g & -_ROUND),
            framing(-(-q & -_ROUND), -(-q_g & -_ROUND)),
        )
        return q + q_g + (below if below == above else framing(q, q_g))

    def _encoded_framing(
        self, round_: int, checksum: bool, weighted: bool, addresses: int, q: int, q_g: int
    ) -> int:
        """All that a delta's frames hold besides the two payloads."""
        buffers = np.zeros(self._layout.size(Role.BUFFER), np.float32)
        delta = Delta(round_, np.zeros(q, np.uint8), np.zeros(q_g, np.uint8), buffers, 1 + weighted)
        delta = replace(delta, size=float(bool(self._recipe.guard)))  # any size takes as many bytes
        return _framed(encode_delta(delta, 0 if checksum else None), round_, addresses) - q - q_g


def _framed(parcel: Parcel, serial: int, addresses: int) -> int:
    total = 0
    for chunk in parcel.chunks(serial):
        chunk.links[:] = [_ID] * addresses
        total += pb.NodeFrame(chunk=chunk).ByteSize()
    return total
