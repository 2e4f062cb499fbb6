"""A module's tensors as the fleet sees them: named float32 arrays, each with a role."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from beer_flwr.core.layout import Array, Layout, Model, Role, Tensor, Vector, rows_are_cheap
from beer_flwr.errors import ConfigError
from beer_flwr.torch.shared.inventory import Inventory
from beer_flwr.torch.shared.tensors import (
    as_real,
    is_dense,
    is_plain,
    shaped_like,
    to_array,
    to_tensor,
    working_dtype,
)


class FlatModule:
    """Copies values between a module, on any device and in any dtype, and a layout.

    The wire carries finite floats only. So a frozen tensor of integers, or a mask with
    infinities, is packed: each two of its bytes are one float. A complex tensor has a last axis
    of two. `choices` are the names and patterns that Inventory takes.
    """

    def __init__(
        self,
        module: nn.Module,
        optimized: Collection[torch.Tensor] | None = None,
        **choices: Iterable[str],
    ) -> None:
        if not isinstance(module, nn.Module):
            raise ConfigError(f"the model must be a torch.nn.Module, not {type(module).__name__}.")
        self.module = _unwrapped(module)
        self.inventory = inventory = Inventory(self.module, optimized, **choices)
        self.trained = inventory.trained  # in the layout's order
        self.idle: set[torch.Tensor] = set()  # those that the last gradient had no values for
        self.loaded: Vector | None = None  # the very `x` that a training loop was handed
        self._shapes = {name: self[name].shape for name in inventory.roles}
        self._checksums = {
            name: _checksum(self[name])
            for name, role in inventory.roles.items()
            if role is Role.FROZEN
        }
        self._checks = 0
        self._packed = {name for name in self._checksums if not is_plain(self[name])}
        embeddings = (nn.Embedding, nn.EmbeddingBag)
        tables = {part.weight for part in self.module.modules() if isinstance(part, embeddings)}
        # The roles in the words of a Task.
        self.roles = {name: "embedding" for name, p in self.trained.items() if p in tables} | {
            name: role.value for name, role in inventory.roles.items() if role is not Role.TRAINED
        }
        self.aliases: dict[str, tuple[str, ...]] = {}
        for key, name in inventory.saved_as.items():
            self.aliases[name] = (*self.aliases.get(name, ()), key)
        self.layout = Layout.of(map(self._describe, inventory.roles))

    def __getitem__(self, name: str) -> torch.Tensor:
        return as_real(self.inventory.tensor(name))

    @property
    def device(self) -> torch.device:
        """Where the module's inputs belong."""
        return next(self.module.parameters()).device

    def names(self, role: Role) -> list[str]:
        return [tensor.name for tensor in self.layout.select(role)]

    def array(self, name: str) -> Array:
        """A tensor's present values as the layout has them."""
        array = to_array(self[name])
        if name not in self._packed:
            return array
        return np.frombuffer(array.tobytes() + bytes(array.nbytes % 2), "<u2").astype(np.float32)

    def arrays(self, role: Role) -> Mapping[str, Array]:
        """The tensors of a role, each read from the module when it is looked up."""
        return _LiveArrays(self, self.names(role))

    def model(self) -> Model:
        """The module's present values."""
        for name in (*self.trained, *self.names(Role.BUFFER)):
            if not self[name].float().isfinite().all():
                raise ConfigError(f"the parameter {name!r} is not finite. Initialize it first.")
        x, buffers = (self.layout.flatten(self.arrays(r), r) for r in (Role.TRAINED, Role.BUFFER))
        return Model(x, buffers, self.arrays(Role.FROZEN))

    @torch.no_grad()
    def write(self, arrays: Mapping[str, Array]) -> None:
        """Copies arrays of the layout into the module."""
        for name, array in arrays.items():
            tensor = self._unchanged_in_shape(name)
            if 0 in tensor.stride():  # its elements share memory, as after `expand`
                tensor = self.inventory.tensor(name)
                tensor.data = tensor.contiguous()
            self[name].copy_(to_tensor(self._unpacked(name, array)))
            if name in self._checksums:
                self._checksums[name] = _checksum(self[name])

    def require_constant(self, *, last: bool = False) -> None:
        """Raises if a frozen tensor has changed since it was written. Call it at each step.

        A change through `.data` leaves no trace in torch, so this compares the values. A frozen
        base can be large, so it does that at steps 1, 2, 4, 8 and so on, and at the last.
        """
        self._checks += 1
        is_due = last or self._checks.bit_count() == 1
        for name, checksum in self._checksums.items() if is_due else ():
            if _checksum(self[name]) != checksum:
                raise ConfigError(
                    f"{name!r} has changed, but the fleet trains only the parameters of the "
                    "optimizers that it was given."
                    if self[name].requires_grad
                    else f"{name!r} has changed, but it is not trained, so the nodes share it only "
                    f"at the start. Pass averaged=[{name!r}] to average it in every round, or "
                    f"local=[{name!r}] to let each node keep its own."
                )

    def require_no_buffers(self) -> None:
        """Refuses averaged buffers, which in private training would travel without noise."""
        for name in self.names(Role.BUFFER):
            raise ConfigError(
                f"{name!r} would be averaged without the noise of private training. Pass "
                f"constant=[{name!r}] if it never changes, or else remove it."
            )

    @torch.no_grad()
    def read(self, arrays: Mapping[str, Array]) -> None:
        """Copies changed values into `arrays`. The others keep their float32 precision."""
        for name, array in arrays.items():
            tensor, master = self._unchanged_in_shape(name).cpu(), torch.from_numpy(array)
            if tensor.dtype != torch.float32:
                written = to_tensor(self._unpacked(name, array)).to(tensor.dtype)
                tensor = torch.where(tensor == written, master, tensor.float())
            master.copy_(tensor)

    def parts(self, x: Vector) -> dict[torch.Tensor, Array]:
        """Each trained parameter's view into a vector like the model."""
        return dict(zip(self.trained.values(), self.layout.views(x).values(), strict=True))

    def holds(self, x: Vector) -> bool:
        """Whether the trained parameters are still as they were written from `x`."""
        return all(
            torch.equal(p, shaped_like(p, part).to(p.dtype)) for p, part in self.parts(x).items()
        )

    def masters(self, x: Vector) -> dict[torch.Tensor, torch.Tensor]:
        """The unrounded values of parameters of other dtypes, in the memory of `x` if possible."""
        return {
            p: shaped_like(p, v) for p, v in self.parts(x).items() if p.dtype != working_dtype(p)
        }

    @torch.no_grad()
    def store(self, x: Vector, values: Mapping[torch.Tensor, torch.Tensor | None]) -> Vector:
        """Copies a tensor for each of some trained parameters into its part of `x`."""
        for p, part in self.parts(x).items():
            if (own := values.get(p)) is not None:
                torch.from_numpy(part).copy_(as_real(own.cpu().to_dense().resolve_conj()))
        return x

    def store_weights(self, x: Vector, masters: Mapping[torch.Tensor, torch.Tensor]) -> Vector:
        """Copies the trained parameters into `x`. One that has a master is taken from that."""
        return self.store(x, {p: masters.get(p, p) for p in self.trained.values()})

    def gradient(self, gradients: Mapping[torch.Tensor, torch.Tensor | None]) -> Vector:
        """The gradients as one vector. Parameters without one get zeros, and become `idle`."""
        self.idle = {p for p in self.trained.values() if gradients.get(p) is None}
        return self.store(np.zeros(self.layout.size(), np.float32), gradients)

    def export(self, arrays: Mapping[str, Array], *, frozen: bool = True) -> dict[str, Array]:
        """The module's `state_dict` with the values of `arrays`, less what is local."""
        left_out = self.inventory.local.union(() if frozen else self.names(Role.FROZEN))
        return {
            key: _as_saved(
                self._unpacked(name, arrays[name]) if name in arrays else self.array(name).copy(),
                self.inventory.tensor(name),
            )
            for key, name in self.inventory.saved_as.items()
            if name not in left_out
        }

    def local_entries(self) -> dict[str, Any]:
        """The entries of the module's `state_dict` that stay on this node."""
        saved_as, local = self.inventory.saved_as, self.inventory.local
        return {
            k: entry for k, entry in self.module.state_dict().items() if saved_as.get(k) in local
        }

    def local_arrays(self) -> dict[str, Array]:
        """The local entries that a model's file can hold."""
        return {k: to_array(e, exact=True) for k, e in self.local_entries().items() if is_dense(e)}

    def snapshot(self, model: Model, *, frozen: bool) -> dict[str, Array]:
        """The module's dense entries, with `model`'s finer values where it has rounded them."""
        shared = self.export(model.named(self.layout), frozen=frozen)
        return self.local_arrays() | {
            key: shared[key]
            if torch.equal(to_tensor(shared[key]).to(entry), entry)
            else to_array(entry, exact=True)
            for key, entry in self.module.state_dict().items()
            if key in shared
        }

    def _unpacked(self, name: str, array: Array) -> Array:
        """An array of the layout, with the tensor's own kind of numbers."""
        tensor = self[name]
        if tensor.is_floating_point() and name not in self._packed:
            return array
        dtype = to_array(torch.empty(0, dtype=tensor.dtype)).dtype
        if name not in self._packed:
            return np.asarray(np.rint(array), dtype)
        return np.frombuffer(array.astype("<u2").tobytes(), dtype, tensor.numel()).reshape(
            tensor.shape
        )

    def _unchanged_in_shape(self, name: str) -> torch.Tensor:
        tensor, shape = self[name], self._shapes[name]
        if getattr(tensor, "shape", None) != shape:
            raise ConfigError(
                f"{name!r} no longer has the shape {tuple(shape)} that the nodes agreed on. Run "
                f"the model on one batch first, or keep it on each node with local=[{name!r}]."
            )
        return tensor

    def _describe(self, name: str) -> Tensor:
        shape = self.array(name).shape if name in self._packed else tuple(self[name].shape)
        by_row = self.roles.get(name) == "embedding" or rows_are_cheap(shape)
        return Tensor(name, shape, self.inventory.roles[name], by_row, self.aliases.get(name, ()))


class _LiveArrays(Mapping[str, Array]):
    """Reads each array from the module when it is looked up, so that no copy of it is kept."""

    def __init__(self, flat: FlatModule, names: Iterable[str]) -> None:
        self._flat, self._names = flat, {name: name for name in names}

    def __getitem__(self, name: str) -> Array:
        return self._flat.array(self._names[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _checksum(tensor: torch.Tensor) -> int:
    content = tensor.detach().cpu().contiguous().view(-1)
    return zlib.crc32(content.view(torch.uint8).numpy().data) if content.numel() else 0


def _as_saved(array: Array, tensor: torch.Tensor) -> Array:
    """An array in the dtype of a model's file: the tensor's, but at least single precision."""
    if tensor.is_complex():
        return np.ascontiguousarray(array, np.float32).view(np.complex64)[..., 0]
    return array.astype(np.float64) if tensor.dtype == torch.float64 else array


def _unwrapped(module: nn.Module) -> nn.Module:
    """The module inside torch.compile, DDP or Opacus, whose tensors have their plain names."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(module.module)
    is_opacus = type(module).__module__.startswith("opacus.")
    inner = getattr(module, "_module" if is_opacus else "_orig_mod", None)
    return module if inner is None else _unwrapped(inner)
