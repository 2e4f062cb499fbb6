"""What all compressors share."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from beer_flwr.core.layout import Layout, Vector, is_finite
from beer_flwr.core.random import Seeds
from beer_flwr.errors import PayloadError

Payload = NDArray[np.uint8]


class Compressor(ABC):
    """Turns a vector into exactly `size` bytes and back.

    Both directions work along the last axis, so one call serves one node or a whole fleet.
    Decoding gives the same bits on every machine.
    """

    size: int
    alpha: float  # E|C(z) - z|^2 <= (1 - alpha) |z|^2

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.dimension = layout.size()

    @abstractmethod
    def encode(self, z: Vector, seeds: Seeds) -> Payload:
        """`z` must be finite. `seeds` has the shape of its leading axes."""

    def decode(self, payload: Payload) -> Vector:
        """A new, finite vector, or a PayloadError."""
        if payload.shape[-1] != self.size:
            raise PayloadError(f"a payload of {payload.shape[-1]} bytes where {self.size} are due")
        with np.errstate(over="ignore", invalid="ignore"):
            values = self._expand(payload)
        if not is_finite(values):
            raise PayloadError("a payload with a non-finite value")
        return values

    @abstractmethod
    def _expand(self, payload: Payload) -> Vector: ...

    @abstractmethod
    def gamma(self, lmax: float) -> float:
        """A safe consensus step on a graph whose `I - W` has the largest eigenvalue `lmax`."""
