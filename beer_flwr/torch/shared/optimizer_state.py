"""The optimizers' state, for a checkpoint and for a node that joins a mesh.

It is a set of arrays, one of which holds a JSON index to the others. Nothing is pickled, since a
joiner gets it from another device.
"""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Payload
from beer_flwr.errors import ConfigError, PayloadError
from beer_flwr.fleet.storage import tensor_bytes
from beer_flwr.torch.shared.extra_state import ExtraState
from beer_flwr.torch.shared.group_settings import another_optimizer
from beer_flwr.torch.shared.manual_settings import ManualSettings
from beer_flwr.torch.shared.schedulers import Schedulers
from beer_flwr.torch.shared.stepper import Stepper
from beer_flwr.torch.shared.tensors import to_array, to_tensor
from beer_flwr.wire.parcels import most_optimizer_bytes

log = logging.getLogger(__name__)

FORMAT = 1

_INDEX = "torch"


class OptimizerState:
    """Saves and loads the optimizers' state, with the loop's schedulers and changed settings.

    A checkpoint also has what belongs to this node alone: BatchNorm's counters, and `extra`.
    """

    def __init__(self, stepper: Stepper) -> None:
        self.manual, self.schedulers = ManualSettings(stepper), Schedulers(stepper.optimizers)
        self.extra = ExtraState(stepper.flat)
        self.stepper, self._optimizers = stepper, stepper.optimizers
        self.steps = 0  # that a loop in `join` has taken in this process
        self._warn_once = cache(log.warning)

    def private_state(self) -> dict[str, Array]:
        """The arrays for a checkpoint."""
        flat = self.stepper.flat
        counters = {"counters": {name: flat[name] for name in flat.inventory.batch_counters}}
        try:
            arrays = self._arrays(self._state(flat.inventory.all_trained) | counters)
        except TypeError as error:
            self._warn_once("checkpoints leave out the optimizer's state, since %s", str(error))
            arrays = self._arrays({"state": {}} | counters)
        return arrays | self.extra.save()

    def restore(self, private_state: Mapping[str, Array]) -> None:
        if _INDEX not in private_state:
            return
        index, flat = _index(private_state), self.stepper.flat
        if index["format"] > FORMAT:
            raise ConfigError("the checkpoint is from a newer release. Upgrade beer-flwr.")
        if index["optimizer"] == self._optimizers.kind:
            self._load(index, flat.inventory.all_trained)
        else:
            log.warning("the checkpoint is of another optimizer, so this one starts afresh")
        for name in index.get("counters", {}).keys() & flat.inventory.batch_counters:
            flat[name].copy_(index["counters"][name])
        self.extra.restore(private_state)

    def shared_state(self) -> Payload:
        """The bytes for a joiner. On the mesh, all nodes have the same for shared parameters."""
        content = b""
        with suppress(TypeError):  # it holds more than tensors and numbers
            content = tensor_bytes(self._arrays(self._state(self.stepper.flat.trained)))
        if not 0 < len(content) <= most_optimizer_bytes(self.stepper.flat.layout):
            content = tensor_bytes(self._arrays({"state": None}))
        return np.frombuffer(content, np.uint8)

    def adopt_state(self, state: Payload) -> None:
        try:
            arrays = safetensors.numpy.load(state.tobytes())
            if not all(map(is_finite, arrays.values())):
                raise ValueError("it is not finite")
            index = _index(arrays)
            if (ours := self._optimizers.kind) != index["optimizer"]:
                raise ConfigError(another_optimizer(" ".join(ours), " ".join(index["optimizer"])))
            if index["state"] is None:
                raise ConfigError(
                    "the state of the fleet's optimizer is too large to hand to a node that joins, "
                    "or holds more than tensors and numbers. Use training.algorithm = 'beer'."
                )
            self._load(index, self.stepper.flat.trained)
        except (
            SafetensorError,
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
            RuntimeError,
        ) as error:
            raise PayloadError(f"an optimizer state that cannot be loaded ({error})") from None

    def _state(self, parameters: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        keys = self.stepper.groups.state_keys
        return {
            "state": {
                name: base.state[p]
                for base in self._optimizers.bases
                for name, p in parameters.items()
                if p in base.state
            },
            "groups": [{k: g[k] for k in sorted(keys & g.keys())} for g in self._optimizers.groups],
        }

    def _arrays(self, content: Mapping[str, object]) -> dict[str, Array]:
        """`content` as its tensors and a JSON index. Any other object raises a TypeError."""
        arrays: dict[str, Array] = {}

        def refer(value: object) -> dict[str, str]:
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"it holds a {type(value).__name__}")
            arrays[key := str(len(arrays))] = to_array(value.to_dense())
            return {"$tensor": key}

        index = {"format": FORMAT, "optimizer": self._optimizers.kind, "tuning": self.manual.save()}
        text = json.dumps({**index, "schedulers": self.schedulers.saved, **content}, default=refer)
        return arrays | {_INDEX: np.frombuffer(text.encode(), np.uint8)}

    def _load(self, index: Mapping[str, Any], parameters: Mapping[str, torch.Tensor]) -> None:
        """Loads the state. The groups keep the script's settings, so a restart can change `lr`."""
        names, entries = {p: name for name, p in parameters.items()}, index["state"] or {}
        with self._optimizers.holding(parameters.values()):
            for base in self._optimizers.bases:
                order = enumerate(p for group in base.param_groups for p in group["params"])
                states = {
                    i: entries.get(names[p]) if p in names else base.state.get(p) for i, p in order
                }
                state = {i: each for i, each in states.items() if each}
                self.stepper.load_state(base, base.state_dict() | {"state": state})
        for group, saved in zip(self._optimizers.groups, index.get("groups", ()), strict=False):
            group.update({key: saved[key] for key in saved.keys() - {"params", "lr"}})
            self.stepper.groups.state_keys |= saved.keys() - {"params", "lr"}
        if not self.steps:  # a loop that is under way has a schedule of its own
            self.manual.restore(index.get("tuning", {}))
            self.schedulers.saved = index.get("schedulers", {})


def _index(arrays: Mapping[str, Array]) -> dict[str, Any]:
    def resolve(entry: dict[str, Any]) -> Any:
        return to_tensor(arrays[entry["$tensor"]]) if "$tensor" in entry else entry

    return dict(json.loads(arrays[_INDEX].tobytes(), object_hook=resolve))
