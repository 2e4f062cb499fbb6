"""An app's arrays: their order and types, and which of them BEER trains."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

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


def by_position(arrays: Iterable[Array]) -> Arrays:
    """A plain list's arrays under the names "0", "1" and so on."""
    return {str(position): array for position, array in enumerate(arrays)}


def by_shape(returned: Sequence[Array], given: Arrays) -> Arrays:
    """Names the plain list that an app has returned, after the arrays that it was given.

    If the list is shorter, each array takes the name of the next given one of its shape.
    """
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
    """One of an app's arrays, with the type in which the app gets it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Role | None  # None for integers: constants, and counters that stay on their node

    def check(self, given: Array, returned: Array) -> None:
        """Raises unless the app's training has treated this array as its role allows."""
        # PyTorch apps commonly turn a counter of shape () into one of shape (1,).
        if returned.shape != self.shape and (self.role or returned.size != given.size):
            raise TaskError(
                f"the app returned {self.name!r} with shape {returned.shape}, "
                f"but was given shape {self.shape}."
            )
        if self.role is not Role.FROZEN and not is_finite(returned):
            raise DivergedError(f"the app returned {self.name!r} with non-finite values")
        if not self.role and returned.size > 1 and (returned != given).any():
            raise TaskError(
                f"the app changed the integers in {self.name!r}, which would stay on this "
                "node. List that array in `buffers`, and the nodes average it as FedAvg does."
            )
        if self.role is Role.FROZEN and not np.allclose(returned, given, 1e-6, 0):
            raise TaskError(
                f"the app changed {self.name!r}. Take it out of `frozen`."
                if is_finite(given)
                else f"the app changed {self.name!r}. An array with infinities cannot be trained. "
                "Use a large finite number."
            )


@dataclass(frozen=True)
class Schema:
    """Describes an app's arrays in its own order, on which apps that pass plain lists rely."""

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
        return {
            entry.name: np.asarray(values[entry.name], entry.dtype)
            for entry in self.entries
            if entry.name not in without
        }

    def integers(self, returned: Arrays) -> Arrays:
        """The integer arrays of a reply, in their first shape and type."""
        return {
            entry.name: returned[entry.name].astype(entry.dtype).reshape(entry.shape)
            for entry in self.entries
            if entry.role is None
        }

    def gradient(self, given: Arrays, returned: Arrays) -> Arrays:
        """What a train handler took away from each trained array, once its reply is checked."""
        if unknown := returned.keys() - given.keys():
            raise TaskError(
                f"the app's reply has the unknown array {min(unknown)!r}. "
                "It must return arrays under the names that it was given."
            )
        for entry in self.entries:
            entry.check(given[entry.name], returned[entry.name])
        return {
            name: np.subtract(given[name], returned[name], dtype=np.result_type(given[name], "f"))
            for name in self.names(Role.TRAINED)
        }


def _matching(setting: str, patterns: Sequence[str], arrays: Arrays) -> set[str]:
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise ConfigError(f"{setting}: must be a list of names or patterns, such as ['body.*'].")
    return matching(setting, patterns, arrays, "array")


def _statistics(arrays: Arrays) -> list[str]:
    """The names of BatchNorm's means and variances. A compressed variance could be negative.

    A plain list has no names, but PyTorch puts them before a counter, and Keras starts them at 0
    and 1 after a scale of 1 and an offset of 0. A wrong guess costs only a few bytes.
    """
    if not all(name.isdigit() for name in arrays):
        return [name for name in arrays if _STATISTIC.search(name)]
    names, values = list(arrays), list(arrays.values())
    found = []
    for i, (mean, variance) in enumerate(pairwise(values)):
        counted = any(a.size == 1 and a.dtype.kind == "i" for a in values[i + 2 : i + 3])
        fresh = i >= 2 and all(
            array.shape == mean.shape and (array == start).all()
            for array, start in zip(values[i - 2 : i + 2], (1, 0, 0, 1), strict=True)
        )
        if mean.ndim == 1 and mean.shape == variance.shape and (counted or fresh):
            found += names[i : i + 2]
    return found
