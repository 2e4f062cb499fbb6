"""Keeping torch's schedulers in place when a node restarts, joins late or misses rounds.

A scheduler is moved by stepping it. That needs none of its state, so a restart can still change
its settings. In a loop that takes every round, it is never moved.
"""

import warnings
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from beer_flwr.torch.shared.objects import instances
from beer_flwr.torch.shared.optimizers import Optimizers

_STEADY = 2  # a scheduler that has moved by one at so many steps in a row counts steps


class Schedulers:
    """The schedulers of a loop's optimizers. `find` them, and then `align` them at each step.

    `counting` are those that follow a count of their own steps, and `plateaus` follow a metric.
    """

    def __init__(self, optimizers: Optimizers) -> None:
        self.counting: list[LRScheduler] = []
        self.plateaus: list[Plateau] = []
        self.saved: dict[str, Any] = {}  # where they stand, for a checkpoint or a joiner
        self._optimizers = optimizers
        self._origin: tuple[list[Any], list[Any]] = [], []

    def find(self) -> None:
        """Looks for the schedulers among all live objects, unless it has found some already."""
        if self.counting:
            return
        groups = self._optimizers.groups
        # A ChainedScheduler has no count, so its parts are stepped. A SequentialLR steps its own.
        ours = [
            each
            for each in instances(LRScheduler)
            if hasattr(each, "last_epoch") and hasattr(each, "optimizer")
            if {*map(id, groups)} & {*map(id, getattr(each.optimizer, "param_groups", ()))}
        ]
        parts = [part for each in ours for part in getattr(each, "_schedulers", ())]
        ours = sorted((s for s in ours if s not in parts), key=lambda s: type(s).__name__)
        self.plateaus = [Plateau(s) for s in ours if isinstance(s, ReduceLROnPlateau)]
        self.counting = [s for s in ours if not isinstance(s, ReduceLROnPlateau)]
        rates = [{key: g[key] for key in ("lr", "momentum", "betas") if key in g} for g in groups]
        self._origin = deepcopy(([each.state_dict() for each in self.counting], rates))

    def align(self, steps: int, *, is_first: bool, has_scaler: bool) -> None:
        """Before a step, brings the schedulers to where the fleet's number of `steps` puts them.

        `is_first` is for the first step of this process. `saved` then tells where they stood before
        the restart, or on another node.
        """
        targets, before = self._positions(), self.saved.get("positions", [])
        steady, uncounted = self.saved.get("steady", 0), self.saved.get("uncounted", 0)
        # A node takes a round's steps again if it was stopped in it, or has lost its gradient.
        taken = self.saved.get("steps", 0) + (not is_first)
        undone = max(0, taken - steps) if steady >= _STEADY else 0
        if not is_first:
            moved = min((new - old for new, old in zip(targets, before, strict=True)), default=0)
            steady, uncounted = (steady + (moved == 1), uncounted) if moved else (0, uncounted + 1)
            targets = [at - undone for at in targets]
        elif len(before) == len(targets):
            targets = [max(at, old - undone) for at, old in zip(targets, before, strict=True)]
        if steady >= _STEADY:
            # A step that a GradScaler skips is no round, but the loop steps its scheduler anyway.
            due = steps - uncounted
            targets = [due if has_scaler else max(at, due) for at in targets]
        self._move_to(targets)
        self.saved = {
            "positions": self._positions(),
            "steady": steady,
            "uncounted": uncounted,
            "steps": steps,
        }

    def rewind(self) -> None:
        """Puts the counting schedulers and their rates back to where `find` found them."""
        states, rates = deepcopy(self._origin)
        for scheduler, state in zip(self.counting, states, strict=True):
            scheduler.load_state_dict(state)
        for group, settings in zip(self._optimizers.groups, rates, strict=False):
            group.update(settings if states else {})

    def _positions(self) -> list[int]:
        return [each.last_epoch for each in self.counting]

    def _move_to(self, targets: list[int]) -> None:
        """Steps each scheduler to its target. To go back, they all start over."""
        if any(at < now for at, now in zip(targets, self._positions(), strict=True)):
            self.rewind()
        lags = [at - now for at, now in zip(targets, self._positions(), strict=True)]
        for done in range(max(lags, default=0)):
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                for scheduler, lag in zip(self.counting, lags, strict=True):
                    if done < lag:
                        scheduler.step()


@dataclass
class Plateau:
    """A ReduceLROnPlateau with the rates that it has set, which its own state leaves out."""

    scheduler: ReduceLROnPlateau

    def state_dict(self) -> dict[str, Any]:
        rates = [group["lr"] for group in self.scheduler.optimizer.param_groups]
        return {"state": self.scheduler.state_dict(), "rates": rates}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(saved["state"])
        for group, lr in zip(self.scheduler.optimizer.param_groups, saved["rates"], strict=False):
            group["lr"] = lr
