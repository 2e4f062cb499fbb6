"""Reading a model's file, and giving a layout its values by name."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, cast

import numpy as np
from safetensors import SafetensorError, deserialize

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Layout, Model, Role, Tensor
from beer_flwr.errors import ConfigError
from beer_flwr.text import plain, some

_DTYPES = {"BOOL": "?", "C64": "<c8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}
# The bits of the fraction, the exponent's bias, and the codes that stand for no finite number.
_BYTE_FLOATS = {
    "F8_E4M3": (3, 7, [127, 255]),
    "F8_E4M3FNUZ": (3, 8, [128]),
    "F8_E5M2": (2, 15, [*range(124, 128), *range(252, 256)]),
    "F8_E5M2FNUZ": (2, 16, [128]),
}


def decode_tensors(content: bytes, source: str) -> dict[str, Array]:
    """The tensors of a safetensors file. Floats of a type that NumPy lacks become float32."""
    try:
        return {
            name: _values(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])
            for name, tensor in deserialize(content)  # type: ignore[no-untyped-call]
        }
    except SafetensorError as error:
        raise ConfigError(
            f"{source} is not a whole safetensors file ({error}). Name a model.safetensors of a "
            "run or of `beer pull`, or save a state_dict with safetensors.torch.save_file."
        ) from None
    except KeyError as error:
        raise ConfigError(
            f"{source} has tensors of the type {error}. Save them as float32."
        ) from None


def _values(data: bytes, dtype: str) -> Array:
    if dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype not in _BYTE_FLOATS:
        return np.frombuffer(data, _DTYPES[dtype])
    bits, bias, not_finite = _BYTE_FLOATS[dtype]
    exponent, fraction = np.divmod(np.arange(128), 2**bits)
    positive = ((exponent > 0) + fraction / 2**bits) * 2.0 ** (exponent.clip(1) - bias)
    table = np.concatenate([positive, -positive], dtype=np.float32)
    table[not_finite] = np.nan
    return table[np.frombuffer(data, np.uint8)]


def load_by_name(
    layout: Layout,
    own: Model,
    saved: Mapping[str, Array],
    source: str,
    without: Sequence[str] = (),
) -> Model:
    """A copy of `own` with the values of the `saved` tensors, which are matched by name.

    It keeps its frozen tensors that `saved` lacks, and those that a pattern in `without` matches.
    """
    # A file may hold tied weights under any one of their names.
    tied = {t.name: saved[key] for t in layout.tensors for key in t.aliases if key in saved}
    saved = {
        name: np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
        for name, array in (tied | dict(saved)).items()
    }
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
    """Whether a frozen tensor keeps its value. Tables of integers and masks belong to the code."""
    array = saved.get(tensor.name)
    constant = array is None or array.dtype.kind != "f" or not is_finite(array)
    return tensor.role is Role.FROZEN and constant


def _misfit(fault: str) -> ConfigError:
    return ConfigError(
        f"{fault} Tensors are matched by name. List those that are to keep the task's initial "
        "values in training.start-without."
    )
