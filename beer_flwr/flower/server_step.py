"""Flower's server optimizers. Every member of a mesh applies one to the same mean update."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from beer_flwr.core.layout import Array, Payload, Vector
from beer_flwr.core.step.settings import Preferences
from beer_flwr.errors import PayloadError
from beer_flwr.wire.codec import decode_vector, encode_vector

STATE = "beer.optimizer"


@dataclass(frozen=True)
class ServerStep:
    """The settings of a server optimizer. FedAvgM's momentum is `beta_1`."""

    kind: Literal["FedAvgM", "FedAdam", "FedYogi", "FedAdagrad"]
    lr: float
    beta_1: float
    beta_2: float = 0
    tau: float = 0


class ServerOptimizer:
    """An OwnOptimizer that takes the steps of Flower's strategy with the same settings.

    Its gradient `v` is the model less the mean of the nodes' trained models. `lr` is BEER's, which
    scales the strategy's.
    """

    preferences = Preferences(lr=1.0, app=True, own_optimizer=True)

    def __init__(self, step: ServerStep, size: int, lr: float = 1) -> None:
        self.lr, self._step, self._size = lr, step, size
        moments = 1 if step.kind == "FedAvgM" else 2
        self._state = np.zeros(1 + moments * size, np.float32)  # after the number of steps so far

    def descend(self, x: Vector, v: Vector, factor: float) -> None:
        if not v.any():
            return  # nobody has trained
        step, (count, first, second) = self._step, np.split(self._state, [1, 1 + self._size])
        count += 1
        lr = self.lr * step.lr * factor
        first *= step.beta_1
        if step.kind == "FedAvgM":
            first += v
            x -= lr * first
            return
        first += (1 - step.beta_1) * v
        square = v * v
        if step.kind == "FedAdam":
            second *= step.beta_2
            second += (1 - step.beta_2) * square
            power = int(count[0]) + 1  # as Flower counts
            lr *= (1 - step.beta_2**power) ** 0.5 / (1 - step.beta_1**power)
        elif step.kind == "FedYogi":
            second -= (1 - step.beta_2) * square * np.sign(second - square)
        else:
            second += square
        x -= lr * first / (np.sqrt(second) + step.tau)

    def shared_state(self) -> Payload:
        return encode_vector(self._state.copy())

    def adopt_state(self, state: Payload) -> None:
        if state.size != self._state.nbytes:
            raise PayloadError(f"an optimizer's state that is not {self._step.kind}'s")
        self._state[...] = decode_vector(state)

    def private_state(self) -> Mapping[str, Array]:
        return {STATE: self.shared_state()}

    def restore(self, private_state: Mapping[str, Array]) -> None:
        if STATE in private_state:
            self.adopt_state(private_state[STATE])
