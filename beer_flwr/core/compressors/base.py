"""What all compressors share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.compressors.packing import pack, unpack
from beer_flwr.core.kernels import Compiled, is_finite
from beer_flwr.core.layout import Array, Layout, Vector
from beer_flwr.core.layout import Payload as Payload
from beer_flwr.core.random import Seeds
from beer_flwr.errors import PayloadError, payload_number


class Codec(ABC):
    """What the mesh needs of a compressor. Its payloads are as they travel, at most `size` long."""

    size: int
    alpha: float  # E|C(z) - z|^2 <= (1 - alpha) |z|^2

    def observe(self, x: Vector, update: Vector, hints: dict[str, Array]) -> dict[str, int]:
        """Before `compress`, shows the encoder the model and its update, without any backlog.

        Returns how each tensor is pruned, where the codec minds: 1 in lines, 2 in single weights.
        """
        return {}

    def observe_sum(self, pruned: Mapping[str, int], S: Vector, hints: dict[str, Array]) -> None:
        """Shows an aggregator's encoder the sum, and how the members say each tensor is pruned."""
        return

    @abstractmethod
    def compress(
        self,
        z: Vector,
        seed: Seeds,
        hints: dict[str, Array],
        *,
        exact: Collection[str] = (),
        flush: float = 0,
        budgets: Mapping[str, float] | None = None,
    ) -> Payload:
        """The payload for `z`, which must be finite.

        `hints` is what the sender's encoder remembers between rounds. A codec whose payloads vary
        in size sends the tensors named in `exact` as they are, and keeps the share `flush` of the
        others if that is more than its own. If it has a range of shares, a tensor that is named in
        `budgets` takes no more than about so many bits.
        """

    def add_all(self, total: Vector, payloads: Sequence[Payload], weights: Sequence[float]) -> None:
        """Adds each times its weight, in order. A PayloadError has the `index` of one at fault."""
        for index, (payload, weight) in enumerate(zip(payloads, weights, strict=True)):
            with payload_number(index):
                self.add_one(total, payload, float(weight))

    @abstractmethod
    def add_one(self, total: Vector, payload: Payload, weight: float) -> None:
        """Adds the payload's values, times the weight."""

    def sum_all(self, total: Vector, payloads: Sequence[Payload], weights: Sequence[float]) -> None:
        """Sets `total` to the weighted sum of the payloads."""
        total.fill(0)
        self.add_all(total, payloads, weights)


class Compressor(Codec):
    """Turns a vector into exactly `size` bytes and back.

    Both directions work along the last axis, so one call serves one node or a whole fleet.
    Decoding gives the same bits on every machine.
    """

    scale_bytes = 0  # those at the start of a payload, which take few distinct values
    temporaries = 6  # float32 vectors' worth that it allocates at most, for estimates of memory
    draws = False  # whether it has a use for seeds
    _kernel_width = 0  # bits a value, for those that have a compiled twin

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.dimension = layout.size()

    @abstractmethod
    def encode(self, z: Vector, seeds: Seeds) -> Payload:
        """The payload of a finite `z`. `seeds` has the shape of its leading axes."""

    def decode(self, payload: Payload) -> Vector:
        """The finite vector that a payload stands for. Raises PayloadError if there is none."""
        self._require_size(payload)
        with np.errstate(over="ignore", invalid="ignore"):
            values = self._expand(payload)
        if not is_finite(values):
            raise PayloadError("a payload with a non-finite value")
        return values

    def add(self, copy: Vector, payload: Payload) -> None:
        """Adds the decoded payload to `copy`, which is of no use after a PayloadError."""
        self._require_size(payload)
        if isinstance(kernels.chosen, Compiled) and self._kernel_width:
            edges = self.layout.block_edges
            finite = kernels.chosen.code(copy, None, payload, edges, self._kernel_width)
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                copy += self._expand(payload)
            finite = is_finite(copy)
        if not finite:
            raise PayloadError("a payload that is non-finite or overflows")

    def encode_lag(self, public: Vector, private: Vector, seeds: Seeds) -> Payload | None:
        """Encodes `private - public`. None if that is not finite."""
        if isinstance(kernels.chosen, Compiled) and self._kernel_width:
            payload = np.zeros((*public.shape[:-1], self.size), np.uint8)
            edges, width = self.layout.block_edges, self._kernel_width
            return payload if kernels.chosen.code(public, private, payload, edges, width) else None
        with np.errstate(over="ignore", invalid="ignore"):
            lag = private - public
        return self.encode(lag, seeds) if is_finite(lag) else None

    def compress(
        self,
        z: Vector,
        seed: Seeds,
        hints: dict[str, Array],
        *,
        exact: Collection[str] = (),
        flush: float = 0,
        budgets: Mapping[str, float] | None = None,
    ) -> Payload:
        return pack(self.encode(z, seed), self.scale_bytes)

    def add_one(self, total: Vector, payload: Payload, weight: float) -> None:
        values = self.decode(unpack(payload, self.size))
        values *= np.float32(weight)
        total += values

    def _require_size(self, payload: Payload) -> None:
        if payload.shape[-1] != self.size:
            raise PayloadError(f"a payload of {payload.shape[-1]} bytes where {self.size} are due")

    @abstractmethod
    def _expand(self, payload: Payload) -> Vector: ...

    @abstractmethod
    def gamma(self, lmax: float) -> float:
        """A safe consensus step on a graph whose `I - W` has the largest eigenvalue `lmax`."""
