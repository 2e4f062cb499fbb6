"""The tensors of a deposit: a model's file, and what else a late node needs to rebuild it."""

from collections.abc import Mapping

import numpy as np

from beer_flwr.core.layout import Array, Layout, Model, Role

_OWN = "beer/"
_MARKS, _BASELESS = f"{_OWN}marks", f"{_OWN}baseless"
_LARGE_BASE_VALUES, _LARGE_BASE_TIMES = 4_000_000, 4


def without_a_large_base(file: Mapping[str, Array], layout: Layout) -> dict[str, Array]:
    """A large frozen part is a pretrained model, which would cost more than the whole run."""
    base = [file[tensor.name] for tensor in layout.select(Role.FROZEN) if tensor.name in file]
    most = max(_LARGE_BASE_VALUES, _LARGE_BASE_TIMES * layout.size())
    if sum(array.size for array in base) <= most:
        return {**file}
    left_out = set(map(id, base))  # also under the names that are tied to them
    rest = {name: array for name, array in file.items() if id(array) not in left_out}
    return rest | {_BASELESS: np.empty(0, np.uint8)}


def lacks_its_base(deposit: Mapping[str, Array]) -> bool:
    return _BASELESS in deposit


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
