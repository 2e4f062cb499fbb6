"""Trial batches, which test that each example's gradient is its own. Nothing of them leaves.

Clipping bounds an example's influence only if it has none on the other examples' gradients. The
first batch has short examples in one half and long ones in the other. It runs again as it is, and
then with each half replaced in turn. The half that stays must keep its gradients.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode

from beer_flwr.errors import ConfigError
from beer_flwr.tasks.random_state import preserve_rng
from beer_flwr.torch.privacy.per_example import FREEZE_IT, Gradients, norms_of
from beer_flwr.torch.privacy.sampling import Examples
from beer_flwr.torch.shared.objects import set_until

TOLERANCE = 1e-3  # Rounding may move the other examples' sum by this share of one gradient.
_HALF_PRECISION, _NUDGE = 0.05, 0.01
_LEAST_LOOKED_AT = 256  # examples, to find short and long ones among

_UNREPEATABLE = (
    "the same batch gave other gradients a second time, or none that is finite, so the examples "
    "cannot be shown to be independent. Carry no state from one batch to the next, and draw from "
    "torch's global generator. On a GPU, call torch.use_deterministic_algorithms(True)."
)
_MIXED = (
    "an example's gradient depends on the others in its batch, so clipping cannot bound it. The "
    "model must treat each example alone, and the loss must be the plain mean of one term for "
    "each. With class weights or ignored labels, use reduction='none' and then .mean()."
)
_PADDED = " The cause may be padding to a batch's longest example: pad all examples to one length."


class TrialBatches:
    """The four trial batches of a loader. Call `batch` and `judge` in turn, until it is `over`."""

    def __init__(
        self, model: nn.Module, parameters: Mapping[str, Tensor], examples: Examples, rows: int
    ) -> None:
        self._model, self._parameters, self._collate = model, parameters, examples.collate
        seen = sorted(examples.load_any(max(rows, _LEAST_LOOKED_AT)), key=_size)
        short, long = seen[: rows // 2], seen[rows // 2 - rows :]
        in_short = torch.arange(rows) < len(short)
        self._halves = torch.stack([in_short, ~in_short])
        # Each has its examples, the halves that must stay the same, and the cause if they do not.
        self._trials = [
            (short + long, [], ""),
            (short + long, [0, 1], _UNREPEATABLE),
            (short + short[:1] * len(long), [0], _MIXED),
            (long[:1] * len(short) + long, [1], _MIXED),
        ]
        self._expected: Tensor | None = None
        self._sizes: set[int] = set()  # of the batches. They differ if examples are padded.
        self._random_state = ExitStack()

    @property
    def over(self) -> bool:
        return not self._trials

    def batch(self, hooks: ExitStack) -> tuple[Any, Tensor]:
        """The next trial batch, and the mask of the rows that count, which is all of them.

        The model is watched and changed until `hooks` is closed.
        """
        self._random_state.close()  # Each trial draws the same random numbers.
        self._random_state.enter_context(preserve_rng(self._model))
        self._buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        self._totals: dict[str, Tensor] = {}  # as autograd has them, whatever the loop does next
        generator = torch.Generator().manual_seed(0)
        for name, p in self._parameters.items():
            if p.requires_grad:
                hooks.enter_context(p.register_hook(partial(self._add, name)))  # type: ignore[no-untyped-call]
                # Weights that start at zero can hide a dependence until the noise has moved them.
                noise = torch.randn(p.shape, generator=generator).to(p)
                set_until(hooks, p, "data", p.data + _NUDGE * noise)
        self._sizes.add(_size(batch := self._collate(self._trials[0][0])))
        hooks.enter_context(_TrialMode())
        return batch, self._halves.any(0)

    def judge(self, found: Mapping[Tensor, Gradients]) -> None:
        """Raises unless the last batch's gradients fit those of the first."""
        self._require_same_buffers()
        norms = norms_of(found.values())
        finite = norms.isfinite()
        self._require_whole(found, float(norms.mean()))
        ordered = [found[p] for p in self._parameters.values() if p in found]
        sums = torch.stack(
            [torch.cat([each.sum(half & finite) for each in ordered]) for half in self._halves]
        )
        _, unchanged, cause = self._trials.pop(0)
        if self.over:
            self._random_state.close()
        if self._expected is None:
            self._expected = sums
        elif sums.shape != self._expected.shape or not (
            (sums - self._expected)[unchanged].norm() <= TOLERANCE * norms[finite].mean()
        ):
            raise ConfigError(f"[privacy]: {cause}{_PADDED * (len(self._sizes) > 1)}")

    def require_like(self, batch: Any, rows: int) -> None:
        """Refuses a padded batch if no trial was padded, since the model may not ignore that."""
        if (
            len(self._sizes) == 1
            and rows == self._halves.shape[1]
            and {_size(batch)} != self._sizes
        ):
            raise ConfigError(f"[privacy]: a batch has another shape than those tried.{_PADDED}")

    def _add(self, name: str, gradient: Tensor) -> None:
        self._totals[name] = self._totals.get(name, 0) + gradient.to_dense().float().cpu().flatten()

    def _require_whole(self, found: Mapping[Tensor, Gradients], scale: float) -> None:
        """The examples' gradients must add up to the one that the loop has computed."""
        rows = self._halves.shape[1]
        for name, total in self._totals.items():
            own = found.get(self._parameters[name])
            missing = total - own.sum(torch.ones(rows)) / rows if own else total
            rounding = _HALF_PRECISION * own.norms().mean() if own else 0
            if missing.norm() > rounding + TOLERANCE * scale:
                raise ConfigError(
                    f"[privacy]: a part of the gradient of {name!r} belongs to no single example. "
                    "Its layer mixes the examples, or it is used outside that layer's forward(). "
                    "Give a penalty on the weights to the optimizer as weight_decay, and leave "
                    f"torch.compile out. {FREEZE_IT}"
                )

    def _require_same_buffers(self) -> None:
        for name, buffer in self._model.named_buffers():
            pair = self._buffers.get(name, buffer), buffer
            if not torch.equal(*(each.to_dense().nan_to_num() for each in pair)):
                for key, each in self._model.named_buffers():  # No checkpoint may keep the change.
                    each.data = self._buffers.get(key, each)
                raise ConfigError(
                    f"[privacy]: {name!r} changes with the data, without noise, and would carry "
                    "one batch into the next. Remove it, or keep it constant."
                )


class _TrialMode(TorchFunctionMode):
    """Sees torch's calls on a trial batch, in this thread alone.

    It turns dropout off, whose masks would differ between batches that are padded differently.
    It also refuses a weighted mean, which mixes examples even if this node has a single class.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (cross_entropy, nll_loss) and not args[1].is_floating_point():
            weighted = kwargs["weight"] is not None or kwargs["ignore_index"] != -100
            if kwargs["reduction"] == "mean" and (weighted or (args[1] == -100).any()):
                raise ConfigError(f"[privacy]: {_MIXED}")
        rate = "p" if "dropout" in getattr(func, "__name__", "") else "dropout_p"
        return func(*args, **kwargs | ({rate: 0.0} if rate in kwargs else {}))


def _size(example: Any) -> int:
    """How many values an example has, in whatever containers."""
    if isinstance(example, Mapping):
        return _size([*example.values()])
    if isinstance(example, Sequence):
        return len(example) if isinstance(example, str) else sum(map(_size, example))
    return int(np.prod(getattr(example, "shape", ())))
