"""The local steps of one round of a training loop."""

import numpy as np
import torch

from beer_flwr.core.layout import Vector
from beer_flwr.protocol.node.exchange import Round
from beer_flwr.torch.shared.node_optimizer import NodeOptimizer
from beer_flwr.torch.shared.stepper import Tensors
from beer_flwr.torch.shared.tensors import as_real, converted, shaped_like, to_array, working_dtype


class LocalRound:
    """Takes a round's several steps on the module itself, each with the round's correction.

    `masters` has the float32 values of the parameters of other dtypes. Under `private` it has those
    of all, so that what the loop writes to them can be undone.
    """

    def __init__(self, optimizer: NodeOptimizer, round_: Round, *, private: bool) -> None:
        self._stepper, self._round, flat = optimizer.stepper, round_, optimizer.stepper.flat
        # It lacks the round's decay if that has given way to the loop's own schedule.
        self._lr_factor = optimizer.lr_factor(round_.lr_factor)
        self.masters = {
            p: shaped_like(p, start.copy())
            for p, start in flat.parts(round_.model.x).items()
            if private or p.dtype != working_dtype(p)
        }
        if round_.member:  # the module has the start now, and `gradient` can work it out again
            round_.model.x = round_.member.common.model.x
        self._correction = correction = round_.correction()
        self.steps, self._corrections = 0, {}
        self.idle = set(flat.trained.values())  # without a gradient in any step so far
        for p, part in () if correction is None else flat.parts(correction).items():
            if p.requires_grad:
                self._corrections[p] = shaped_like(p, part)
            else:  # a frozen tensor stays where it is
                part.fill(0)

    def step(self, gradients: Tensors) -> None:
        wide = {
            p: gradient if gradient.dtype == working_dtype(p) else converted(gradient)
            for p, gradient in gradients.items()
        }
        with self._stepper.mastering(self.masters):
            self._stepper.step(wide, self._lr_factor, fleet={})
            self._count(1, self.idle.difference(gradients))

    def repeat(self, moved: Vector, steps: int, idle: set[torch.Tensor]) -> None:
        """Takes up steps from another start. `moved` is that start, less where they have led."""
        with self._stepper.mastering(self.masters):
            for p, part in self._stepper.flat.parts(moved).items():
                p.sub_(shaped_like(p, part))
            self._count(steps, idle)

    @torch.no_grad()
    @np.errstate(over="ignore", invalid="ignore")  # the client checks the round's gradient
    def subtract_from(self, vector: Vector) -> Vector:
        """Takes the trained parameters, unrounded, from a vector like the model, in place."""
        for p, part in self._stepper.flat.parts(vector).items():
            part -= to_array(as_real(self.masters.get(p, p)))
        return vector

    @np.errstate(over="ignore", invalid="ignore")
    def gradient(self) -> Vector:
        """The round's gradient: the model's change divided by the rate, less the corrections.

        It overwrites the round's correction.
        """
        round_, x = self._round, self._round.model.x
        rate = round_.recipe.lr * round_.lr_factor
        total = np.zeros_like(x) if self._correction is None else self._correction
        total *= np.float32(-self.steps * rate)
        total += x
        if round_.member:
            round_.member.look_ahead(total)
        self.subtract_from(total)
        total /= np.float32(rate or np.inf)
        return total

    def _count(self, steps: int, idle: set[torch.Tensor]) -> None:
        """Adds steps that had no gradient for the `idle` parameters, with their corrections."""
        self.steps += steps
        self.idle &= idle
        for p, correction in self._corrections.items():
            p.sub_(correction, alpha=steps * self._round.recipe.lr * self._lr_factor)
