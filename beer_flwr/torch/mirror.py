"""A module's tensors as the fleet sees them: named float32 arrays, each with a role."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import nn

from beer_flwr.core.layout import Array, Layout, Model, Role, Tensor, Vector, rows_are_cheap
from beer_flwr.errors import ConfigError, suggestion


def to_array(tensor: torch.Tensor) -> Array:
    """Floats become float32. The array shares the tensor's memory where it can."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype).numpy()


def to_tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements="W"))  # torch has no read-only tensors


class Mirror:
    """Copies values between a module, on any device and in any float dtype, and a layout.

    A parameter is trained if it requires a gradient and, where `optimized` is given, is among
    those. `constant` holds patterns for the float buffers that never change.
    """

    def __init__(
        self,
        module: nn.Module,
        optimized: Collection[torch.Tensor] | None = None,
        constant: Iterable[str] = (),
    ) -> None:
        if not isinstance(module, nn.Module):
            raise ConfigError(f"the model must be a torch.nn.Module, not {type(module).__name__}.")
        self.module: nn.Module = getattr(module, "_orig_mod", module)  # inside torch.compile
        # These list a tied tensor once, under its first name.
        parameters = dict(self.module.named_parameters())
        buffers = dict(self.module.named_buffers())
        _require_usable(parameters, buffers)
        if optimized is not None and not set(optimized) <= set(parameters.values()):
            raise ConfigError(
                "the optimizer has a parameter that the model lacks. Make the optimizer from this "
                "model, or gather all modules in one, such as an nn.ModuleDict."
            )
        saved = self._state_dict()
        persistent = set(saved.values())
        # A buffer that holds infinities is a mask, and has no mean.
        buffers = {
            name: buffer
            for name, buffer in buffers.items()
            if buffer in persistent and buffer.is_floating_point() and buffer.isfinite().all()
        }
        shared = {name: p for name, p in parameters.items() if p.is_floating_point()} | buffers
        self.trained = {
            name: p
            for name, p in parameters.items()
            if p.requires_grad and (optimized is None or p in optimized)
        }
        _require_trainable(self.trained)
        self.roles = self._roles(shared, buffers.keys() - _matching(buffers, constant))
        self.layout = Layout.of(self._describe(name, tensor) for name, tensor in shared.items())

        names = {tensor: name for name, tensor in shared.items()}
        self._saved_as = {key: names[tensor] for key, tensor in saved.items() if tensor in names}
        self._places = {name: self._place(name) for name in shared}

    def __getitem__(self, name: str) -> torch.Tensor:
        """Looked up each time, since modules replace their buffers as well as change them."""
        tensor: torch.Tensor = getattr(*self._places[name])
        return tensor

    @property
    def device(self) -> torch.device:
        """Where the module's inputs belong."""
        return next(self.module.parameters()).device

    def names(self, role: Role) -> list[str]:
        return [tensor.name for tensor in self.layout.select(role)]

    def arrays(self, role: Role) -> Mapping[str, Array]:
        """A live view, which holds no copy."""
        return _Arrays(self, self.names(role))

    def model(self) -> Model:
        """The module's present values."""
        for name in self._places:
            if not self[name].isfinite().all():
                raise ConfigError(f"the parameter {name!r} is not finite. Initialize it first.")
        x, buffers = (self.layout.flatten(self.arrays(r), r) for r in (Role.TRAINED, Role.BUFFER))
        return Model(x, buffers, self.arrays(Role.FROZEN))

    @torch.no_grad()
    def write(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self[name].copy_(to_tensor(array))

    @torch.no_grad()
    def read(self, arrays: Mapping[str, Array]) -> None:
        """Takes over what has changed since `write`. The rest keeps its float32 precision."""
        for name, array in arrays.items():
            tensor, master = self[name].cpu(), torch.from_numpy(array)
            if tensor.dtype != torch.float32:
                tensor = torch.where(tensor == master.to(tensor.dtype), master, tensor)
            master.copy_(tensor)

    @torch.no_grad()
    def gradient(self) -> Vector:
        """What `backward` has left, with zeros where it left nothing."""
        gradient = np.zeros(self.layout.size(), np.float32)
        for name, view in self.layout.views(gradient).items():
            if (grad := self.trained[name].grad) is not None:
                torch.from_numpy(view).copy_(grad.cpu().to_dense())
        return gradient

    def export(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Every tensor of the module's `state_dict`: those of the layout are from `arrays`."""
        return {
            key: arrays[self._saved_as[key]] if key in self._saved_as else to_array(tensor).copy()
            for key, tensor in self._state_dict().items()
        }

    def _state_dict(self) -> dict[str, torch.Tensor]:
        entries = self.module.state_dict(keep_vars=True).items()
        return {key: value for key, value in entries if isinstance(value, torch.Tensor)}

    def _place(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self.module.get_submodule(path), attribute

    def _roles(self, shared: Iterable[str], changing: Collection[str]) -> dict[str, str]:
        """As a Task states them."""
        tables = {
            part.weight
            for part in self.module.modules()
            if isinstance(part, nn.Embedding | nn.EmbeddingBag)
        }
        roles = {name: "embedding" for name, p in self.trained.items() if p in tables}
        untrained = (name for name in shared if name not in self.trained)
        return roles | {name: "buffer" if name in changing else "frozen" for name in untrained}

    def _describe(self, name: str, tensor: torch.Tensor) -> Tensor:
        shape = tuple(tensor.shape)
        role = Role.TRAINED if name in self.trained else Role(self.roles[name])
        by_row = self.roles.get(name) == "embedding" or rows_are_cheap(shape)
        return Tensor(name, shape, role, by_row)


class _Arrays(Mapping[str, Array]):
    def __init__(self, mirror: Mirror, names: Iterable[str]) -> None:
        self._mirror = mirror
        self._names = dict.fromkeys(names)

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        return to_array(self._mirror[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _matching(buffers: Collection[str], patterns: Iterable[str]) -> set[str]:
    matches: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (found := {name for name in buffers if fnmatchcase(name, pattern)}):
            hint = suggestion(pattern, buffers) if buffers else "The model has none."
            raise ConfigError(f"constant: {pattern!r} matches no float buffer. {hint}")
        matches |= found
    return matches


def _require_usable(
    parameters: Mapping[str, torch.Tensor], buffers: Mapping[str, torch.Tensor]
) -> None:
    for name, tensor in {**parameters, **buffers}.items():
        if nn.parameter.is_lazy(tensor):
            raise ConfigError(f"{name!r} has no shape yet. Run the model on one batch first.")
        if tensor.is_meta:
            raise ConfigError(f"{name!r} is on the meta device. Load the model's weights first.")
        if name in parameters and tensor.is_complex():
            raise ConfigError(
                f"{name!r} is complex. Keep it as a real parameter, "
                "and call torch.view_as_complex on it in `forward`."
            )


def _require_trainable(trained: Mapping[str, torch.Tensor]) -> None:
    owners: dict[tuple[torch.device, int], str] = {}
    for name, p in trained.items():
        address = p.data_ptr()  # 0 on a device that shows no addresses
        if address and (other := owners.setdefault((p.device, address), name)) != name:
            raise ConfigError(
                f"{other!r} and {name!r} are two parameters in the same memory. "
                "Tie them by using one in both places, as in `b.weight = a.weight`."
            )
    if not any(p.numel() for p in trained.values()):
        raise ConfigError("there is nothing to train: every parameter is frozen.")
