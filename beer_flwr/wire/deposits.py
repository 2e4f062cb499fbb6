"""The tensors of a deposit: a model's file, and what else a late node needs to rebuild it."""

from collections.abc import Mapping

import numpy as np

from beer_flwr.core.layout import Array, Layout, Model, Role

_OWN = "beer/"
_MARKS = f"{_OWN}marks"


def with_the_model(
    file: Mapping[str, Array], layout: Layout, model: Model, marks: bytes
) -> dict[str, Array]:
    """A task's `export` may have renamed, rounded or left out some of what the fleet trains."""
    shared = layout.views(model.x) | layout.views(model.buffers, Role.BUFFER)
    added = {
        f"{_OWN}tensors/{name}": values
        for name, values in shared.items()
        if name not in file or not np.array_equal(file[name], values)
    }
    return {**file, **added, _MARKS: np.frombuffer(marks, np.uint8)}


def model_file(deposit: Mapping[str, Array]) -> dict[str, Array]:
    return {name: array for name, array in deposit.items() if not name.startswith(_OWN)}


def model_tensors(deposit: Mapping[str, Array]) -> tuple[dict[str, Array], bytes]:
    """By the layout's names, and the marks of the frozen ones, which the file need not hold."""
    added = {
        name.removeprefix(f"{_OWN}tensors/"): array
        for name, array in deposit.items()
        if name.startswith(f"{_OWN}tensors/")
    }
    return model_file(deposit) | added, deposit[_MARKS].tobytes() if _MARKS in deposit else b""
