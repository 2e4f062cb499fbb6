"""Converting single tensors: to and from NumPy, and to the dtype in which a node computes."""

import numpy as np
import torch

from beer_flwr.core.layout import Array


def working_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which a node holds its values: single precision, unless they are integers."""
    if tensor.is_complex():
        return torch.complex64
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def is_dense(value: object) -> bool:
    """Whether it is a tensor that NumPy, and so a model's file, can hold."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it holds finite floats, as the wire needs them."""
    has_floats = is_dense(tensor) and (tensor.is_floating_point() or tensor.is_complex())
    return has_floats and bool(tensor.to(working_dtype(tensor)).isfinite().all())


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if torch.is_tensor(tensor) and tensor.is_complex() else tensor


def to_array(tensor: torch.Tensor, *, exact: bool = False) -> Array:
    """A tensor in its working dtype, sharing memory where it can. With `exact`, float64 stays."""
    dtype = torch.float64 if exact and tensor.dtype == torch.float64 else working_dtype(tensor)
    return tensor.detach().to("cpu", dtype).numpy(force=True)


def shaped_like(p: torch.Tensor, values: Array) -> torch.Tensor:
    """Values from the layout, with a parameter's device and strides. It shares memory if it can."""
    given = torch.from_numpy(values)
    given = torch.view_as_complex(given) if p.is_complex() else given
    fits = (p.device, p.stride()) == (given.device, given.stride())
    return given if fits else torch.empty_like(p, dtype=given.dtype).copy_(given)


def converted(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy in `dtype`, or else in the working one.

    On a CPU its memory is NumPy's, whose huge pages cost a tenth of what torch's small ones do.
    """
    dtype = dtype or working_dtype(tensor)
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.numel()):
        return tensor.to(dtype, copy=True)
    memory = torch.from_numpy(np.empty(tensor.numel() * dtype.itemsize, np.uint8))
    return memory.view(dtype).view(tensor.shape).copy_(tensor)


def to_tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements="W"))  # torch has no read-only tensors
