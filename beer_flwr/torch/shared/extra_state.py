"""The part of a checkpoint that holds objects with a `state_dict`, such as a GradScaler."""

import io
import pickle
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch

from beer_flwr.core.layout import Array
from beer_flwr.errors import ConfigError
from beer_flwr.torch.shared.flat_module import FlatModule

_PREFIX = "kept/"
_LOCAL = "the model's local entries"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class ExtraState:
    """The objects whose state outlasts a restart. The model's local entries are one of them."""

    def __init__(self, flat: FlatModule) -> None:
        self._objects: dict[str, Stateful] = {}
        self._unclaimed: dict[str, Array] = {}  # from the checkpoint, for what is registered later
        if flat.inventory.local:
            load = partial(flat.module.load_state_dict, strict=False)
            self.register(
                _LOCAL, SimpleNamespace(state_dict=flat.local_entries, load_state_dict=load)
            )

    def register(self, name: str, thing: Stateful) -> None:
        """Adds `thing` to later checkpoints, and loads the state that the last one has for it."""
        try:
            _loaded(_stored(thing))
        except (AttributeError, TypeError, pickle.PickleError):
            raise ConfigError(
                f"a checkpoint cannot hold {name}: it needs a state_dict() of tensors, numbers "
                "and strings, and lists and dicts of those."
            ) from None
        if not any(thing is each for each in self._objects.values()):
            self._objects[name] = thing
            self._claim(name)

    def save(self) -> dict[str, Array]:
        states = self._unclaimed | {name: _stored(thing) for name, thing in self._objects.items()}
        return {_PREFIX + name: content for name, content in states.items()}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        self._unclaimed = {
            k.removeprefix(_PREFIX): arrays[k] for k in arrays if k.startswith(_PREFIX)
        }
        for name in self._objects:
            self._claim(name)

    def _claim(self, name: str) -> None:
        if name not in self._unclaimed:
            return
        try:
            self._objects[name].load_state_dict(_loaded(self._unclaimed[name]))
        except (LookupError, RuntimeError, ValueError, pickle.PickleError) as error:
            raise ConfigError(
                f"the checkpoint does not fit {name}: {error}. To start afresh on this node, "
                "give `join` another `state` folder."
            ) from None
        del self._unclaimed[name]


def _stored(thing: Stateful) -> Array:
    file = io.BytesIO()
    torch.save(thing.state_dict(), file)
    return np.frombuffer(file.getvalue(), np.uint8)


def _loaded(content: Array) -> Any:
    return torch.load(io.BytesIO(content.tobytes()), map_location="cpu", weights_only=True)
