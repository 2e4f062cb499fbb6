"""Counts the bytes that real nodes would move, by encoding and sealing the same frames."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import repeat

import numpy as np

from beer_flwr.core.layout import Array, Layout, Role
from beer_flwr.core.step.closing import Mean
from beer_flwr.core.step.mesh import Sum
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.state import Delta
from beer_flwr.core.topology import Topology
from beer_flwr.protocol.keyring import WRAP_BYTES
from beer_flwr.protocol.log.store import outweighs_a_snapshot
from beer_flwr.protocol.relay.relay import EPOCHS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import pieces
from beer_flwr.wire.codec import encode_recipe
from beer_flwr.wire.parcels import CHECKSUM_ROUNDS, Parcel, encode_delta, encode_mean, encode_sum
from beer_flwr.wire.seal import Key, seal

_REMEMBERED_SIZES = 4096
_ID = EPOCHS[0]  # Links and terms count up from an epoch.
_KEY = Key()
_HASH, _SIGNATURE = bytes(32), bytes(64)
_CHARTER_BYTES, _ENTRY_BYTES = 300, 45  # These are typical. They depend on the settings and names.
# How many links a frame names. A sender leaves out those that it used last, and a relay adds one.
_UP, _DOWN = 0, 1


class TrafficCounter:
    """Each node's bytes so far. The few small messages that open a graph's link are not counted."""

    def __init__(self, recipe: Recipe, layout: Layout, topology: Topology) -> None:
        self.sent, self.received, self.closing_sent = np.zeros((3, topology.nodes), np.int64)
        self.aggregates = np.zeros(topology.nodes, bool)
        self._recipe, self._layout = recipe, layout
        self._parents = np.full(topology.nodes, -1)
        self._logged = 0  # The bytes of the entries since the last snapshot.
        edges = np.array(() if recipe.mesh else topology.edges, np.intp).reshape(-1, 2)
        self._from, self._to = np.concatenate([edges, edges[:, ::-1]]).T
        self._degrees = np.bincount(self._from, minlength=topology.nodes)
        self._delta_bytes = lru_cache(_REMEMBERED_SIZES)(self._encoded_delta_bytes)

    def of_a_member(self) -> tuple[float, float]:
        """The mean bytes sent and received of the nodes that do not aggregate, if there are any."""
        ordinary = ~self.aggregates | self.aggregates.all()
        return float(self.sent[ordinary].mean()), float(self.received[ordinary].mean())

    def count_deltas(
        self, round_: int, weights: Array, q: Sequence[int], q_g: Sequence[int] = ()
    ) -> None:
        """Counts a graph's round, where each node sends its neighbours payloads of these sizes."""
        size = partial(self._delta_bytes, _as_long(round_), round_ % CHECKSUM_ROUNDS == 0)
        deltas = (weights != 1).tolist(), q, q_g or repeat(0)
        up, down = (np.array([*map(size, repeat(way), *deltas)]) for way in (_UP, _DOWN))
        self.sent += up * (self._degrees > 0)
        np.add.at(self.received, self._to, down[self._from])

    def open_log(self, parents: Array) -> None:
        """Counts the opening of the mesh's log and of its links. The leader's parent is -1."""
        self._parents = parents
        self.aggregates[parents[parents >= 0]] = self.aggregates[parents < 0] = True
        sync = _framed(Parcel.of(pb.Header(sync=pb.Sync(ask=True), links=[_ID])), 1, _DOWN)
        grant = pb.Grant(revision=1, wraps=bytes(WRAP_BYTES), signature=_SIGNATURE)
        greeting = sync + pb.NodeFrame(chunk=pb.Chunk(links=[_ID], grant=grant)).ByteSize()
        self._count_tree(np.full(parents.size, greeting), 0, greeting)
        path = [_HASH] * (parents.size - 1).bit_length()
        opening = pb.Opening(
            term=1 << 32,
            previous=_HASH,
            plan=pb.SignedPlan(charter=bytes(_CHARTER_BYTES), signature=_SIGNATURE),
            proof=pb.Proof(entry=bytes(_ENTRY_BYTES), path=path),
            recipe=encode_recipe(self._recipe),
            salt=bytes(16),
        )
        self._count_entry(pb.LogEntry(opening=opening, digest=_HASH))

    def count_mesh(self, handed: Sequence[Delta | Sum], total: Sum) -> None:
        """Counts a round on the mesh: what each node hands its parent, and the log's `total`."""
        round_ = total.round
        parcels = (
            encode_sum(each, round_) if isinstance(each, Sum) else _numbered(each)
            for each in handed
        )
        up = np.array([_framed(parcel, round_, _UP) for parcel in parcels])
        receipt = Parcel.of(pb.Header(receipt=pb.Receipt(serial=round_), links=[_ID]))
        down = _framed(receipt, round_, _DOWN)
        self._count_tree(up, down - _framed(receipt, round_, _UP), down)
        sealed = b"".join(chunk.data for chunk in seal(encode_sum(total), _KEY, 0))
        self._count_entry(pb.LogEntry(round=round_, follows=bytes(4), sealed=sealed))
        if round_ == self._recipe.rounds:
            self._count_entry(pb.LogEntry(round=round_, follows=bytes(4), digest=_HASH))
        elif outweighs_a_snapshot(self._logged, model := 4 * self._layout.size()):
            self._logged = 0
            self.sent[self._parents < 0] += 2 * model  # A snapshot has `x` and `G`.

    def count_served(
        self, round_: int, weights: Array, uploads: Sequence[int], download: int
    ) -> None:
        """Counts a round with a server: one payload each way for every node that trains."""
        size = partial(self._delta_bytes, _as_long(round_), False)
        up = np.array([*map(size, repeat(_UP), (weights != 1).tolist(), uploads, repeat(0))])
        self.sent += up * (weights > 0)
        self.received += size(_DOWN, False, download, 0) * (weights > 0)

    def count_mean(self, mean: Mean, sender: int, receivers: list[int]) -> None:
        """Counts a message of closing, with the mean of some models."""
        if receivers:
            parcel, serial = encode_mean(mean, _ID), self._recipe.last_round
            parcel.header.links[:] = [_ID] * len(receivers)
            addresses = len(receivers) if len(receivers) < self._degrees[sender] else _UP
            self.sent[sender] += (size := _framed(parcel, 0, addresses))
            self.closing_sent[sender] += size
            self.received[receivers] += _framed(parcel, serial, _DOWN)

    def _count_tree(self, up: Array, address: int, down: int) -> None:
        """Counts each child's `up` bytes, which arrive with an `address`, and its `down` bytes."""
        children = np.flatnonzero(self._parents >= 0)
        self.sent[children] += up[children]
        self.received[children] += down
        np.add.at(self.received, self._parents[children], up[children] + address)
        np.add.at(self.sent, self._parents[children], down)

    def _count_entry(self, entry: pb.LogEntry) -> None:
        """The leader sends it, and every node gets it from its relay, the leader too."""
        signed = np.frombuffer(entry.SerializeToString() + _SIGNATURE, np.uint8)
        chunks = (
            pb.Chunk(offset=at, size=size, data=bytes(data)) for at, size, data in pieces([signed])
        )
        size = sum(pb.NodeFrame(log=pb.LogFrame(entry=chunk)).ByteSize() for chunk in chunks)
        self.sent[self._parents < 0] += size
        self.received += size
        self._logged += size

    def _encoded_delta_bytes(
        self, round_: int, checksum: bool, addresses: int, weighted: bool, q: int, q_g: int
    ) -> int:
        """The frames of a graph's delta whose payloads have `q` and `q_g` bytes."""
        buffers = np.zeros(self._layout.size(Role.BUFFER), np.float32)
        payloads = np.zeros(q, np.uint8), np.zeros(q_g, np.uint8)
        delta = Delta(round_, *payloads, buffers, 1 + weighted, float(bool(self._recipe.guard)))
        return _framed(encode_delta(delta, 0 if checksum else None), round_, addresses)


def _as_long(round_: int) -> int:
    """The least number whose varint is as long, so that many rounds share a remembered size."""
    return 1 << (round_.bit_length() - 1) // 7 * 7


def _numbered(delta: Delta) -> Parcel:
    parcel = encode_delta(delta)
    parcel.header.delta.serial = delta.round
    return parcel


def _framed(parcel: Parcel, serial: int, addresses: int) -> int:
    """The bytes of a parcel's sealed frames, each of which names so many links."""
    total = 0
    for chunk in seal(parcel, _KEY, serial):
        chunk.links[:], chunk.serial = [_ID] * addresses, serial * bool(addresses)
        total += pb.NodeFrame(chunk=chunk).ByteSize()
    return total
