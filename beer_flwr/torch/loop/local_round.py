"""The local steps of one round of a training loop."""

import numpy as np

from beer_flwr.protocol.node.exchange import Round
from beer_flwr.tasks.local_update import LocalUpdate
from beer_flwr.torch.shared.flat_module import shaped_like
from beer_flwr.torch.shared.inventory import working_dtype
from beer_flwr.torch.shared.stepper import Stepper, Tensors


class LocalRound:
    """Steps the module itself in a round of several steps. `store` copies it to `update.x`."""

    def __init__(self, stepper: Stepper, round_: Round, lr_factor: float) -> None:
        """`lr_factor` is the optimizer's. It lacks the round's decay if that has given way."""
        self._stepper, self._lr_factor = stepper, lr_factor
        flat, correction, lr = stepper.flat, round_.correction, round_.recipe.lr
        # The correction must keep up with the steps. A graph's flows would then overshoot.
        correction_lr = lr * (lr_factor if round_.recipe.mesh else round_.lr_factor)
        self.update = LocalUpdate(round_.model.x, lr * round_.lr_factor, correction, correction_lr)
        self._masters, self._shifts = flat.masters(self.update.x), {}
        self.idle = set(flat.trained.values())  # without a gradient in any step so far
        if correction is not None:
            for p, part in flat.parts(correction).items():
                part *= p.requires_grad  # a frozen tensor stays where it is
                self._shifts[p] = shaped_like(p, np.asarray(part * np.float32(correction_lr)))

    def step(self, gradients: Tensors) -> None:
        wide = {p: gradient.to(working_dtype(p)) for p, gradient in gradients.items()}
        self._stepper.step(wide, self._lr_factor, self._masters, fleet={}, shifts=self._shifts)
        self.idle.difference_update(gradients)
        self.update.steps += 1

    def store(self) -> None:
        """Copies the module's trained parameters to `update.x`."""
        self._stepper.flat.store(self.update.x, self._masters)
