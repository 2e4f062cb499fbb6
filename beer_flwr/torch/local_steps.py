"""The local steps of one round of a training loop."""

import numpy as np
import torch

from beer_flwr.core.layout import Vector
from beer_flwr.protocol.exchange import Round
from beer_flwr.tasks.excursion import Excursion
from beer_flwr.torch.descent import Descent


class LocalSteps:
    """Both kinds of step give the same bits. One in place costs no more than the plain loop's."""

    def __init__(self, descent: Descent, round_: Round, lr_factor: float) -> None:
        """`lr_factor` is the optimizer's. It lacks the round's decay if that has given way."""
        self._descent, self._mirror, self._lr_factor = descent, descent.mirror, lr_factor
        self._correction, lr = round_.correction, round_.recipe.lr
        # The correction must keep up with the steps. A graph's flows would then overshoot.
        correction_lr = lr * lr_factor if round_.recipe.mesh else None
        self._excursion = Excursion(
            round_.model.x, lr * round_.lr_factor, self._correction, correction_lr
        )
        self._shifts: dict[str, torch.Tensor] | None = None  # while only the module has moved

    @property
    def count(self) -> int:
        return self._excursion.steps

    def step_in_place(self) -> None:
        if self._shifts is None:
            self._shifts = {}
            if self._correction is not None:
                shift = np.float32(self._excursion.correction_lr) * self._correction
                for name, view in self._mirror.layout.views(shift).items():
                    self._shifts[name] = torch.from_numpy(view).to(self._mirror[name].device)
        self._descent.step_in_place(self._lr_factor, self._shifts)
        self._excursion.steps += 1

    def step(self, gradient: Vector) -> None:
        x = self.x()
        self._descent.step(x, gradient, self._lr_factor)
        self._excursion.stepped()
        self._mirror.write(self._mirror.layout.views(x))

    def gradient(self) -> Vector:
        """The round's, once its steps are over."""
        self.x()
        return self._excursion.gradient()

    def x(self) -> Vector:
        """The model after the steps so far."""
        if self._shifts is not None:
            self._shifts = None
            self._mirror.read(self._mirror.layout.views(self._excursion.x))
        return self._excursion.x
