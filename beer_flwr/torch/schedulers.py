"""Keeping the learning rate of a node that restarts, or joins late, at the fleet's.

A scheduler that counts steps is moved to the fleet's count by stepping it. That needs none of its
state, so a restart can still change its settings.
"""

import logging
import warnings
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import ConfigError
from beer_flwr.torch.instances import instances
from beer_flwr.torch.lengths import resizings
from beer_flwr.torch.optimizers import Group, Optimizers

log = logging.getLogger(__name__)

_STEADY = 2  # so many steps in a row that each moved a scheduler by one show its pace
_HASTY = 8  # GradScaler does not skip a step between each two of so many
_ONE_RATE = "On the mesh, all nodes must take each step at the same learning rate."
_WAY_OUT = "or train on a graph, with training.algorithm = 'beer'."


class Schedulers:
    def __init__(self, optimizers: Optimizers) -> None:
        self._plateaus: list[Plateau] = []
        self._optimizers = optimizers
        self._counting: list[LRScheduler] = []
        self._looked = self._plateaus_taken = False
        self._saved: dict[str, Any] = {}  # from the checkpoint
        self._positions: list[int] | None = None  # at the previous step
        self._steady = self._hasty = 0
        self._lengths: set[int] = set()  # all that the run has had, in rounds
        self._rounds = 0  # the length that they were last fitted to
        self._origin: _Snapshot | None = None
        self._latest: _Snapshot | None = None

    @property
    def found(self) -> bool:
        return bool(self._counting or self._plateaus)

    def notice(self) -> None:
        """Early, before a step that GradScaler skips has moved a scheduler."""
        if not self._looked and self._optimizers.scheduled:
            self._look()

    def align(self, steps: int, recipe: Recipe, *, alike: bool) -> None:
        """Before a step, when the fleet has taken `steps`. With `alike`, all take the same one."""
        first = self._positions is None
        if first:
            self._look()
        if alike and self._plateaus:
            raise ConfigError(
                f"ReduceLROnPlateau follows this node's own metric. {_ONE_RATE} "
                f"Use a scheduler that counts steps, {_WAY_OUT}"
            )
        if self._counting and not first:
            self._note_pace(alike)
        # A stop leaves a round or two, which are not worth a new schedule.
        stopping = steps // recipe.local_steps + 2 >= recipe.rounds and recipe.rounds < self._rounds
        if recipe.rounds != self._rounds and not stopping:
            self._fit(recipe)
        if alike:
            self.move_to(steps)
        elif self._steady >= _STEADY:
            self._advance_to([steps] * len(self._counting))
        elif first and len(self._saved.get("positions", ())) == len(self._counting):
            self._advance_to(self._saved.get("positions", ()))
        self._positions = [each.last_epoch for each in self._counting]

    def move_to(self, steps: int) -> None:
        self._rewind_to(steps)
        self._positions = [steps] * len(self._counting)
        self._advance_to(self._positions)
        if self._counting:
            self._latest = _Snapshot(self._counting, self._optimizers.groups)

    def rewind(self) -> None:
        """To where they were first noticed."""
        if self._origin:
            self._origin.restore()

    def take_plateaus(self) -> list["Plateau"]:
        """Once, for the checkpoints."""
        taken, self._plateaus_taken = self._plateaus_taken, True
        return [] if taken else self._plateaus

    def save(self) -> dict[str, Any]:
        if self._positions is None:
            return self._saved
        return {
            "positions": [each.last_epoch for each in self._counting],
            "steady": self._steady,
            "lengths": sorted(self._lengths),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._saved, self._steady = saved, saved.get("steady", 0)
        self._lengths = set(saved.get("lengths", ()))

    def _look(self) -> None:
        groups = {id(group) for group in self._optimizers.groups}

        def is_ours(scheduler: LRScheduler) -> bool:
            its = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
            return any(id(group) in groups for group in its)

        # A ChainedScheduler has no count, so its parts are stepped. A SequentialLR steps its own.
        ours = [s for s in instances(LRScheduler) if hasattr(s, "last_epoch") and is_ours(s)]
        parts = [part for each in ours for part in getattr(each, "_schedulers", ())]
        ours = sorted((s for s in ours if s not in parts), key=lambda s: type(s).__name__)
        self._plateaus = [Plateau(s) for s in ours if isinstance(s, ReduceLROnPlateau)]
        counting = [s for s in ours if not isinstance(s, ReduceLROnPlateau)]
        if counting != self._counting:
            self._counting, self._origin = counting, _Snapshot(counting, self._optimizers.groups)
        self._looked = True

    def _fit(self, recipe: Recipe) -> None:
        """As if the script had made them for the run's present length, and stepped them to here."""
        before, self._rounds = self._rounds, recipe.rounds
        self._lengths |= {recipe.rounds, *(phase.horizon for phase in recipe.schedule)} - {0}
        units = 1, recipe.local_steps  # a scheduler may count rounds or steps
        ends = {unit * old: unit * recipe.rounds for unit in units for old in self._lengths}
        if changes := [change for each in self._counting for change in resizings(each, ends)]:
            positions = [each.last_epoch for each in self._counting]
            self.rewind()
            for change in changes:
                change()
            self._origin, self._latest = _Snapshot(self._counting, self._optimizers.groups), None
            self._advance_to(positions)
            log.info("the loop's scheduler now has the run's length of %d rounds", recipe.rounds)
        elif self._counting and 0 < before < recipe.rounds:
            log.warning(
                "the run now has %d rounds in place of %d, and the loop's scheduler goes on as it "
                "was made. If it has a length, start the script again on every node.",
                *(recipe.rounds, before),
            )

    def _note_pace(self, alike: bool) -> None:
        assert self._positions
        moves = [s.last_epoch - old for s, old in zip(self._counting, self._positions, strict=True)]
        self._hasty = self._hasty + 1 if max(moves) > 1 else 0
        if min(moves) < 1 or self._hasty >= _HASTY:
            self._steady = 0
            if alike:
                odd = next(s for s, move in zip(self._counting, moves, strict=True) if move != 1)
                raise self._out_of_pace(odd)
        elif not self._hasty:
            self._steady += 1

    def _rewind_to(self, steps: int) -> None:
        for snapshot in (self._latest, self._origin, None):
            if not (ahead := [each for each in self._counting if each.last_epoch > steps]):
                return
            if snapshot:
                snapshot.restore()
        raise self._out_of_pace(ahead[0])

    def _advance_to(self, positions: Sequence[int]) -> None:
        lags = [at - s.last_epoch for s, at in zip(self._counting, positions, strict=True)]
        if max(lags, default=0) <= 0:
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped yet
            for done in range(max(lags)):
                for scheduler, lag in zip(self._counting, lags, strict=True):
                    if done < lag:
                        scheduler.step()

    def _out_of_pace(self, scheduler: LRScheduler) -> ConfigError:
        return ConfigError(
            f"{type(scheduler).__name__} does not count the optimizer's steps, and epochs differ "
            f"from node to node. {_ONE_RATE} Give the scheduler its lengths in steps and call its "
            f"step() once after each of the optimizer's, {_WAY_OUT}"
        )


class Plateau:
    """A ReduceLROnPlateau with the rates that it has set, which its own state leaves out."""

    def __init__(self, scheduler: ReduceLROnPlateau) -> None:
        self._scheduler = scheduler

    def state_dict(self) -> dict[str, Any]:
        rates = [group["lr"] for group in self._scheduler.optimizer.param_groups]
        return {"state": self._scheduler.state_dict(), "rates": rates}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(saved["state"])
        for group, lr in zip(self._scheduler.optimizer.param_groups, saved["rates"], strict=False):
            group["lr"] = lr


class _Snapshot:
    def __init__(self, schedulers: Sequence[LRScheduler], groups: Sequence[Group]) -> None:
        self._states = [(each, deepcopy(each.state_dict())) for each in schedulers]
        scheduled = ("lr", "momentum", "betas")
        self._groups = [(g, deepcopy({k: g[k] for k in scheduled if k in g})) for g in groups]

    def restore(self) -> None:
        for scheduler, state in self._states:
            scheduler.load_state_dict(deepcopy(state))
        for group, settings in self._groups:
            group.update(deepcopy(settings))
