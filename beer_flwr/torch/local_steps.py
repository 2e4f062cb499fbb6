"""The local steps of one round of a training loop."""

import numpy as np

from beer_flwr.protocol.exchange import Round
from beer_flwr.tasks.excursion import Excursion
from beer_flwr.torch.descent import Descent, Tensors
from beer_flwr.torch.inventory import working_dtype
from beer_flwr.torch.mirror import shaped_like


class LocalSteps:
    """The optimizers step the module itself, which is copied to the flat model only at the end."""

    def __init__(self, descent: Descent, round_: Round, lr_factor: float) -> None:
        """`lr_factor` is the optimizer's. It lacks the round's decay if that has given way."""
        self._descent, self._lr_factor = descent, lr_factor
        mirror, correction, lr = descent.mirror, round_.correction, round_.recipe.lr
        # The correction must keep up with the steps. A graph's flows would then overshoot.
        correction_lr = lr * (lr_factor if round_.recipe.mesh else round_.lr_factor)
        self.excursion = Excursion(round_.model.x, lr * round_.lr_factor, correction, correction_lr)
        self._masters, self._shifts = mirror.masters(self.excursion.x), {}
        self.idle = set(mirror.trained.values())  # without a gradient in any step so far
        if correction is not None:
            for p, part in mirror.parts(correction).items():
                part *= p.requires_grad  # a frozen tensor stays where it is
                self._shifts[p] = shaped_like(p, np.asarray(part * np.float32(correction_lr)))

    def step(self, gradients: Tensors) -> None:
        wide = {p: gradient.to(working_dtype(p)) for p, gradient in gradients.items()}
        self._descent.step(wide, self._lr_factor, self._masters, fleet={}, shifts=self._shifts)
        self.idle.difference_update(gradients)
        self.excursion.steps += 1

    def store(self) -> None:
        """Brings the excursion's `x` up to date."""
        self._descent.mirror.store(self.excursion.x, self._masters)
