"""A model's file as a run's result: where it can, it only names the tensors that it consists of.

A task's `export` may rename, tie, widen or add tensors. The index says which of the file's tensors
are those of the fleet's model, so a reader that gets the model from the log can rebuild the file.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from beer_flwr.core.layout import Array, Layout, Model, Role
from beer_flwr.wire.codec import digest

LARGE_BYTES = 16 << 20  # A model or a frozen base over this size travels only where it is needed.

_OWN = "beer/"
_INDEX, _MARKS, _TENSOR = f"{_OWN}index", f"{_OWN}marks", f"{_OWN}tensors/"


class Reference(NamedTuple):
    """A tensor of the file is the model's tensor `name`, in this type and shape."""

    name: str
    dtype: str
    shape: list[int]
    checksum: str

    def of(self, values: Array | None) -> Array | None:
        """The file's tensor, if these are its values."""
        if values is None or values.size != np.prod(self.shape):
            return None
        with np.errstate(all="ignore"):
            array = values.astype(self.dtype, copy=False).reshape(self.shape)
        return array if _checksum(array) == self.checksum else None


class ModelFile:
    """The content of a result: literal tensors, the model's tensors, and the index."""

    def __init__(self, content: Mapping[str, Array]) -> None:
        self.content = content
        index = json.loads(content[_INDEX].tobytes()) if _INDEX in content else {}
        self.references = {key: Reference(*each) for key, each in index.items()}

    @classmethod
    def of(
        cls, file: Mapping[str, Array], layout: Layout, model: Model, marks: bytes, *, in_log: bool
    ) -> "ModelFile":
        """Describes a file. The model is left out if it is `in_log`, a large frozen base always."""
        shared = layout.views(model.x) | layout.views(model.buffers, Role.BUFFER)
        is_large = 4 * layout.size(Role.FROZEN) > LARGE_BYTES
        known = model.named(layout) if in_log or is_large else shared
        by_digest = {digest([values]): name for name, values in known.items()}
        content = {} if in_log else {_TENSOR + name: values for name, values in shared.items()}
        index = {}
        for key, array in file.items():
            name = by_digest.get(digest([array]), key) if array.dtype.kind == "f" else key
            reference = Reference(name, array.dtype.str, [*array.shape], _checksum(array))
            if (is_large and key in model.frozen) or reference.of(known.get(name)) is not None:
                index[key] = reference
            else:
                content[key] = array
        encoded = {_INDEX: json.dumps(index, separators=(",", ":")).encode(), _MARKS: marks}
        return cls(content | {key: np.frombuffer(each, np.uint8) for key, each in encoded.items()})

    @property
    def frozen_marks(self) -> bytes:
        return self.content[_MARKS].tobytes() if _MARKS in self.content else b""

    def model_tensors(self) -> dict[str, Array]:
        """The tensors that the result holds itself, by the layout's names."""
        own = (key for key in self.content if key.startswith(_TENSOR))
        return self._literal() | {key.removeprefix(_TENSOR): self.content[key] for key in own}

    def rebuild(self, model: Mapping[str, Array], base: Mapping[str, Array]) -> dict[str, Array]:
        """The file, less the tensors that neither the fleet's `model` nor the `base` file has."""
        file, model = self._literal(), {**self.model_tensors(), **model}
        for key, reference in self.references.items():
            for values in (model.get(reference.name), base.get(key), base.get(reference.name)):
                if (array := reference.of(values)) is not None:
                    file[key] = array
                    break
        return file

    def _literal(self) -> dict[str, Array]:
        return {key: array for key, array in self.content.items() if not key.startswith(_OWN)}


def _checksum(array: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).ravel().view(np.uint8).data).hexdigest()[:32]
