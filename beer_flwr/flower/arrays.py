"""An app's arrays: their order and types, and which of them BEER trains."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from flwr import app as flower

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Layout, Model, Role, Tensor, rows_are_cheap
from beer_flwr.errors import ConfigError, DivergedError, TaskError
from beer_flwr.tasks.patterns import matching

Arrays = dict[str, Array]

_STATISTIC = re.compile(r"(running|moving)_(mean|var)|batch_stats")


def from_record(record: flower.ArrayRecord, *, strict: bool = True) -> Arrays:
    """A record's arrays. Unless `strict`, those that are not NumPy's are left out."""
    arrays = {}
    for name, array in record.items():
        with suppress(*() if strict else (TypeError, ValueError, EOFError)):
            arrays[name] = array.numpy()
    return arrays


def to_record(arrays: Mapping[str, Array]) -> flower.ArrayRecord:
    return flower.ArrayRecord({name: flower.Array(np.asarray(a)) for name, a in arrays.items()})


def by_shape(returned: Sequence[Array], given: Arrays) -> Arrays:
    """Names for a plain list. If it is shorter, each takes the next given array of its shape."""
    if len(returned) == len(given):
        return dict(zip(given, returned, strict=True))
    names, found = iter(given), {}
    for array in returned:
        fits = (
            n for n in names if given[n].shape == array.shape or given[n].size == array.size == 1
        )
        if (name := next(fits, None)) is None:
            raise TaskError(
                f"fit() was given {len(given)} arrays, and returned {len(returned)} that are not "
                "some of those in their order."
            )
        found[name] = array
    return found


@dataclass(frozen=True)
class ArraySpec:
    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Role | None  # None for integers: constants, and counters that stay on their node


@dataclass(frozen=True)
class Schema:
    """The arrays in the app's own order, on which apps that pass plain lists rely."""

    entries: tuple[ArraySpec, ...]

    @classmethod
    def of(
        cls, arrays: Arrays, *, buffers: Sequence[str] = (), frozen: Sequence[str] = ()
    ) -> "Schema":
        """Gives each array its role. `buffers` and `frozen` are patterns, such as "body.*"."""
        roles = dict.fromkeys(_statistics(arrays), Role.BUFFER)
        roles |= dict.fromkeys(_matching("buffers", buffers, arrays), Role.BUFFER)
        roles |= dict.fromkeys(_matching("frozen", frozen, arrays), Role.FROZEN)
        entries = []
        for name, array in arrays.items():
            if array.dtype.kind not in "fiub" or np.isnan(array).any():
                raise ConfigError(f"the initial array {name!r} must hold real numbers.")
            if not is_finite(array):
                roles[name] = Role.FROZEN  # a mask
            # The mean of integers is a float, as under FedAvg.
            is_averaged = array.dtype.kind != "f" and roles.get(name) is Role.BUFFER
            dtype = np.dtype(np.float64) if is_averaged else array.dtype
            role = roles.get(name, Role.TRAINED) if dtype.kind == "f" else None
            entries.append(ArraySpec(name, array.shape, dtype.name, role))
        schema = cls(tuple(entries))
        if not schema.layout.size():
            raise ConfigError("the initial arrays hold no floats to train.")
        return schema

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(
            Tensor(entry.name, entry.shape, entry.role, rows_are_cheap(entry.shape))
            for entry in self.entries
            if entry.role
        )

    def names(self, *roles: Role | None) -> list[str]:
        return [entry.name for entry in self.entries if entry.role in roles]

    def model(self, arrays: Arrays) -> Model:
        """The arrays as a Model, whose `frozen` also holds the integers."""
        rest = {name: arrays[name] for name in self.names(Role.FROZEN, None)}
        return Model(self.layout.flatten(arrays), self.layout.flatten(arrays, Role.BUFFER), rest)

    @np.errstate(over="ignore")
    def for_app(self, values: Mapping[str, Array], without: Collection[str] = ()) -> Arrays:
        """The arrays in the app's own order and types."""
        specs = (entry for entry in self.entries if entry.name not in without)
        return {entry.name: np.asarray(values[entry.name], entry.dtype) for entry in specs}

    def integers(self, returned: Arrays) -> Arrays:
        """The integer arrays of a reply, in their first shape and type."""
        local = (entry for entry in self.entries if entry.role is None)
        return {e.name: returned[e.name].astype(e.dtype).reshape(e.shape) for e in local}

    def gradient(self, given: Arrays, returned: Arrays) -> Arrays:
        """What a train handler took away from each trained array."""
        self._check(given, returned)
        wide = {name: np.result_type(given[name], np.float32) for name in self.names(Role.TRAINED)}
        return {name: np.subtract(given[name], returned[name], dtype=wide[name]) for name in wide}

    def _check(self, given: Arrays, returned: Arrays) -> None:
        if unknown := returned.keys() - given.keys():
            raise TaskError(
                f"the app's reply has the unknown array {min(unknown)!r}. "
                "It must return arrays under the names that it was given."
            )
        for entry in self.entries:
            array = returned[entry.name]
            # PyTorch apps commonly turn a counter of shape () into one of shape (1,).
            if array.shape != entry.shape and (entry.role or array.size != given[entry.name].size):
                raise TaskError(
                    f"the app returned {entry.name!r} with shape {array.shape}, "
                    f"but was given shape {entry.shape}."
                )
            if entry.role is not Role.FROZEN and not is_finite(array):
                raise DivergedError(f"the app returned {entry.name!r} with non-finite values")
            if not entry.role and array.size > 1 and (array != given[entry.name]).any():
                raise TaskError(
                    f"the app changed the integers in {entry.name!r}, which would stay on this "
                    "node. List that array in `buffers`, and the nodes average it as FedAvg does."
                )
            if entry.role is Role.FROZEN and not np.allclose(array, given[entry.name], 1e-6, 0):
                fix = "Take it out of `frozen`."
                if not is_finite(given[entry.name]):
                    fix = "An array with infinities cannot be trained. Use a large finite number."
                raise TaskError(f"the app changed {entry.name!r}. {fix}")


def _matching(setting: str, patterns: Sequence[str], arrays: Arrays) -> set[str]:
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise ConfigError(f"{setting}: must be a list of names or patterns, such as ['body.*'].")
    return matching(setting, patterns, arrays, "array")


def _statistics(arrays: Arrays) -> list[str]:
    """BatchNorm's means and variances. Compressed, a variance could turn negative.

    A plain list has no names, but PyTorch puts them before a counter, and Keras starts them at 0
    and 1 after a scale of 1 and an offset of 0. A wrong guess costs only a few bytes.
    """
    if not all(name.isdigit() for name in arrays):
        return [name for name in arrays if _STATISTIC.search(name)]
    names, values = list(arrays), list(arrays.values())
    found = []
    for i in range(len(values) - 1):
        mean, variance = values[i : i + 2]
        if mean.ndim != 1 or mean.shape != variance.shape:
            continue
        counted = any(a.size == 1 and a.dtype.kind == "i" for a in values[i + 2 : i + 3])
        fresh = i >= 2 and all(
            array.shape == mean.shape and (array == start).all()
            for array, start in zip(values[i - 2 : i + 2], (1, 0, 0, 1), strict=True)
        )
        if counted or fresh:
            found += names[i : i + 2]
    return found
