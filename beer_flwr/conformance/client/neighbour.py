"""A neighbour that the runner plays. It trains nothing: its payloads are noise or golden."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from beer_flwr.conformance.catalog import vectors
from beer_flwr.conformance.client.process import Process
from beer_flwr.conformance.script import Party
from beer_flwr.core.compressors import Codec, Compressor, Payload
from beer_flwr.core.layout import Vector
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel

# The subject has 20 examples.
EXAMPLES = {"a": 6, "b": 70, "c": 20, "z": 33, "Y": 11}
# This is above the size of any gradient of the subject, which so has no cause to limit its own.
SIZE = 256


def golden(compressor: str, *, valid: bool) -> dict[str, Payload]:
    """The compressor's golden payloads for the conformance task, by their names."""
    kind = compressor.partition(":")[0]
    return {
        entry["name"]: np.frombuffer(bytes.fromhex(entry["payload"]), np.uint8)
        for entry in vectors("lowrank-task" if kind == "lowrank" else kind)
        if (entry["compressor"], entry["layout"]) == (compressor, "task")
        and valid == (entry["decoded"] is not None)
    }


class Noise:
    """A source of vectors and payloads that mean nothing."""

    def __init__(self, seed: int) -> None:
        self.golden: Iterator[Payload] | None = None  # These replace the payloads of noise.
        self._random = np.random.default_rng(seed)

    def vector(self, size: int, scale: float = 1) -> Vector:
        return self._random.normal(0, 0.3 * scale, size).astype(np.float32)

    def payload(self, codec: Codec, size: int, scale: float = 1) -> Payload:
        """A payload of noise, or the next golden one. It is never packed."""
        if self.golden:
            return next(self.golden).copy()
        z, seed = self.vector(size, scale), np.array(self._random.integers(2**64, dtype=np.uint64))
        return (
            codec.encode(z, seed) if isinstance(codec, Compressor) else codec.compress(z, seed, {})
        )


class PlayedNeighbour(Party, ABC):
    """The far end of one link.

    It sends numbered parcels, each of which the subject needs before it may go on: deltas on a
    graph and from a child, and receipts from a parent.
    """

    def __init__(self, process: Process, link: int) -> None:
        self.name, self.link, self.process = process.name, link, process
        self.entry = pb.Neighbour(link=link, name=self.name, session=process.session)
        self.noise = Noise(link)
        self.supplied = -1  # the number of the last parcel that the subject has been sent whole
        self.broken_rule: str | None = None  # the rule by which the subject has to complain
        self.inbox: dict[str, list[pb.Header]] = defaultdict(list)  # of its parcels, by their kind
        self.last_chunks: list[pb.Chunk] = []  # of the last parcel that it has sealed

    @abstractmethod
    def sync(self, *, ask: bool) -> pb.Sync:
        """The Sync that says where it stands, without a need."""

    @abstractmethod
    def parcel(self, number: int) -> Parcel:
        """The neighbour's parcel of this number, which is the same whenever it is asked for."""

    @abstractmethod
    def invent(self, number: int) -> Parcel:
        """A valid parcel with other values, which shows in the subject's step if it is used."""
