"""Baselines with a server. `C` is the compressor, and a mean is weighted like the nodes."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from beer_flwr.core.compressors import make_codec
from beer_flwr.core.layout import Array, Vector
from beer_flwr.core.step.stages import round_seeds
from beer_flwr.simulate.vector.base import Algorithm, Setup, mean_of, require_finite


class WithServer(Algorithm):
    """Every row of `x` is the server's model, which it sends out dense."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.codec = make_codec(setup.recipe.compressor, setup.layout)
        self.download = 4 * setup.layout.size()
        self.uploads: Sequence[int] = [self.download] * len(self.x)
        self._hints: list[dict[str, Array]] = [{} for _ in self.x]

    @abstractmethod
    def update(self, lr: float) -> Vector:
        """What the server takes from `x`."""

    def step(self, lr: float) -> None:
        update, buffers = self.update(lr), self.setup.model.buffers
        self.x -= update * self.weights.any()
        buffers[:] = self.mean(buffers)
        self.setup.traffic.count_served(self.round + 1, self.weights, self.uploads, self.download)

    def mean(self, z: Vector) -> Vector:
        return mean_of(z, self.weights)

    def compress(self, z: Vector) -> Vector:
        seeds, decoded = round_seeds(self.setup.seeds, self.round + 1), np.zeros_like(z)
        payloads = [
            self.codec.compress(values, seeds[index, ...], self._hints[index])
            for index, values in enumerate(require_finite(z))
        ]
        for values, payload in zip(decoded, payloads, strict=True):
            self.codec.add_all(values, [payload], [1.0])
        self.uploads = [payload.size for payload in payloads]
        return decoded


class Direct(WithServer):
    """x -= lr * mean C(grad)"""

    def update(self, lr: float) -> Vector:
        return lr * self.mean(self.compress(self.direction(lr)))


class ErrorFeedback(WithServer):
    """c = C(e + lr * grad);  e += lr * grad - c;  x -= mean c"""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.e = np.zeros_like(self.x)

    def update(self, lr: float) -> Vector:
        self.e += lr * self.direction(lr)
        c = self.compress(self.e)
        self.e -= c
        return self.mean(c)


class Ef21(WithServer):
    """g += C(grad - g);  x -= lr * mean g"""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.g = np.zeros_like(self.x)

    def update(self, lr: float) -> Vector:
        self.g += self.compress(self.direction(lr) - self.g)
        return lr * self.mean(self.g)


class FedAvg(WithServer):
    """The mean model after the local steps:  x -= lr * mean(the gradients summed along them)"""

    def update(self, lr: float) -> Vector:
        return lr * self.mean(self.direction(lr))
