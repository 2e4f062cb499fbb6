"""Noticing the settings that a loop assigns by hand, and putting them back after a restart."""

from collections.abc import Mapping
from typing import Any

from beer_flwr.torch.shared.group_settings import assign
from beer_flwr.torch.shared.stepper import Stepper


class ManualSettings:
    """Tracks which settings of the groups have changed since the start of the script.

    A setting has a name such as "0.lr", where groups count in the order of their tensors.
    """

    def __init__(self, stepper: Stepper) -> None:
        self.sets_rate = False  # the loop, or a scheduler, has assigned a rate between two steps
        self._stepper, optimizers = stepper, stepper.optimizers
        names = {p: name for name, p in stepper.flat.trained.items()}
        by_first_name = {
            min(shared): (base, group)
            for base in optimizers.bases
            for group in base.param_groups
            if (shared := [names[p] for p in group["params"] if p in names])
        }
        self._groups = [by_first_name[name] for name in sorted(by_first_name)]
        self._first = self._values()
        self._resumed: dict[str, float] = {}
        self._mark_rates()

    def note_step(self, *, is_first: bool) -> None:
        """Notes whether a rate was assigned since the last call. Call it before each step."""
        self.sets_rate |= not is_first and bool(self._assigned_rates())
        self._mark_rates()

    def save(self) -> dict[str, Any]:
        """For a checkpoint or a joiner: each changed setting, with the value that it began with."""
        values, scheduled = self._values() | self._resumed, self._stepper.optimizers.scheduled
        changes = {n: [first, values[n]] for n, first in self._first.items() if n in values}
        return {
            "changes": changes,
            "by_hand": self.sets_rate and not scheduled,
            "scheduled": scheduled,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Notes what `resume` puts back. A value that the script now begins otherwise is left."""
        self.sets_rate = bool(saved.get("by_hand"))
        self._resumed = {
            name: float(value)
            for name, (first, value) in saved.get("changes", {}).items()
            if value != first == self._first.get(name) and not saved["scheduled"]
        }

    def resume(self) -> None:
        """Puts back what the loop had set by hand, unless it has set that again.

        This waits until the loop begins, since a script may first read the values as its base.
        """
        resumed, self._resumed = self._resumed, {}
        for name in resumed.keys() - self._assigned_rates():
            number, _, key = name.partition(".")
            if self._values().get(name) == self._first[name]:
                assign(self._groups[int(number)][1], key, resumed[name])

    def _values(self) -> dict[str, float]:
        return {
            f"{number}.{name}": value
            for number, (base, group) in enumerate(self._groups)
            for name, value in self._stepper.groups.numbers(base, group).items()
        }

    def _mark_rates(self) -> None:
        """Makes each rate a new object, so that an assignment shows even if it keeps the value."""
        for _, group in self._groups:
            if type(group["lr"]) is float:
                group["lr"] *= 1.0
        self._rates = [(group, group["lr"], float(group["lr"])) for _, group in self._groups]

    def _assigned_rates(self) -> set[str]:
        return {
            f"{number}.lr"
            for number, (group, marked, value) in enumerate(self._rates)
            if group["lr"] is not marked or float(marked) != value
        }
