"""A task's gradients for all nodes at once, checked as one node's are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Model, Vector
from beer_flwr.errors import DivergedError, TaskError
from beer_flwr.tasks.objective import EXPLOSION, LocalSteps, Objective, descend_rows
from beer_flwr.tasks.task import Stack
from beer_flwr.tasks.users_code import users_code

_WHO = "the stack of all nodes"


class NodeDivergedError(DivergedError):
    """The divergence `symptom` of the node with this `index`, among many in one process."""

    def __init__(self, index: int, symptom: DivergedError) -> None:
        super().__init__(str(symptom))
        self.index, self.symptom = index, symptom


class StackedObjective:
    """The objectives of all nodes, on arrays with a row for each node."""

    def __init__(self, objectives: Sequence[Objective], stack: Stack) -> None:
        self._first = first = objectives[0]
        self._bad_batches = [objective.bad_batches for objective in objectives]
        self._skipped: list[int] = []  # the nodes whose last batch was not finite
        self._stack, self._descend = stack, descend_rows(objectives)
        self._loss_limits: Array | float | None = first.max_loss

    @classmethod
    def of(cls, objectives: Sequence[Objective]) -> "StackedObjective | None":
        """All nodes' objectives as one, if their tasks are of one class that offers a stack."""
        first: Any = objectives[0].task
        if objectives[0].ledger or not all(
            type(each.task) is type(first) and each.offers("stack", "gradient")
            for each in objectives
        ):
            return None
        with users_code(_WHO):
            stack = first.stack([objective.task for objective in objectives])
        return None if stack is None else cls(objectives, stack)

    def gradient(self, models: Model, steps: LocalSteps) -> tuple[Array, Vector]:
        """As `Objective.gradient`, with a loss and a row for each node."""
        return steps.take(self._one_gradient, models, self._descend)

    def _one_gradient(self, models: Model) -> tuple[Array, Vector]:
        first, count, buffers = self._first, len(models.x), models.buffers.copy()
        with users_code(_WHO), np.errstate(over="ignore", invalid="ignore"):
            result: Any = self._stack.gradient(first.parameters(models))
        try:
            losses, named = result
            losses = np.array(losses, np.float64).reshape(count)
        except (TypeError, ValueError):
            raise TaskError(
                f"{_WHO}: gradient() must return {count} losses and a dict of gradients."
            ) from None
        named = first.checked(named, leading=(count,))
        gradients = np.empty_like(models.x)
        with np.errstate(over="ignore"):
            for name, view in first.layout.views(gradients).items():
                view[...] = named[name]

        skipped = []
        if not is_finite(losses) or not is_finite(gradients):
            finite = np.isfinite(losses) & np.isfinite(gradients).all(axis=1)
            skipped = np.flatnonzero(~finite).tolist()
            losses[skipped], gradients[skipped] = np.nan, 0
            models.buffers[skipped] = buffers[skipped]
        self._count_skipped(skipped)
        if self._loss_limits is None:
            self._loss_limits = EXPLOSION * np.fmax(1, np.abs(losses))
        if (exploded := np.abs(losses) > self._loss_limits).any():
            index = int(exploded.argmax())
            raise NodeDivergedError(
                index, DivergedError(f"its loss has grown to {losses[index]:.3g}")
            )
        return losses, gradients

    def _count_skipped(self, skipped: list[int]) -> None:
        for index in set(self._skipped).difference(skipped):
            self._bad_batches[index].in_a_row = 0
        self._skipped = skipped
        for index in skipped:
            try:
                self._bad_batches[index].skip()
            except DivergedError as error:
                raise NodeDivergedError(index, error) from None
