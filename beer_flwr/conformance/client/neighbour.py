"""A neighbour that the runner plays. It trains nothing: its deltas are noise, or golden vectors."""

from collections import deque
from collections.abc import Iterator
from itertools import cycle

import numpy as np

from beer_flwr.conformance.catalog import vectors
from beer_flwr.conformance.client.mirror import Mirror, Public
from beer_flwr.core.compressors import Payload
from beer_flwr.core.layout import Vector
from beer_flwr.core.links import checksum
from beer_flwr.core.step import Delta
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel, encode_delta

_WEIGHTS = {"a": 0.3, "b": 0.2, "c": 0.15}


def golden(compressor: str, *, valid: bool) -> dict[str, Payload]:
    """The compressor's golden payloads for the conformance task, by their names."""
    return {
        entry["name"]: np.frombuffer(bytes.fromhex(entry["payload"]), np.uint8)
        for entry in vectors(compressor.partition(":")[0])
        if (entry["compressor"], entry["layout"]) == (compressor, "task")
        and valid == (entry["decoded"] is not None)
    }


class Neighbour:
    """One end of one link."""

    def __init__(self, name: str, link: int, mirror: Mirror) -> None:
        self.entry = pb.Neighbour(link=link, name=name, weight=_WEIGHTS[name])
        self.name, self.link = name, link
        self.offer: pb.Offer | None = None
        self.subject_offer: pb.Offer | None = None
        self.supplied: int | None = None  # the last round that the subject has been sent whole
        self.broken_rule: str | None = None  # the rule by which the subject has to complain
        self.inbox: list[Parcel] = []
        self.held = pb.Holdings()  # what it has claimed to hold, when it asked for the model
        self.pieces: list[pb.Chunk] = []
        self.due_pieces: deque[int] = deque()
        self.golden: Iterator[Payload] | None = None
        self._mirror = mirror
        self._random = np.random.default_rng(link)
        self._deltas: dict[int, Parcel] = {}

        h = self.noise(mirror.x.size)
        h[::7] = -0.0  # a sparse payload must turn these into 0.0
        g = self.noise(h.size * mirror.recipe.tracking)
        self.first = Public(h, g, self.noise(mirror.b.size))
        self.publics: dict[int, Public] = {}

    @property
    def start(self) -> int | None:
        if self.offer is None or self.subject_offer is None:
            return None
        return max(self.offer.round, self.subject_offer.round)

    def counts_in(self, round_: int) -> bool:
        return self.start is not None and self.start < round_

    def noise(self, size: int) -> Vector:
        return self._random.normal(0, 0.3, size).astype(np.float32)

    def use_golden(self) -> None:
        self.golden = cycle(golden(self._mirror.recipe.compressor, valid=True).values())

    def delta(self, round_: int, *, tracker: bool = True) -> Parcel:
        """Made once, so that it is the same when it is sent again."""
        if round_ not in self._deltas:
            old, delta = self.publics[round_ - 1], self.invent(round_, tracker=tracker)
            decode = self._mirror.compressor(round_).decode
            g = old.g if delta.q_g is None else old.g + decode(delta.q_g)
            new = self.publics[round_] = Public(old.h + decode(delta.q_h), g, delta.buffers)
            self._deltas[round_] = encode_delta(delta, checksum(new.h, new.g))
        return self._deltas[round_]

    def invent(self, round_: int, *, tracker: bool = True) -> Delta:
        """A valid delta that the neighbour's own state knows nothing of."""
        recipe = self._mirror.recipe
        tracker = tracker and recipe.tracking and round_ <= recipe.rounds
        q_g = self._payload(round_) if tracker else None
        return Delta(round_, self._payload(round_), q_g, self.noise(self.first.b.size))

    def _payload(self, round_: int) -> Payload:
        if self.golden and round_ <= self._mirror.recipe.rounds:
            return next(self.golden).copy()
        seed = np.array(self._random.integers(2**64, dtype=np.uint64))
        return self._mirror.compressor(round_).encode(self.noise(self.first.h.size), seed)
