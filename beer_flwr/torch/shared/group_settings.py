"""The settings in the optimizers' parameter groups, as a mesh agrees on them for each round.

Groups with equal numbers travel as one. The settings have these names:

    "2.lr", "2.betas.0"     the numbers of group 2
    "7"                     the group of trained tensor 7
    "optimizer AdamW"       1, for the kind of optimizer
    "max_grad_norm"         as given to `join`
    "own_schedule"          1 if the loop sets the rate, so that the default decay gives way
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from beer_flwr.core.step.decision import Settings
from beer_flwr.errors import ConfigError
from beer_flwr.torch.shared.flat_module import FlatModule
from beer_flwr.torch.shared.optimizers import Group, Optimizers
from beer_flwr.wire.codec import printable

log = logging.getLogger(__name__)

_MOST_SETTINGS = 2500  # that the header of a delta has room for
_APART = 0.1  # a loop that is a few steps behind differs by less
_SETTLING = 3  # steps, in which the schedulers of a node that has joined late catch up
_KIND = "optimizer "


class GroupSettings:
    """Reads the groups' settings when the loop steps, and puts the fleet's in for the real step."""

    def __init__(
        self, flat: FlatModule, optimizers: Optimizers, max_grad_norm: float | None
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ConfigError(f"max_grad_norm must be above 0, not {max_grad_norm!r}.")
        self.max_grad_norm = float(max_grad_norm or 0) if max_grad_norm != math.inf else 0
        self.state_keys: frozenset[str] = frozenset()  # those that a step changes, as Prodigy's
        self._optimizers, self._kind = optimizers, _KIND + " ".join(optimizers.variant)
        self._places = {p: str(place) for place, p in enumerate(flat.trained.values())}
        self._own: dict[Tensor, Settings] = {}
        self._proposals, self._has_warned = 0, False
        for base in optimizers.bases:
            self.read(base)

    def read(self, base: Optimizer) -> None:
        """Notes an optimizer's present settings as this node's own."""
        for group in base.param_groups:
            self._own |= dict.fromkeys(group["params"], self.numbers(base, group))

    def numbers(self, base: Optimizer, group: Group) -> dict[str, float]:
        """A group's numeric settings, by names such as "lr" and "betas.0"."""
        found: dict[str, Any] = {}
        for key in sorted((base.defaults.keys() | {"lr"}) & group.keys() - self.state_keys):
            if isinstance(group[key], tuple | list):
                found |= {f"{key}.{index}": part for index, part in enumerate(group[key])}
            else:
                found[key] = group[key]
        return {name: float(value) for name, value in found.items() if _is_number(value)}

    def settings(self, *, own_schedule: bool) -> Settings:
        """This node's settings as they were last read, under the names that travel."""
        self._proposals += 1
        distinct: dict[tuple[tuple[str, float], ...], int] = {}
        settings = {
            place: float(distinct.setdefault(tuple(self._own[p].items()), len(distinct)))
            for p, place in self._places.items()
            if p in self._own
        }
        settings |= {f"{n}.{name}": v for group, n in distinct.items() for name, v in group}
        if sum(map(bool, settings.values())) > _MOST_SETTINGS:
            raise ConfigError(
                f"the optimizer's groups have over {_MOST_SETTINGS:,} settings, which do not fit "
                "into an update. Use fewer groups, or training.local-steps."
            )
        common = {self._kind: 1, "max_grad_norm": self.max_grad_norm, "own_schedule": own_schedule}
        return settings | common

    @contextmanager
    def set_to(self, base: Optimizer, fleet: Settings, lr_factor: float) -> Iterator[None]:
        """In the block, the groups have the fleet's settings, or else this node's as last read."""
        if fleet and self._kind not in fleet:
            theirs = "".join(name.removeprefix(_KIND) for name in fleet if name.startswith(_KIND))
            raise ConfigError(another_optimizer(self._kind.removeprefix(_KIND), theirs))
        loops = [dict(group) for group in base.param_groups]
        for group in base.param_groups:
            for name, value in self._wanted(base, group, fleet).items():
                assign(group, name, value * lr_factor if name == "lr" else value)
        given = [dict(group) for group in base.param_groups]
        try:
            yield
        finally:
            for group, loop, before in zip(base.param_groups, loops, given, strict=True):
                self.state_keys |= {k for k, v in group.items() if v is not before.get(k)} - {"lr"}
                # Schedulers go on from the values that they have set.
                group.update({key: loop[key] for key in loop.keys() - self.state_keys})

    def _wanted(self, base: Optimizer, group: Group, fleet: Settings) -> Settings:
        """The numbers that a group must step with. It warns once if they are far from its own."""
        present = self.numbers(base, group)
        read = next((self._own[p] for p in group["params"] if p in self._own), present)
        own = {name: read.get(name, value) for name, value in present.items()}
        theirs = {fleet.get(self._places[p], 0) for p in group["params"] if p in self._places}
        if not (fleet and theirs):
            return own
        if len(theirs) > 1:
            raise ConfigError(
                "this node has parameters in one group that have different settings in the fleet. "
                "On the mesh, all nodes need the same parameter groups."
            )
        wanted = {name: fleet.get(f"{min(theirs):.0f}.{name}", 0) for name in own}
        for name, value in own.items():
            is_apart = not math.isclose(value, wanted[name], rel_tol=_APART)
            if is_apart and self._proposals > _SETTLING and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "this node's %s is %g, and it steps with the fleet's %g. On the mesh, the "
                    "settings of one node hold for all.",
                    *(name, value, wanted[name]),
                )
        return wanted


def another_optimizer(ours: str, theirs: str) -> str:
    """The message for a node whose kind of optimizer is not the fleet's."""
    return (
        f"this node's optimizer is {ours}, and the fleet's is {printable(theirs)}. "
        "On the mesh, all nodes need the same one."
    )


def assign(group: Group, name: str, value: float) -> None:
    """Sets one of a group's `numbers`, in the type that it has."""
    key, _, index = name.partition(".")
    if index:
        parts = (_like(old, value) if n == int(index) else old for n, old in enumerate(group[key]))
        group[key] = type(group[key])(parts)
    else:
        group[key] = _like(group[key], value)


def _like(old: Any, value: float) -> Any:
    if torch.is_tensor(old):
        return old.new_full(old.shape, value)
    return int(value) if isinstance(old, int) and value % 1 == 0 else float(value)


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
