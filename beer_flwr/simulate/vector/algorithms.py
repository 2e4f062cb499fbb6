"""BEER and what it is compared with. Each `step` is one round for all nodes.

`mix(z)_i` is `sum_j w_ij (z_j - z_i)`, and `C` is the compressor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from beer_flwr.core import random
from beer_flwr.core.compressors import Payload, make_compressor
from beer_flwr.core.layout import Array, Layout, Model, Vector, is_finite
from beer_flwr.core.random import Seeds
from beer_flwr.core.recipe import NODE_ALGORITHMS, Recipe
from beer_flwr.core.step import NOT_FINITE, Learner, sgd
from beer_flwr.errors import DivergedError
from beer_flwr.simulate.vector.mixing import Mixer

Gradients = Callable[[Model, float, int], Vector]
"""Each node's summed gradients along some steps of SGD: (models, lr, steps)."""


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    layout: Layout
    model: Model  # the algorithm moves it in place
    gradients: Gradients
    mixer: Mixer
    seeds: Seeds
    momentum: float
    squarm_threshold: float


class Algorithm(ABC):
    """`round` counts the rounds taken.

    `payloads` are those of the last one, with a row a node. `senders` marks who sent theirs, if
    not all did.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup, self.x = setup, setup.model.x
        self.compressor = make_compressor(setup.recipe.compressor, setup.layout)
        self.round = 0
        self.payloads: list[Payload] = []
        self.senders: Array | None = None
        self._m: Vector | None = None

    @abstractmethod
    def step(self, lr: float) -> None: ...

    @abstractmethod
    def share_buffers(self) -> None: ...

    def train(self, lr: float) -> None:
        self.step(lr)
        self.share_buffers()
        _require_finite(self.x)
        self.round += 1

    def gradient(self, lr: float) -> Vector:
        """With `momentum`, a moving average, as in the node. The caller must not change it."""
        setup = self.setup
        gradient = setup.gradients(setup.model, lr, setup.recipe.local_steps)
        gradient *= np.float32(setup.recipe.outer_lr)
        if self._m is not None and setup.momentum:
            gradient = setup.momentum * self._m + (1 - setup.momentum) * gradient
        self._m = gradient
        return gradient

    def compress(self, z: Vector) -> Vector:
        seeds = random.outputs(self.setup.seeds, 1, skip=2 * self.round)[..., 0]
        self.payloads = [self.compressor.encode(_require_finite(z), seeds)]
        return self.compressor.decode(self.payloads[0])

    def errors(self) -> dict[str, float]:
        """Those of the four errors in BEER's proof that this algorithm has."""
        return {}


class OnGraph(Algorithm):
    """Every algorithm on a graph closes as the real node does, so their ends compare."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.learner = Learner(
            setup.recipe, setup.layout, setup.model, momentum=setup.momentum, seeds=setup.seeds
        )
        self.h, self.mix, self.gamma = self.learner.h, setup.mixer.mix, setup.recipe.gamma
        setup.mixer.public_buffers = self.learner.public_buffers

    def share_buffers(self) -> None:
        mixer, buffers = self.setup.mixer, self.setup.model.buffers
        if buffers.size:
            buffers += self.gamma * mixer.mix_buffers(buffers)
            mixer.public_buffers = _require_finite(buffers).copy()

    def gossip(self) -> None:
        self.learner.round, self.senders = self.round, None
        delta = self.learner.gossip(self.setup.mixer)
        self.payloads, self.setup.mixer.public_buffers = [delta.q_h], delta.buffers
        self.round += 1

    def errors(self) -> dict[str, float]:
        return self._errors_of("model", self.x, self.h)

    def _errors_of(self, name: str, private: Vector, public: Vector) -> dict[str, float]:
        errors = {f"{name}_consensus": _spread(private)}
        if self.setup.recipe.compressor != "none":  # else it is rounding alone
            errors[f"{name}_compression"] = _mean_square(public - private)
        return errors


class Node(OnGraph):
    """`beer`, `gt`, `choco` and `dsgd`: the step of the real node, which is in core/step.py."""

    _v: Vector | None = None

    def step(self, lr: float) -> None:
        def descend(x: Vector, v: Vector) -> None:
            self._v = v
            sgd(lr)(x, v)

        setup, self._v = self.setup, None
        gradient = setup.gradients(setup.model, lr, setup.recipe.local_steps)
        delta = self.learner.train(setup.mixer, gradient, descend)
        self.payloads = [payload for payload in (delta.q_h, delta.q_g) if payload is not None]

    def share_buffers(self) -> None:
        self.setup.mixer.public_buffers = self.learner.public_buffers

    def errors(self) -> dict[str, float]:
        recipe = self.setup.recipe
        if self._v is None or not recipe.tracking or self.round > recipe.rounds:
            return super().errors()
        learner, v = self.learner, self._v
        if learner.damping and learner.m is not None and learner.m.size:
            v = learner.m.copy()  # the direction is not quite the tracker
            self.setup.mixer.advance_flows(v, learner.g, 0)
        return super().errors() | self._errors_of("tracker", v, learner.g)


class DeepSqueeze(OnGraph):
    """x -= lr * grad;  c = C(x + e);  e += x - c;  x += gamma * mix(c)"""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.e = np.zeros_like(self.x)

    def step(self, lr: float) -> None:
        self.x -= lr * self.gradient(lr)
        c = self.compress(self.x + self.e)
        self.e += self.x - c
        self.x += self.gamma * self.mix(c)

    def errors(self) -> dict[str, float]:
        return {"model_consensus": _spread(self.x)}  # it has no public copy


class Squarm(OnGraph):
    """For each local step:  u = momentum * u + grad;  x -= lr * (momentum * u + grad)

    Then:  h += C(x - h) where |x - h|^2 > threshold * lr^2;  x += gamma * mix(h)
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.u = np.zeros_like(self.x)

    def step(self, lr: float) -> None:
        setup = self.setup
        for _ in range(setup.recipe.local_steps):
            gradient = setup.gradients(setup.model, lr, 1)
            self.u = setup.momentum * self.u + gradient
            self.x -= lr * (setup.momentum * self.u + gradient)
        lag = self.x - self.h
        self.senders = np.square(lag).sum(axis=1) > setup.squarm_threshold * lr * lr
        self.h += self.senders[:, None] * self.compress(lag)
        self.x += self.gamma * self.mix(self.h)


class WithServer(Algorithm):
    """Every row of `x` is the server's model."""

    def share_buffers(self) -> None:
        buffers = self.setup.model.buffers
        buffers[:] = _mean(_require_finite(buffers))


class Direct(WithServer):
    """x -= lr * mean C(grad)"""

    def step(self, lr: float) -> None:
        self.x -= lr * _mean(self.compress(self.gradient(lr)))


class ErrorFeedback(WithServer):
    """c = C(e + lr * grad);  e += lr * grad - c;  x -= mean c"""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.e = np.zeros_like(self.x)

    def step(self, lr: float) -> None:
        self.e += lr * self.gradient(lr)
        c = self.compress(self.e)
        self.e -= c
        self.x -= _mean(c)


class Ef21(WithServer):
    """g += C(grad - g);  x -= lr * mean g"""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.g = np.zeros_like(self.x)

    def step(self, lr: float) -> None:
        self.g += self.compress(self.gradient(lr) - self.g)
        self.x -= lr * _mean(self.g)


class FedAvg(WithServer):
    """The mean model after the local steps:  x -= lr * mean(the gradients summed along them)"""

    def step(self, lr: float) -> None:
        self.x -= lr * _mean(self.gradient(lr))
        self.payloads = [self.x.view(np.uint8)]  # as large as the models that came up


IMPLEMENTATIONS: dict[str, Callable[[Setup], Algorithm]] = {
    **dict.fromkeys(NODE_ALGORITHMS, Node),
    "deepsqueeze": DeepSqueeze,
    "squarm": Squarm,
    "direct": Direct,
    "ef": ErrorFeedback,
    "ef21": Ef21,
    "fedavg": FedAvg,
}


def _mean(z: Vector) -> Vector:
    # Summed row by row in float32, the mean of thousands of nodes would lose digits.
    mean: Vector = z.mean(axis=0, dtype=np.float64).astype(np.float32)
    return mean


def _mean_square(z: Vector) -> float:
    return float(np.square(z).sum(dtype=np.float64)) / len(z)


def _spread(z: Vector) -> float:
    return _mean_square(z - _mean(z))


def _require_finite(values: Vector) -> Vector:
    if not is_finite(values):
        raise DivergedError(NOT_FINITE)
    return values
