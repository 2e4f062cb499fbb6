"""A user's task as the step sees it: flat vectors in and out, and everything checked."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypeVar, cast

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Layout, Model, Role, Tensor, Vector, rows_are_cheap
from beer_flwr.core.step.settings import Preferences, Recipe
from beer_flwr.core.step.stages import Descend
from beer_flwr.errors import ConfigError, DivergedError, TaskError, suggestion
from beer_flwr.fleet.ledger import Ledger
from beer_flwr.tasks.bad_batches import BadBatches
from beer_flwr.tasks.task import OwnOptimizer, Privacy, Task
from beer_flwr.tasks.users_code import users_code

_ROLES = {"embedding": Role.TRAINED, "buffer": Role.BUFFER, "frozen": Role.FROZEN}
# A loss this many times its first value is on its way to infinity, even if the run ends first.
EXPLOSION = 1e10

Loss = TypeVar("Loss", float, Array)


@dataclass(frozen=True)
class LocalSteps:
    """A round's steps of SGD. Each adds `correction` to its gradient.

    With the schedule's `factor`, a task's own optimizer takes them if there are several.
    """

    lr: float
    count: int = 1
    correction: Vector | None = None
    factor: float | None = None
    is_time_up: Callable[[int], bool] | None = None  # asked between steps, with those taken

    @classmethod
    def of(cls, recipe: Recipe, round_: int, correction: Vector | None = None) -> "LocalSteps":
        factor = recipe.lr_factor(round_)
        return cls(recipe.lr * factor, recipe.local_steps, correction, factor)

    @np.errstate(over="ignore", invalid="ignore")  # The caller checks the result.
    def take(
        self,
        one_gradient: Callable[[Model], tuple[Loss, Vector]],
        model: Model,
        own: Descend | None = None,
    ) -> tuple[Loss, Vector]:
        """The mean loss and the summed gradients along the way, less the corrections.

        If the task's `own` optimizer takes the steps, the model's change over `lr` is that sum.
        """
        if self.count == 1:
            return one_gradient(model)
        ahead = Model(model.x.copy(), model.buffers, model.frozen)
        losses: list[Loss] = []
        if own and self.factor is not None:
            while not losses or self._go_on(len(losses)):
                loss, gradient = one_gradient(ahead)
                own(ahead.x, gradient, self.factor)
                del gradient  # the next one takes its memory
                self._correct(ahead.x, self.lr)  # beside the optimizer, which would rescale it
                losses.append(loss)
            total = np.subtract(model.x, ahead.x, out=ahead.x)
            total /= np.float32(self.lr or np.inf)
            self._correct(total, len(losses))
        else:
            loss, total = one_gradient(model)
            losses.append(loss)
            while self._go_on(len(losses)):
                ahead.x[...] = model.x
                kernels.chosen.descend(ahead.x, total, self.lr)
                self._correct(ahead.x, self.lr * len(losses))
                loss, gradient = one_gradient(ahead)
                total += gradient
                del gradient
                losses.append(loss)
        mean: Any = np.nansum(losses, axis=0) / np.sum(~np.isnan(losses), axis=0)  # NaN: skipped
        return cast(Loss, mean if mean.ndim else float(mean)), total

    def _correct(self, x: Vector, rate: float) -> None:
        if self.correction is not None:
            kernels.chosen.descend(x, self.correction, rate)

    def _go_on(self, taken: int) -> bool:
        return taken < self.count and not (self.is_time_up and self.is_time_up(taken))


@np.errstate(over="ignore")
def _as_sent(frozen: Array) -> Array:
    """A frozen array in at most float32, so that its owner computes as the other nodes do."""
    return frozen.astype(np.float32) if frozen.itemsize > 4 else frozen


def descend_rows(objectives: Sequence["Objective"]) -> Descend | None:
    """A step that runs each node's own optimizer on its row, or None unless all have one."""

    def descend(x: Vector, v: Vector, factor: float) -> None:
        for index, objective in enumerate(objectives):
            objective.descend(x[index], v[index], factor)

    return descend if all(objective.optimizer for objective in objectives) else None


class Objective:
    """A user's task behind flat vectors. Each fault of the task becomes an error that names it."""

    def __init__(self, task: Task, name: str, ledger: Ledger | None = None) -> None:
        self.task = task
        self.name = name
        self.bad_batches = BadBatches(name)
        for method in ("initial_parameters", "gradient"):
            if not callable(getattr(task, method, None)):
                raise self._fault(f"the factory returned {task!r:.60}, which has no {method}().")
        self.ledger, self._privacy = ledger, ledger and self._made_private(ledger)
        self._recipe: Recipe | None = None
        with users_code(name):
            initial = self._arrays("initial_parameters()", task.initial_parameters())
            roles: Mapping[str, str] = getattr(task, "roles", {})
            lr, momentum = self._number("lr"), self._number("momentum")
            self.max_loss = self._number("max_loss")
        if not (0 <= (lr or 0) < math.inf and 0 <= (momentum or 0) < 1):
            raise self._fault("a task's lr must be from 0, and its momentum from 0 to below 1.")
        self.optimizer: OwnOptimizer | None = getattr(task, "own_optimizer", None)
        for_sgd = Preferences(lr, momentum, app=getattr(task, "is_app", False))
        self.preferences = replace(
            self.optimizer.preferences if self.optimizer else for_sgd,
            rests=getattr(task, "is_sampled", False) is True,
            noisy=getattr(task, "is_noisy", False) is True or bool(ledger),
        )
        self._local = {key: array for key, array in initial.items() if array.dtype.kind != "f"}
        self.layout = self._layout(initial, roles)
        self.initial = Model(
            self.layout.flatten(initial),
            self.layout.flatten(initial, Role.BUFFER),
            {t.name: _as_sent(initial[t.name]) for t in self.layout.select(Role.FROZEN)},
        )
        for key, array in self.initial.named(self.layout).items():
            if not is_finite(array):
                raise self._fault(f"the initial parameter {key!r} is not finite in float32.")
        self._shapes = {tensor.name: tensor.shape for tensor in self.layout.select(Role.TRAINED)}
        self._loss_limit = self.max_loss

    @property
    def examples(self) -> float | None:
        """The task's present number of examples, or under [privacy] the noisy one."""
        if self.ledger:
            return self.ledger.examples
        with users_code(self.name):
            examples = self._number("num_examples")
        if not 0 <= (examples or 0) < 1e18:
            raise self._fault(f"num_examples must be a count from 0, not {examples}.")
        return examples

    def prepare(self, recipe: Recipe) -> None:
        """Tells the task the run's settings: before its first round, and when they change."""
        self._recipe = recipe
        self.bad_batches.prepare(recipe)
        self._tell("prepare", recipe)

    def begin_round(self, number: int) -> None:
        if self._privacy:
            assert self._recipe
            self._privacy.begin_round(self._recipe, number)
        self._tell("begin_round", number)

    def end_round(self, recipe: Recipe, number: int, model: Model) -> None:
        """Tells the task a round's model. To the task, closing is a part of the last round."""
        if hasattr(self.task, "end_round") and not (number == recipe.rounds and recipe.closes):
            self._tell("end_round", min(number, recipe.rounds), self.parameters(model.copy()))

    def gradient(self, model: Model, steps: LocalSteps) -> tuple[float, Vector]:
        """A round's loss and gradient. The loss is NaN if the task rests, or has none.

        The task may update `model.buffers`. `model.x` stays as it is.
        """
        if self.ledger and self.ledger.used_up:
            return math.nan, np.zeros_like(model.x)
        return steps.take(self._one_gradient, model, self.descend if self.optimizer else None)

    def descend(self, x: Vector, v: Vector, factor: float) -> None:
        """Moves `x` by the task's own optimizer."""
        assert self.optimizer
        with users_code(self.name):
            self.optimizer.descend(x, v, factor)

    def lr_setting(self, recipe: Recipe) -> str:
        """Names the setting of the learning rate, for an error message."""
        if self.optimizer:
            return f"the optimizer's lr (now {self.preferences.lr:g})"
        return f"training.lr (now {recipe.lr:g})"

    def offers(self, shortcut: str, method: str) -> bool:
        """Whether the task has `shortcut`, and no subclass has since replaced `method`."""
        for owner in (self.task, *type(self.task).__mro__):
            members = getattr(owner, "__dict__", {})
            if shortcut in members or method in members:
                return shortcut in members and bool(getattr(self.task, shortcut))
        return False

    def evaluate(self, model: Model) -> dict[str, float]:
        if not hasattr(self.task, "evaluate"):
            return {}
        with users_code(self.name):
            metrics = self.task.evaluate(self.parameters(model.copy()))
        try:
            return {str(key): float(value) for key, value in metrics.items()}
        except (AttributeError, TypeError, ValueError):
            raise self._fault(
                f"evaluate() must return a dict of numbers, not {metrics!r:.60}."
            ) from None

    def export(self, model: Model) -> dict[str, Array]:
        """The tensors of the model's file."""
        if not hasattr(self.task, "export"):
            return self.parameters(model)
        with users_code(self.name):
            return self._arrays("export()", self.task.export(self.parameters(model)))

    def _made_private(self, ledger: Ledger) -> Privacy:
        if not self.offers("make_private", "gradient"):
            raise ConfigError(
                f"[privacy] must clip each example's gradient, but {type(self.task).__name__} has "
                "a gradient() of its own, for whole batches. Give task.use a function that returns "
                "a TorchTask, or train with `beer_flwr.torch.join`."
            )
        with users_code(self.name):
            return cast(Privacy, cast(Any, self.task).make_private(ledger))

    def _tell(self, hook: str, *arguments: object) -> None:
        if hasattr(self.task, hook):
            with users_code(self.name):
                getattr(self.task, hook)(*arguments)

    def _one_gradient(self, model: Model) -> tuple[float, Vector]:
        """One batch's loss and gradient. A batch that is not finite counts as NaN and zeros."""
        buffers = model.buffers.copy()
        with users_code(self.name), np.errstate(over="ignore", invalid="ignore"):
            result: Any = self.task.gradient(self.parameters(model))
        if result is None and self.examples == 0:
            return math.nan, np.zeros_like(model.x)
        try:
            loss, gradients = result
            loss = None if loss is None else float(loss)
        except (TypeError, ValueError):
            raise self._fault("gradient() must return the loss and a dict of gradients.") from None
        gradient = self.layout.flatten(self.checked(gradients))
        if self.ledger:  # its loss has no noise, so it must decide nothing
            return loss if loss is not None and math.isfinite(loss) else math.nan, gradient
        if not math.isfinite(loss or 0) or not is_finite(gradient):
            self.bad_batches.skip()
            model.buffers[...] = buffers
            return math.nan, np.zeros_like(gradient)
        self.bad_batches.in_a_row = 0
        if loss is None:
            return math.nan, gradient
        self._loss_limit = self._loss_limit or EXPLOSION * max(1, abs(loss))
        if abs(loss) > self._loss_limit:
            raise DivergedError(f"its loss has grown to {loss:.3g}")
        return loss, gradient

    def checked(self, returned: object, leading: tuple[int, ...] = ()) -> dict[str, Array]:
        """What `gradient()` returned, if it has each trained tensor, after the `leading` axes."""
        gradients = self._arrays("gradient()", returned)
        for key in gradients.keys() - self._shapes.keys():
            if key in self._local:
                raise self._fault(f"{key!r} holds integers but has a gradient. Make it float.")
            if all(tensor.name != key for tensor in self.layout.tensors):
                hint = suggestion(key, self._shapes)
                raise self._fault(f"gradient() returned {key!r}, which is no parameter. {hint}")
        for key, shape in self._shapes.items():
            if key not in gradients:
                raise self._fault(
                    f"gradient() returned nothing for {key!r}. Return zeros, "
                    f"or give the task roles = {{{key!r}: 'frozen'}}."
                )
            if gradients[key].shape != leading + shape:
                raise self._fault(
                    f"the gradient of {key!r} has shape {gradients[key].shape}, "
                    f"but the parameter has shape {leading + shape}."
                )
        return gradients

    def parameters(self, model: Model) -> dict[str, Array]:
        """The model by name, as the task gets it, with the integer arrays that stay here."""
        x = model.x.view()
        x.flags.writeable = False  # a task that wrote to it would silently break tracking
        return Model(x, model.buffers, model.frozen).named(self.layout) | self._local

    def _layout(self, initial: dict[str, Array], roles: Mapping[str, str]) -> Layout:
        for key, role in roles.items():
            if key not in initial:
                raise self._fault(f"roles names no parameter {key!r}. {suggestion(key, initial)}")
            if role not in _ROLES:
                raise self._fault(f"{role!r} is not a role. {suggestion(role, _ROLES)}")
        layout = Layout.of(
            Tensor(
                key,
                array.shape,
                _ROLES[roles[key]] if key in roles else Role.TRAINED,
                by_row=array.ndim > 1
                and (roles.get(key) == "embedding" or rows_are_cheap(array.shape)),
                aliases=getattr(self.task, "aliases", {}).get(key, ()),
            )
            for key, array in initial.items()
            if key not in self._local
        )
        if not layout.size():
            raise self._fault("initial_parameters() returned no float array to train.")
        return layout

    def _arrays(self, origin: str, values: object) -> dict[str, Array]:
        if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
            raise self._fault(f"{origin} must give a dict from names to arrays.")
        with users_code(self.name):
            arrays = {key: np.asarray(value) for key, value in values.items()}
        for key, array in arrays.items():
            if array.dtype.kind not in "fiub":
                raise self._fault(f"{origin} gave {key!r} as {array.dtype}, not as real numbers.")
        return arrays

    def _number(self, attribute: str) -> float | None:
        value = getattr(self.task, attribute, None)
        return float(value) if isinstance(value, Real) else None

    def _fault(self, message: str) -> TaskError:
        return TaskError(f"{self.name}: {message}")
