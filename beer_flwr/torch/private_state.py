"""What a node keeps across a restart: optimizer state and the module's counters.

It is a set of arrays, one of which holds a JSON index to the others.
"""

import json
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Payload
from beer_flwr.errors import ConfigError, PayloadError
from beer_flwr.fleet.storage import tensor_bytes
from beer_flwr.torch.descent import Descent
from beer_flwr.torch.mirror import to_array, to_tensor

log = logging.getLogger(__name__)

FORMAT = 1

_INDEX = "torch"


class PrivateState:
    def __init__(self, descent: Descent) -> None:
        self._descent = descent
        self._warned = False

    def save(self) -> dict[str, Array]:
        arrays: dict[str, Array] = {}

        def refer(value: object) -> dict[str, str]:
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"it holds a {type(value).__name__}")
            key = str(len(arrays))
            arrays[key] = to_array(value)
            return {"$tensor": key}

        optimizer, trained = self._descent.optimizer, self._descent.mirror.trained
        state = {name: optimizer.state[p] for name, p in trained.items() if p in optimizer.state}
        index = {"format": FORMAT, "optimizer": self._kind(), "counters": self._counters()}
        try:
            text = json.dumps(index | {"state": state}, default=refer)
        except TypeError as error:
            if not self._warned:
                log.warning("checkpoints leave out the optimizer's state, since %s", error)
            self._warned = True
            arrays.clear()
            text = json.dumps(index | {"state": {}}, default=refer)
        return arrays | {_INDEX: np.frombuffer(text.encode(), np.uint8)}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        if _INDEX not in arrays:
            return

        def resolve(entry: dict[str, Any]) -> Any:
            return to_tensor(arrays[entry["$tensor"]]) if "$tensor" in entry else entry

        index = json.loads(arrays[_INDEX].tobytes(), object_hook=resolve)
        if index["format"] > FORMAT:
            raise ConfigError("the checkpoint is from a newer release. Upgrade beer-flwr.")
        for name, counter in self._counters().items():
            counter.copy_(index["counters"].get(name, counter))
        if index["optimizer"] != self._kind():
            log.warning("the checkpoint is of another optimizer, so this one starts afresh")
            return
        optimizer = self._descent.optimizer
        names = {p: name for name, p in self._descent.mirror.trained.items()}
        order = [names.get(p) for group in optimizer.param_groups for p in group["params"]]
        state = {i: index["state"][name] for i, name in enumerate(order) if name in index["state"]}
        # The groups stay as the script has made them, so that a restart can change `lr`.
        self._descent.load_state(optimizer.state_dict() | {"state": state})

    def encode(self) -> Payload:
        """For a node that joins a mesh, where the state follows from shared values alone."""
        return np.frombuffer(tensor_bytes(self.save()), np.uint8)

    def decode(self, payload: Payload) -> None:
        try:
            arrays = safetensors.numpy.load(payload.tobytes())
            if not all(map(is_finite, arrays.values())):
                raise ValueError("it is not finite")
            self.restore(arrays)
        except (SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise PayloadError(f"an optimizer state that cannot be loaded ({error})") from None

    def _kind(self) -> list[object]:
        """The optimizer's class, and the settings that decide which entries its state has."""
        optimizer = self._descent.optimizer
        switches = {
            key
            for group in optimizer.param_groups
            for key in ("momentum", "amsgrad", "centered")
            if group.get(key)
        }
        return [type(optimizer).__name__, *sorted(switches)]

    def _counters(self) -> dict[str, torch.Tensor]:
        buffers = self._descent.mirror.module.named_buffers()
        return {name: b for name, b in buffers if b.ndim == 0 and b.dtype == torch.int64}
