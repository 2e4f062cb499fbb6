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
from beer_flwr.protocol.keyring import WRAP_BYTES
from beer_flwr.protocol.relay import EPOCHS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import CHECKSUM_ROUNDS, Parcel, encode_delta, encode_mean
from beer_flwr.wire.seal import Key, seal

_REMEMBERED_SIZES = 4096
_ROUND = 128  # a power of two
_ID = EPOCHS[0]  # links and eras count up from an epoch
_KEY = Key()
_UP = 0  # as the number of addresses: a sender leaves out those that it used last, and the serial


class Traffic:
    """Each node's bytes so far. The few small messages that open a graph's link are not counted."""

    def __init__(self, recipe: Recipe, layout: Layout, topology: Topology) -> None:
        self.sent = np.zeros(topology.nodes, np.int64)
        self.received = self.sent.copy()
        self.closing_sent = self.sent.copy()
        self._recipe, self._layout = recipe, layout
        edges = np.array(topology.edges, np.intp).reshape(-1, 2)
        self._from, self._to = np.concatenate([edges, edges[:, ::-1]]).T
        self._degrees = np.bincount(self._from, minlength=topology.nodes)
        self._linked = self._degrees > 0
        self._framing = lru_cache(_REMEMBERED_SIZES)(self._encoded_framing)

    def count_deltas(
        self, round_: int, weights: Array, q: Sequence[int], q_g: Sequence[int] = ()
    ) -> None:
        """Each node sends its neighbours payloads of these sizes."""
        frames = cache(partial(self._frames, round_, round_ % CHECKSUM_ROUNDS == 0))
        deltas = (weights != 1).tolist(), q, q_g or repeat(0)
        self.sent += np.array(list(map(frames, *deltas, repeat(_UP)))) * self._linked
        np.add.at(self.received, self._to, np.array(list(map(frames, *deltas)))[self._from])

    def count_mesh(self, deltas: Sequence[Delta]) -> None:
        checksum = None if deltas[0].round % CHECKSUM_ROUNDS else 0
        parcels = [encode_delta(each, checksum) for each in deltas]
        up, down = (np.array([_framed(p, deltas[0].round, n) for p in parcels]) for n in (_UP, 1))
        self.sent += up * self._linked
        self.received += down.sum() - down

    def count_served(
        self, round_: int, weights: Array, uploads: Sequence[int], download: int
    ) -> None:
        frames = cache(partial(self._frames, round_, False))
        sizes = np.array(
            list(map(frames, (weights != 1).tolist(), uploads, repeat(0), repeat(_UP)))
        )
        self.sent += sizes * (weights > 0)  # a server leaves a node that rests alone
        self.received += frames(False, download, 0) * (weights > 0)

    def count_offers(self, round_: int) -> None:
        """With which the members of a mesh begin and end."""
        offer = pb.Offer(round=round_, digest=hashlib.sha256().digest())
        sync = Parcel.of(pb.Header(sync=pb.Sync(offer=offer), links=[_ID]))
        up, down = _framed(sync, 0, bool(round_)), _framed(sync, round_ + 1, 1)
        if not round_:  # its key goes before the first
            wraps = bytes(WRAP_BYTES * (self.sent.size - 1))
            grant = pb.Grant(revision=1, wraps=wraps, signature=bytes(64))
            size = pb.NodeFrame(chunk=pb.Chunk(links=[_ID], grant=grant)).ByteSize()
            up, down = up + size, down + size
        self.sent += up * self._linked
        np.add.at(self.received, self._to, down)

    def count_mean(self, mean: Mean, sender: int, receivers: list[int]) -> None:
        if receivers:
            parcel, serial = encode_mean(mean, _ID), self._recipe.last_round
            parcel.header.links[:] = [_ID] * len(receivers)
            addresses = len(receivers) if len(receivers) < self._degrees[sender] else _UP
            self.sent[sender] += (size := _framed(parcel, 0, addresses))
            self.closing_sent[sender] += size
            self.received[receivers] += _framed(parcel, serial, 1)

    def _frames(
        self, round_: int, checksum: bool, weighted: bool, q: int, q_g: int, addresses: int = 1
    ) -> int:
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
    for chunk in seal(parcel, _KEY, serial):
        chunk.links[:], chunk.serial = [_ID] * addresses, serial * bool(addresses)
        total += pb.NodeFrame(chunk=chunk).ByteSize()
    return total
