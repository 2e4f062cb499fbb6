"""The user's optimizers: one or several, each of which may wrap another.

The fleet's round takes the place of the innermost `step`. So whatever a wrapper does to a gradient,
such as Opacus's clipping and noise, is done before anything leaves the node.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import product
from types import MethodType
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from beer_flwr.errors import ConfigError

Group = dict[str, Any]
Closure = Callable[[], Any] | None

_BY_DEVICE = {"foreach", "fused", "capturable", "differentiable"}
_DIVERTED = "step", "_step_supports_amp_scaling"


class Optimizers:
    """The user's optimizers, which are `given`. Those that wrap another are `wrappers`.

    The `bases` are the innermost optimizers, which move the parameters.
    """

    def __init__(self, given: Optimizer | Sequence[Optimizer]) -> None:
        self.as_given = given
        self.given: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        found = [_bases(each) for each in self.given]
        if not (found and all(found)):
            raise ConfigError(
                f"the optimizer must be a torch.optim.Optimizer, or a list, not {given!r:.60}."
            )
        self.bases = list(dict.fromkeys(base for bases in found for base in bases))
        self.wrappers = [each for each in self.given if each not in self.bases]
        if any(isinstance(base, LBFGS) for base in self.bases):
            raise ConfigError(
                "LBFGS searches along one node's loss, so it cannot follow the fleet's gradient. "
                "Use another optimizer, such as Adam."
            )
        for base in self.bases:
            if any(group.get("lr") is None for group in base.param_groups):
                raise ConfigError(
                    f"{type(base).__name__} has no `lr` for the fleet's schedule to scale. Set one."
                )
        if sum(map(len, self.parameters_of.values())) > len(self.parameters):
            raise ConfigError(
                "two optimizers have the same parameter, and a round has one gradient for each. "
                "Give every parameter to one optimizer."
            )
        self.real_steps: dict[Optimizer, Callable[[], Any]] = {}  # while they are diverted
        self.kind = self._kind()  # before a scheduler such as OneCycleLR switches momentum on

    @property
    def parameters(self) -> set[torch.Tensor]:
        """All their parameters. This is not stored, since a loop may add a group."""
        return _parameters(*self.bases)

    @property
    def parameters_of(self) -> dict[Optimizer, set[torch.Tensor]]:
        return {base: _parameters(base) for base in self.bases}

    @property
    def groups(self) -> list[Group]:
        return [group for base in self.bases for group in base.param_groups]

    @property
    def private(self) -> bool:
        """Whether the user's own Opacus has been applied to their parameters."""
        return keeps_examples(self.parameters)

    def _kind(self) -> list[str]:
        """Each base optimizer's class, and the settings that decide which entries its state has."""
        switches = ("amsgrad", "centered", "momentum")
        return [
            word
            for base in self.bases
            for word in (
                type(base).__name__,
                *(key for key in switches if any(group.get(key) for group in base.param_groups)),
            )
        ]

    @property
    def variant(self) -> list[str]:
        """Each base optimizer's class, and its settings that are switched on or are text."""
        words = {
            key if value is True else f"{key}={value}"
            for base in self.bases
            for group in base.param_groups
            for key in base.defaults.keys() - _BY_DEVICE
            if (value := group.get(key)) is True or isinstance(value, str)
        }
        kinds = [type(base).__name__ for base in self.bases]
        # Only newer releases of torch give AdamW that switch.
        return kinds + sorted(words - {"decoupled_weight_decay"} if "AdamW" in kinds else words)

    @property
    def scheduled(self) -> bool:
        """Whether a scheduler that counts steps was made for them. Such a one sets `initial_lr`."""
        return any("initial_lr" in group for group in self.groups)

    @contextmanager
    def holding(self, parameters: Iterable[torch.Tensor]) -> Iterator[None]:
        """In the block, the optimizers have all `parameters`, also those not yet added to them.

        A node that was away or late takes rounds of the fleet's that its own loop has yet to reach.
        """
        groups, lacking = self.bases[0].param_groups, set(parameters) - self.parameters
        count = len(groups)
        groups += [groups[0] | {"params": [p]} for p in lacking]
        try:
            yield
        finally:
            del groups[count:]

    @contextmanager
    def diverted(self, instead: Callable[[Optimizer, Closure], Any]) -> Iterator[None]:
        """In the block, each base optimizer's `step` calls `instead`, whoever calls it."""
        earlier = [(base, vars(base).copy()) for base in self.bases]
        for base in self.bases:
            self.real_steps[base] = base.step

            @wraps(base.step)  # a scheduler looks for the marks that it has left there
            def step(base: Optimizer, closure: Closure = None) -> Any:
                return instead(base, closure)

            # Without the second, GradScaler would leave it to a fused optimizer to unscale.
            vars(base).update(step=MethodType(step, base), _step_supports_amp_scaling=False)
        try:
            yield
        finally:
            self.real_steps.clear()
            for (base, attributes), name in product(earlier, _DIVERTED):
                del vars(base)[name]
                vars(base).update({name: attributes[name]} if name in attributes else {})


def keeps_examples(parameters: Iterable[torch.Tensor]) -> bool:
    """Whether Opacus, or a library like it, keeps each example's gradient."""
    return any(hasattr(p, "grad_sample") or hasattr(p, "summed_grad") for p in parameters)


def _bases(optimizer: object, outer: tuple[object, ...] = ()) -> list[Optimizer]:
    """The innermost optimizers. A wrapper need not be an Optimizer, and may hold several."""
    inner: list[object] = []
    for value in getattr(optimizer, "__dict__", {}).values():
        values = value.values() if isinstance(value, Mapping) else value
        inner += values if isinstance(value, Mapping | list | tuple) else [value]
    path = (*outer, optimizer)
    bases = [
        base
        for each in inner
        if hasattr(each, "param_groups") and not any(each is seen for seen in path)
        for base in _bases(each, path)
    ]
    if isinstance(optimizer, Optimizer) and not _parameters(optimizer) <= _parameters(*bases):
        return [optimizer]  # it moves some of them itself
    return bases


def _parameters(*optimizers: Optimizer) -> set[torch.Tensor]:
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return {p for group in groups for p in group["params"]}
