"""A round of several local steps, which a user's optimizer takes on a copy of the model."""

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.layout import Vector


class LocalUpdate:
    """The optimizer moves `x`, and `stepped` is called after each of its steps.

    The round's gradient is the change of the model divided by the round's learning rate. With plain
    SGD that is the sum of the gradients along the way, as it is for any other task.
    """

    def __init__(
        self,
        start: Vector,
        lr: float,
        correction: Vector | None,
        correction_lr: float | None = None,
    ) -> None:
        self.correction_lr = lr if correction_lr is None else correction_lr
        self.x = start.copy()
        self.steps = 0
        self._start, self._lr, self._correction = start, lr, correction

    def stepped(self) -> None:
        if self._correction is not None:  # beside the optimizer, which would rescale it
            kernels.chosen.descend(self.x, self._correction, self.correction_lr)
        self.steps += 1

    @np.errstate(over="ignore", invalid="ignore")  # the caller checks the result
    def gradient(self) -> Vector:
        """The round's gradient, in the memory of `x`."""
        gradient = np.subtract(self._start, self.x, out=self.x)
        gradient /= np.float32(self._lr or np.inf)
        if self._correction is not None:
            kernels.chosen.descend(gradient, self._correction, self.steps)
        return gradient
