"""Flower's server optimizers. Every member of a mesh applies one to the same mean update."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from beer_flwr.core.layout import Payload, Vector
from beer_flwr.errors import PayloadError
from beer_flwr.wire.codec import decode_vector, encode_vector


@dataclass(frozen=True)
class ServerStep:
    """FedAvgM's momentum is `beta_1`."""

    kind: Literal["FedAvgM", "FedAdam", "FedYogi", "FedAdagrad"]
    lr: float
    beta_1: float
    beta_2: float = 0
    tau: float = 0


class ServerOptimizer:
    """`v` is the model less the mean of the models that the nodes made of it."""

    def __init__(self, step: ServerStep, size: int) -> None:
        self._step, self._size = step, size
        # The number of steps so far, the first moment, and the second.
        self._state = np.zeros(1 + size * (1 if step.kind == "FedAvgM" else 2), np.float32)

    def descend(self, x: Vector, v: Vector, factor: float) -> None:
        if not v.any():
            return  # nobody has trained
        step, (count, first, second) = self._step, np.split(self._state, [1, 1 + self._size])
        count += 1
        lr = step.lr * factor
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
