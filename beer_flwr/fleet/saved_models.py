"""Reading a model's file, and giving a layout its values by name."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, cast

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Layout, Model, Role, Tensor
from beer_flwr.errors import ConfigError
from beer_flwr.text import plain, some


def decode_tensors(content: bytes, source: str) -> dict[str, Array]:
    try:
        return safetensors.numpy.load(content)
    except SafetensorError as error:
        raise ConfigError(
            f"{source} is not a whole safetensors file ({error}). Name a model.safetensors of a "
            "run or of `beer pull`, or save a state_dict with safetensors.torch.save_file."
        ) from None
    except (KeyError, TypeError) as error:
        raise ConfigError(
            f"{source} has tensors of the type {error}. Save them as float32."
        ) from None


def fitted(
    layout: Layout,
    own: Model,
    saved: Mapping[str, Array],
    source: str,
    without: Sequence[str] = (),
) -> Model:
    """`own` keeps the frozen tensors that `saved` lacks, and those that `without` matches."""
    for pattern in without:
        if not any(_matches(tensor, [pattern]) for tensor in layout.tensors):
            known = some(tensor.name for tensor in layout.tensors)
            raise ConfigError(f"training.start-without: {pattern!r} matches none of {known}.")
    taken = [t for t in layout.tensors if not _matches(t, without) and not _stays(t, saved)]
    if missing := [repr(tensor.name) for tensor in taken if tensor.name not in saved]:
        spare = sorted(saved.keys() - {tensor.name for tensor in layout.tensors})
        others = f" It has {plain(some(map(repr, spare), 4))} instead." if spare else ""
        raise _misfit(f"{source} lacks the model's {some(missing, 4)}.{others}")
    model, frozen = own.copy(), {}
    views = layout.views(model.x) | layout.views(model.buffers, Role.BUFFER)
    for tensor in taken:
        with np.errstate(over="ignore"):
            name, values = tensor.name, saved[tensor.name].astype(np.float32, copy=False)
        if values.shape != tensor.shape:
            raise _misfit(
                f"{source} has {name!r} with shape {values.shape}, and the model with "
                f"{tensor.shape}."
            )
        if not is_finite(values):
            raise ConfigError(f"{source} has values in {name!r} that are not finite.")
        if name in views:
            views[name][...] = values
        elif not np.array_equal(values, own.frozen[name]):
            frozen[name] = values
    if frozen:
        model.frozen = ChainMap(frozen, cast(Any, own.frozen))
    return model


def _matches(tensor: Tensor, patterns: Sequence[str]) -> bool:
    return any(tensor.name == each or fnmatchcase(tensor.name, each) for each in patterns)


def _stays(tensor: Tensor, saved: Mapping[str, Array]) -> bool:
    """Tables of integers and masks belong to the code. A layout holds them in another form."""
    array = saved.get(tensor.name)
    constant = array is None or array.dtype.kind != "f" or not is_finite(array)
    return tensor.role is Role.FROZEN and constant


def _misfit(fault: str) -> ConfigError:
    return ConfigError(
        f"{fault} Tensors are matched by name. List those that are to keep the task's initial "
        "values in training.start-without."
    )
