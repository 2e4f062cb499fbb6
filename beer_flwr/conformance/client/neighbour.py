"""A neighbour that the runner plays. It trains nothing: its deltas are noise, or golden vectors."""

from collections import deque
from collections.abc import Iterator
from itertools import cycle

import numpy as np

from beer_flwr.conformance.catalog import vectors
from beer_flwr.conformance.client.mirror import Delta, Mirror
from beer_flwr.conformance.client.sealing import Process
from beer_flwr.conformance.client.sizes import code_of
from beer_flwr.core.compressors import Codec, Compressor, Payload
from beer_flwr.core.layout import Vector
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import NOTHING
from beer_flwr.wire.parcels import Parcel

# The subject has 20 examples, and its name comes between c and z.
_WEIGHTS = {"a": 0.3, "b": 0.2, "c": 0.15, "z": 0.1, "Y": 0.12}
_EXAMPLES = {"a": 6, "b": 70, "c": 20, "z": 33, "Y": 11}
_SIZE = 256  # above that of any gradient of the subject, which so has no cause to limit its own


def golden(compressor: str, *, valid: bool) -> dict[str, Payload]:
    """The compressor's golden payloads for the conformance task, by their names."""
    kind = compressor.partition(":")[0]
    return {
        entry["name"]: np.frombuffer(bytes.fromhex(entry["payload"]), np.uint8)
        for entry in vectors("lowrank-task" if kind == "lowrank" else kind)
        if (entry["compressor"], entry["layout"]) == (compressor, "task")
        and valid == (entry["decoded"] is not None)
    }


class Neighbour:
    """One end of one link."""

    def __init__(self, name: str, link: int, mirror: Mirror, process: Process) -> None:
        self.entry = pb.Neighbour(link=link, name=name, weight=_WEIGHTS[name])
        self.entry.session = process.session
        self.name, self.link, self.process = name, link, process
        self.examples: float = _EXAMPLES[name] if mirror.recipe.weigh_examples else 1
        self.size = code_of(_SIZE) if mirror.recipe.guard else 0
        self.plain = False  # whether it says that it cannot inflate
        self.scale: float = 1  # of its payloads' values
        self.offer: pb.Offer | None = None
        self.subject_offer: pb.Offer | None = None
        self.supplied: int | None = None  # the last round that the subject has been sent whole
        self.broken_rule: str | None = None  # the rule by which the subject has to complain
        self.inbox: list[Parcel] = []
        self.holds: set[str] = set()  # "x" and "frozen", if it has said that it has the subject's
        self.last_chunks: list[pb.Chunk] = []  # of the last parcel that it has posted
        self.pieces: list[pb.Chunk] = []
        self.due_pieces: deque[int] = deque()
        self._golden: Iterator[Payload] | None = None
        self._mirror = mirror
        self._random = np.random.default_rng(link)
        self._deltas: dict[int, Delta] = {}

    def noise(self, size: int) -> Vector:
        return self._random.normal(0, 0.3, size).astype(np.float32)

    def use_golden(self) -> None:
        self._golden = cycle(golden(self._mirror.recipe.compressor, valid=True).values())

    def delta(self, round_: int, *, tracker: bool = True) -> Delta:
        """Made once, so that it is the same when it is sent again."""
        if round_ not in self._deltas:
            self._deltas[round_] = self._publish(self.invent(round_, tracker=tracker))
        return self._deltas[round_]

    def invent(self, round_: int, *, tracker: bool = True) -> Delta:
        """A valid delta that the neighbour's own state knows nothing of."""
        mirror = self._mirror
        q_g = self._payload(mirror.tracker_codec) if tracker and mirror.recipe.tracking else NOTHING
        q, b = self._payload(mirror.codec), self.noise(mirror.b.size)
        return Delta(round_, q, q_g, b, self.examples, self.size)

    def _publish(self, delta: Delta) -> Delta:
        """Takes it into the neighbour's own state, and gives it its checksum."""
        raise NotImplementedError

    def _payload(self, codec: Codec) -> Payload:
        if self._golden:
            return next(self._golden).copy()
        z = np.float32(self.scale) * self.noise(self._mirror.x.size)
        seed = np.array(self._random.integers(2**64, dtype=np.uint64))
        if isinstance(codec, Compressor):
            return codec.encode(z, seed)
        return codec.compress(z, seed, {})
