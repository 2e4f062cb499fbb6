"""Running the user's optimizer on the node's float32 model, whatever the module's dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.optim import LBFGS, Optimizer, SparseAdam

from beer_flwr.core import kernels
from beer_flwr.core.layout import Role, Vector
from beer_flwr.core.step.settings import Preferences
from beer_flwr.errors import ConfigError
from beer_flwr.protocol.exchange import Round
from beer_flwr.torch.mirror import Mirror


def parameters_of(optimizer: Optimizer) -> set[torch.Tensor]:
    """Also refuses an optimizer that cannot follow a direction that it is handed."""
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"the optimizer must be a torch.optim.Optimizer, not {optimizer!r:.60}.")
    if isinstance(optimizer, LBFGS):
        raise ConfigError(
            "LBFGS searches along one node's loss, so it cannot follow the fleet's gradient. "
            "Use another optimizer, such as Adam."
        )
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise ConfigError(
            f"{type(optimizer).__name__} has no `lr` for the fleet's schedule to scale. Set one."
        )
    return {p for group in optimizer.param_groups for p in group["params"]}


class Descent:
    """Between `widen_state` and `narrow_state`, the optimizer's own state is float32 too."""

    def __init__(self, mirror: Mirror, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ConfigError(f"max_grad_norm must be above 0, not {max_grad_norm!r}.")
        self.mirror = mirror
        self.optimizer = optimizer
        self._max_grad_norm = max_grad_norm
        self._optimized = parameters_of(optimizer)
        self._frozen_versions: dict[str, int] = {}
        self._stepping = False

    @property
    def preferences(self) -> Preferences:
        """Its `lr` is the unit in which a round of several steps is measured, so it is never 0."""
        groups = self.optimizer.param_groups
        return Preferences(
            lr=max(float(group.get("initial_lr", group["lr"])) for group in groups) or 1.0,
            own_optimizer=True,
            own_momentum=any(g.get("momentum") or g.get("betas", [0])[0] for g in groups),
        )

    def rates(self) -> dict[str, float]:
        """The learning rate of each trained parameter."""
        groups = self.optimizer.param_groups
        rates = {p: float(group["lr"]) for group in groups for p in group["params"]}
        return {name: rates[p] for name, p in self.mirror.trained.items()}

    @torch.no_grad()
    def step(self, x: Vector, direction: Vector, lr_factor: float, *, alike: bool) -> None:
        """Moves `x`, which the module holds, as the optimizer would for that gradient.

        With `alike`, other nodes take the very same step, so nothing of this one's may decide it.
        """
        mirror, trained = self.mirror, self.mirror.trained
        values, directions = mirror.layout.views(x), mirror.layout.views(direction)
        # Like any torch optimizer, pass over a parameter that nothing has a gradient for.
        moving = [
            name
            for name, p in trained.items()
            if (p.grad is not None and not alike) or directions[name].any()
        ]
        rounded = {name: values[name] for name, p in trained.items() if p.dtype != torch.float32}
        mirror.read(rounded)
        with self._in_float32(), self._lr_times(lr_factor):
            mirror.write(rounded)
            for name in moving:
                p = trained[name]
                p.grad = torch.empty_like(p).copy_(torch.from_numpy(directions[name]))
            if self._max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(trained.values(), self._max_grad_norm)
            if isinstance(self.optimizer, SparseAdam):
                for p in trained.values():
                    p.grad = None if p.grad is None else p.grad.to_sparse(1)
            self._stepping = True
            try:
                self.optimizer.step()
            finally:
                self._stepping = False
            mirror.read(values)

    def refuse_other_steps(self, *_: object) -> None:
        """A hook for the user's optimizer, whose own steps would train alone and for ever."""
        if not self._stepping:
            raise ConfigError(
                "step() was called on the optimizer given to `join`, which takes no round. "
                "Call it on the one that `join` yields: `with join(...) as optimizer`."
            )

    def note_frozen(self) -> None:
        names = self.mirror.names(Role.FROZEN)
        self._frozen_versions = {name: self.mirror[name]._version for name in names}

    def require_still_frozen(self) -> None:
        """The fleet would never hear of what a frozen parameter learns."""
        for name, version in self._frozen_versions.items():
            p = self.mirror[name]
            if p.requires_grad and p in self._optimized:
                raise ConfigError(
                    f"{name!r} was frozen when the node joined, and now requires a gradient. "
                    "To train it only later, join first and freeze it afterwards."
                )
            if p.requires_grad and p._version != version:
                raise ConfigError(
                    f"{name!r} has changed, but the fleet trains only the parameters of the "
                    "optimizer given to `join`. Put it in a parameter group of that one."
                )

    def load_state(self, state_dict: dict[str, Any]) -> None:
        with self._in_float32():  # or torch would round the state to the module's dtype
            self.optimizer.load_state_dict(state_dict)
        self.widen_state()

    def widen_state(self) -> None:
        self._convert_state(torch.float32)

    def narrow_state(self) -> None:
        """So that the optimizer works by itself again."""
        self._convert_state(None)

    def _convert_state(self, dtype: torch.dtype | None) -> None:
        for p in self.mirror.trained.values():
            state = self.optimizer.state.get(p, {})
            for key, value in state.items():
                if key == "step" or not (torch.is_tensor(value) and value.is_floating_point()):
                    continue
                if value.shape == p.shape:  # fused kernels need the parameter's strides
                    state[key] = torch.empty_like(p, dtype=dtype).copy_(value.to_dense())
                elif value.ndim:
                    state[key] = value.to(dtype or p.dtype)

    @contextmanager
    def _in_float32(self) -> Iterator[None]:
        """Puts the gradients aside, and gives parameters of other dtypes blank float32 memory."""
        grads = {p: p.grad for p in self._optimized}
        memory = {p: p.data for p in self.mirror.trained.values() if p.dtype != torch.float32}
        try:
            for p in grads:
                p.grad = None
            for p in memory:
                p.data = torch.empty_like(p, dtype=torch.float32)
            yield
        finally:
            for p, grad in grads.items():
                p.grad = None
                if p in memory:
                    p.data = memory[p]
                p.grad = grad

    @contextmanager
    def _lr_times(self, factor: float) -> Iterator[None]:
        """For one step only, so that schedulers go on seeing the rate that they set."""
        rates = [(group, group["lr"]) for group in self.optimizer.param_groups]
        try:
            for group, lr in rates:
                group["lr"] = lr * factor
            yield
        finally:
            for group, lr in rates:
                group["lr"] = lr


class Excursion:
    """A round of several local steps, which the user's optimizer takes on a copy of the model.

    The round's gradient is the change of the model divided by the run's learning rate. With plain
    SGD that is the sum of the gradients along the way, as it is for a Task.
    """

    def __init__(self, descent: Descent, round_: Round) -> None:
        self.steps = 0
        self._descent, self._round = descent, round_
        self._ahead = round_.model.x.copy()
        self._lr = round_.recipe.lr * round_.lr_factor

    def step(self, gradient: Vector) -> None:
        round_, mirror = self._round, self._descent.mirror
        self._descent.step(self._ahead, gradient, round_.lr_factor, alike=False)
        if round_.correction is not None:  # beside the optimizer, which would rescale it
            kernels.chosen.descend(self._ahead, round_.correction, self._lr)
        mirror.write(mirror.layout.views(self._ahead))
        self.steps += 1

    @np.errstate(over="ignore", invalid="ignore")  # the client checks the result
    def gradient(self) -> Vector:
        gradient = np.subtract(self._round.model.x, self._ahead, out=self._ahead)
        gradient /= np.float32(self._lr or np.inf)
        if self._round.correction is not None:
            kernels.chosen.descend(gradient, self._round.correction, self.steps)
        return gradient
