"""Trial batches, which show whether each example's gradient is its own. Nothing of them leaves.

Clipping bounds an example's influence only if it has none on the other examples' gradients. So two
batches get the same first half and the same random state, and those rows must come out equal.
"""

import logging
import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from beer_flwr.errors import ConfigError
from beer_flwr.torch.dpsgd.per_example import FREEZE_IT, Rows
from beer_flwr.torch.dpsgd.sampling import Examples

log = logging.getLogger(__name__)

_SAME, _ROUNDING = 1e-3, 0.05  # the second allows for half precision


class Rehearsal:
    """Call `batch` and `judge` in turn, until it is `over`."""

    def __init__(
        self, model: nn.Module, parameters: Mapping[str, Tensor], examples: Examples, rows: int
    ) -> None:
        self.over, self.rows = False, rows
        self._model, self._parameters, self._examples = model, parameters, examples
        half = examples.any(rows // 2)
        # Both have the same examples, so that a collate_fn pads both alike.
        varied, same = (half * 3)[:rows], half + half[:1] * (rows - len(half))
        self._trials = [varied, same, varied]
        self._norms: list[Tensor] = []
        self._rewind = _random_state()
        self._buffers: dict[str, Tensor] = {}
        self._totals: dict[str, Tensor] = {}  # as autograd has them, whatever the loop does next
        self._hooks: list[RemovableHandle] = []

    def batch(self) -> Any:
        self.stop()
        self._buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        self._totals = {}
        self._hooks = [
            p.register_hook(partial(self._add, name))  # type: ignore[no-untyped-call]
            for name, p in self._parameters.items()
            if p.requires_grad
        ]
        self._rewind()
        return self._examples.load(self._trials[len(self._norms)])

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def judge(self, gradients: Mapping[Tensor, Rows]) -> None:
        self.stop()
        self._require_same_buffers()
        self._require_whole(gradients)
        found = [gradients[p].norms().cpu() for p in self._parameters.values() if p in gradients]
        norms = torch.stack(found).norm(dim=0) if found else torch.zeros(self.rows)
        self._norms.append(norms[: self.rows // 2])
        first, *later = self._norms
        same = bool(later) and torch.allclose(first, later[-1], _SAME, 1e-9, equal_nan=True)
        self.over = same or len(later) == 2
        if len(later) == 2 and same:
            raise ConfigError(
                "[privacy]: an example's gradient depends on the others in its batch, so clipping "
                "cannot bound it. The model must treat each example alone, and the loss must be "
                "the plain mean of one term for each. With class weights or ignored labels, use "
                "reduction='none' and then .mean()."
            )
        if len(later) == 2:
            log.warning(
                "the same batch gave other gradients from the same random state, so it could not "
                "be checked that the model and the loss treat each example alone. [privacy] holds "
                "only if they do."
            )

    def _add(self, name: str, gradient: Tensor) -> None:
        self._totals[name] = self._totals.get(name, 0) + gradient.to_dense().float()

    def _require_whole(self, gradients: Mapping[Tensor, Rows]) -> None:
        mean = torch.full((self.rows,), 1 / self.rows)
        scale = sum(float(rows.norms().mean()) for rows in gradients.values())
        for name, total in self._totals.items():
            rows = gradients.get(self._parameters[name])
            missing = total - rows.sum(mean) if rows else total
            if missing.norm() > _ROUNDING * (rows.norms().mean() if rows else 0) + _SAME * scale:
                raise ConfigError(
                    f"[privacy]: a part of the gradient of {name!r} does not pass through its "
                    "layer's forward(), so it belongs to no example. Give a penalty on the weights "
                    f"to the optimizer as weight_decay, and leave torch.compile out. {FREEZE_IT}"
                )

    @torch.no_grad()
    def _require_same_buffers(self) -> None:
        changed = [
            (name, buffer, old)
            for name, buffer in self._model.named_buffers()
            if (old := self._buffers.get(name)) is not None and not _equal(old, buffer)
        ]
        for _, buffer, old in changed:
            buffer.data = old  # or the node's last checkpoint would keep it
        for name, *_ in changed:
            raise ConfigError(
                f"[privacy]: {name!r} changes with the data, without noise, and would carry one "
                "batch into the next. Remove it, or keep it constant."
            )


def _equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.to_dense().nan_to_num(), b.to_dense().nan_to_num())


def _random_state() -> Callable[[], None]:
    """Returns what puts the global generators back to where they are now."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]

    def rewind() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(cuda)

    return rewind
