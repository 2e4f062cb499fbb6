"""What becomes of each thing that a module holds: it is trained, shared, kept local or refused."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from beer_flwr.core.layout import Role
from beer_flwr.errors import ConfigError
from beer_flwr.tasks.patterns import matching
from beer_flwr.torch.shared.tensors import is_dense, is_plain

_EXACT_IN_FLOAT32 = 2**24
_SHARDED = {"FSDPModule", "FullyShardedDataParallel", "DTensor"}  # by name: they import slowly


class Inventory:
    """Gives each of a module's tensors its role. A tied one is listed under its first name.

    `constant`, `averaged`, `local` and `trained` are the user's names or glob patterns.

    A parameter is trained if it requires a gradient and, where `optimized` is given, is among
    those, or if the user says that it will be. A buffer that the module leaves out of its
    `state_dict` is none of the fleet's business.

    Attributes:
        roles: those of the tensors that the fleet shares.
        saved_as: for each key of the `state_dict`, the name of its tensor.
        all_trained: `trained`, which the fleet trains together, and `trained_locally`.
    """

    def __init__(
        self,
        module: nn.Module,
        optimized: Collection[torch.Tensor] | None,
        *,
        constant: Iterable[str] = (),
        averaged: Iterable[str] = (),
        local: Iterable[str] = (),
        trained: Iterable[str] = (),
    ) -> None:
        self._parts: dict[str, nn.Module] = dict(module.named_modules(remove_duplicate=False))
        parameters: dict[str, torch.Tensor] = dict(module.named_parameters())
        buffers = {
            name: buffer
            for name, buffer in module.named_buffers()
            if name.rpartition(".")[2] not in self._owner(name)._non_persistent_buffers_set
        }
        tensors: dict[str, torch.Tensor] = {**parameters, **buffers}
        _require_values(tensors, self._parts.values())
        if optimized is not None and not set(optimized) <= set(parameters.values()):
            raise ConfigError(
                "the optimizer has a parameter that the model lacks. Make the optimizer from this "
                "model, or gather all modules in one, such as an nn.ModuleDict."
            )
        self.saved_as = _sources(module, tensors)
        everything = {name: name for name in tensors} | self.saved_as
        self.local = {everything[key] for key in matching("local", local, everything, "tensor")}
        thawable = {key: name for key, name in everything.items() if name in parameters}
        later = {thawable[key] for key in matching("trained", trained, thawable, "parameter")}
        self.all_trained = {
            name: p
            for name, p in sorted(parameters.items())
            if name in later or (p.requires_grad and (optimized is None or p in optimized))
        }
        self.trained = {n: p for n, p in self.all_trained.items() if n not in self.local}
        self.trained_locally = {n: p for n, p in self.all_trained.items() if n in self.local}
        self._names = {p: name for name, p in parameters.items()}
        _require_trainable(self.trained)
        # They have no effect on a trained model, so they are not worth any bytes.
        self.batch_counters = [name for name in buffers if name.endswith("num_batches_tracked")]

        others = {
            key: name
            for key, name in everything.items()
            if name not in self.local and name not in self.trained
        }
        for name in (*self.trained, *others.values()):
            self._require_shareable(name, tensors.get(name))
        constant = {others[k] for k in matching("constant", constant, others, "untrained tensor")}
        averaged = {others[k] for k in matching("averaged", averaged, others, "untrained tensor")}
        averaged |= {n for n in buffers if n in others and self._has_mean(n, buffers[n])} - constant
        self.roles = dict.fromkeys(self.trained, Role.TRAINED) | {
            name: Role.BUFFER if name in averaged else Role.FROZEN
            for name in others.values()
            if name not in self.batch_counters
        }

    def require_trained(self, parameters: Iterable[torch.Tensor]) -> None:
        """Refuses a parameter that the loop has thawed or added without naming it at the start."""
        if others := set(parameters).difference(self.all_trained.values()):
            name = min(self._names.get(p, "a new parameter") for p in others)
            raise ConfigError(
                f"{name!r} was not trained when the node joined, so the nodes share it only at the "
                f"start. Name what the loop trains later, as in join(..., trained=[{name!r}]), and "
                "begin a new run. With training.start-from = 'last', that loses no progress."
            )

    def tensor(self, name: str) -> Any:
        """The module's present tensor of that name. Modules may replace their buffers."""
        return getattr(self._owner(name), name.rpartition(".")[2])

    def _owner(self, name: str) -> nn.Module:
        return self._parts[name.rpartition(".")[0]]

    def _is_observer(self, name: str) -> bool:
        """Whether it is a statistic of quantization-aware training."""
        return hasattr(self._owner(name), "calculate_qparams")

    def _has_mean(self, name: str, buffer: torch.Tensor) -> bool:
        """Whether averaging it makes sense: for a counter or a flag, but not a mask or indices."""
        if buffer.is_floating_point() or buffer.is_complex():
            return is_plain(buffer)
        counts = buffer.numel() == 1 and abs(buffer.item()) < _EXACT_IN_FLOAT32
        return counts or self._is_observer(name)

    def _require_shareable(self, name: str, tensor: torch.Tensor | None) -> None:
        keep = f"To let each node keep its own, pass local=[{name!r}]."
        if tensor is None:
            raise ConfigError(
                f"{name!r} is in the model's state_dict, but is no parameter or buffer, "
                f"so the fleet cannot share it. {keep}"
            )
        if not is_dense(tensor):
            kind = "quantized" if tensor.is_quantized else "sparse or nested"
            raise ConfigError(f"{name!r} is {kind}, and the fleet shares dense tensors. {keep}")
        unset = tensor.is_floating_point() and self._is_observer(name)
        if unset and not (tensor.numel() and is_plain(tensor)):
            raise ConfigError(
                f"{name!r} belongs to a quantization observer that has seen no data, and will "
                "change its shape. Run the model on one batch first."
            )


def _sources(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each key of the state_dict, the name of the tensor that it holds, or else the key.

    A hook may rename the entries, or put copies in their place.
    """
    names = {id(tensor): name for name, tensor in tensors.items()}
    by_key: dict[str, torch.Tensor] = {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }
    sources = {}
    for key, entry in module.state_dict(keep_vars=True).items():
        own = by_key.get(key)
        if own is not None and own is not entry and is_dense(own) and is_dense(entry):
            entry = own if torch.equal(own.to(entry), entry) else entry
        source = names.get(id(entry), key)
        if source in tensors and id(entry) not in names:
            raise ConfigError(
                f"a state_dict hook changes the values of {key!r}, so the saved model would be "
                "wrong. Register the hook after training."
            )
        sources[key] = source
    return sources


def _require_values(tensors: Mapping[str, torch.Tensor], parts: Iterable[nn.Module]) -> None:
    kinds = {kind.__name__ for each in (*parts, *tensors.values()) for kind in type(each).__mro__}
    if kinds & _SHARDED:
        raise ConfigError(
            "the model is sharded, by FSDP or as DTensors, and a node needs whole tensors. "
            "Pass a model that is not sharded. DistributedDataParallel is fine."
        )
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ConfigError(f"{name!r} has no shape yet. Run the model on one batch first.")
        if tensor.is_meta:
            raise ConfigError(f"{name!r} is on the meta device. Load the model's weights first.")


def _require_trainable(trained: Mapping[str, torch.Tensor]) -> None:
    owners: dict[tuple[torch.device, int], str] = {}
    for name, p in trained.items():
        address = is_dense(p) and p.data_ptr()  # 0 on a device that shows no addresses
        if address and (other := owners.setdefault((p.device, address), name)) != name:
            raise ConfigError(
                f"{other!r} and {name!r} are two parameters in the same memory. "
                "Tie them by using one in both places, as in `b.weight = a.weight`."
            )
    if not any(p.numel() for p in trained.values()):
        raise ConfigError("there is nothing to train: every parameter is frozen or local.")
