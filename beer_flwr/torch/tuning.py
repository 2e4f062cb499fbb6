"""The settings in the optimizers' parameter groups, and what the training loop does to them."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

import torch

from beer_flwr.torch.descent import Descent
from beer_flwr.torch.optimizers import Group

_IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable"}  # may differ by device
_LONGEST_TEXT = 80

Value = float | bool | str | None


class _Place(NamedTuple):
    group: Group
    key: str
    part: int | None  # within a tuple, such as Adam's betas

    @property
    def value(self) -> Value:
        value = self.group[self.key] if self.part is None else self.group[self.key][self.part]
        if isinstance(value, bool | str):
            return value
        is_number = isinstance(value, Real) or (torch.is_tensor(value) and value.numel() == 1)
        return float(value) if is_number else None

    def set(self, value: Any) -> None:
        old = self.group[self.key]
        if self.part is not None:
            value = type(old)(value if i == self.part else each for i, each in enumerate(old))
        self.group[self.key] = old.new_full(old.shape, value) if torch.is_tensor(old) else value


class Tuning:
    """A setting has a name such as "0.lr" or "1.betas.0", which is the same on all nodes.

    Its first value is the one that it had when the node joined.
    """

    def __init__(self, descent: Descent) -> None:
        self.steps = 0  # of this loop
        self.sets_rate = False  # the loop, or a scheduler, has assigned a rate between two steps
        self._descent, self._optimizers = descent, descent.optimizers
        groups = _shared_groups(descent)
        self._members = [members for members, _, _ in groups]
        self._places: dict[str, _Place] = {}
        for number, (_, group, defaults) in enumerate(groups):
            for key in sorted((defaults.keys() | {"lr"}) & group.keys() - _IMPLEMENTATION):
                if isinstance(group[key], tuple | list):
                    for index in range(len(group[key])):
                        self._places[f"{number}.{key}.{index}"] = _Place(group, key, index)
                else:
                    self._places[f"{number}.{key}"] = _Place(group, key, None)
        self._first = {name: _first_value(place) for name, place in self._places.items()}
        self._changed: frozenset[str] = frozenset()  # ever. The network thread reads it
        self._resumed: dict[str, float] = {}
        self._rates: dict[str, tuple[object, Value]] = {}
        self._mark_rates()

    def description(self) -> dict[str, str]:
        """By key. It leaves out the keys whose values move as the run goes."""
        moving = {self._places[name].key for name in self._changed} | self._descent.state_in_groups
        values, kind = defaultdict(list), self._optimizers.kind
        for name, place in self._places.items():
            values[place.key].append(self._first[name])
        # Only the switches that are on, since releases of torch add new ones.
        switches = {key for key, each in values.items() if set(map(type, each)) == {bool}}
        implied = {"decoupled_weight_decay"} if "AdamW" in kind else set()
        on: list[Value] = [key for key in sorted(switches - implied) if any(values[key])]
        described = {
            "optimizer": _text([" ".join(kind)]),
            "grouping": f"{zlib.crc32(repr(self._members).encode()):08x}",
            "max_grad_norm": _text([self._descent.max_grad_norm]),
        }
        if not switches & moving:
            described["variant"] = _text(on) or "plain"
        return described | {
            key: _text(values[key]) for key in sorted(values.keys() - switches - moving)
        }

    def changes(self) -> dict[str, float]:
        """The present values of the numbers that the loop, or its scheduler, has ever changed."""
        values = {name: place.value for name, place in self._places.items()}
        self._changed |= {name for name, value in values.items() if value != self._first[name]}
        state = self._descent.state_in_groups
        return {
            name: value
            for name, value in values.items()
            if name in self._changed and type(value) is float
            if self._places[name].key not in state
        }

    def note_step(self) -> None:
        self.resume()
        self.sets_rate |= bool(self.steps and self._assigned_rates())
        self.steps += 1
        self._mark_rates()

    @contextmanager
    def overruled(self, changes: Mapping[str, float]) -> Iterator[None]:
        """Meanwhile the groups have these changes in place of the loop's."""
        own, before = self.changes(), []
        for name, place in self._places.items():
            wanted = changes.get(name, self._first[name])
            is_setting = (
                type(place.value) is float and place.key not in self._descent.state_in_groups
            )
            if (name in own or name in changes) and is_setting and wanted != place.value:
                before.append((place, place.group[place.key]))
                place.set(wanted)
        try:
            yield
        finally:
            for place, value in reversed(before):
                place.group[place.key] = value

    def save(self) -> dict[str, Any]:
        """For a checkpoint or a joiner."""
        changes = self.changes() | self._resumed
        values = {name: [self._first[name], value] for name, value in changes.items()}
        scheduled = self._optimizers.scheduled
        return {
            "changes": values,
            "by_hand": self.sets_rate and not scheduled,
            "scheduled": scheduled,
        }

    def restore(self, saved: Mapping[str, Any] | None) -> None:
        """Only what the script begins with as it did before, so a restart can change a value."""
        if not saved or self.steps:
            return
        same = {
            name: float(value)
            for name, (first, value) in saved["changes"].items()
            if first == self._first.get(name) and type(first) is float and math.isfinite(value)
        }
        self._changed |= same.keys()
        self.sets_rate = bool(saved["by_hand"])
        self._resumed = {} if saved["scheduled"] else same

    def resume(self) -> None:
        """Puts back what the loop had set by hand, unless it has set that again.

        This waits until the loop begins, since a script may first read the values as its base.
        """
        resumed, self._resumed = self._resumed, {}
        if resumed and not self._optimizers.scheduled:
            for name in resumed.keys() - self._assigned_rates():
                if self._places[name].value == self._first[name]:
                    self._places[name].set(resumed[name])

    def _mark_rates(self) -> None:
        """A new object for each, so that an assignment shows even if it keeps the value."""
        for name, place in self._places.items():
            if place.key == "lr":
                if type(rate := place.group["lr"]) is float:
                    place.group["lr"] = rate * 1.0
                self._rates[name] = place.group["lr"], place.value

    def _assigned_rates(self) -> set[str]:
        return {
            name
            for name, (marked, value) in self._rates.items()
            if self._places[name].value != value
            or (type(marked) is float and self._places[name].group["lr"] is not marked)
        }


def _shared_groups(descent: Descent) -> list[tuple[list[str], Group, Mapping[str, Any]]]:
    """Each with its shared parameters' names, by which it is sorted, and with its defaults."""
    names = {p: name for name, p in descent.mirror.trained.items()}
    groups = [
        (sorted(names[p] for p in group["params"] if p in names), group, core.defaults)
        for core in descent.optimizers.cores
        for group in core.param_groups
    ]
    return sorted((each for each in groups if each[0]), key=lambda each: each[0])


def _first_value(place: _Place) -> Value:
    """A scheduler may have moved the rate already."""
    scheduled = place.key == "lr" and "initial_lr" in place.group
    return (place._replace(key="initial_lr") if scheduled else place).value


def _text(values: list[Value]) -> str:
    """Six digits, since a tensor holds a rate in float32."""
    text = ", ".join(f"{v:g}" if type(v) in (int, float) else str(v) for v in values)
    if len(text) > _LONGEST_TEXT:
        return f"{text[:_LONGEST_TEXT]}... (checksum {zlib.crc32(text.encode()):08x})"
    return text
