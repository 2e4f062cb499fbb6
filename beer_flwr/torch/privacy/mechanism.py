"""A step of DP-SGD, for a TorchTask and for `join` alike.

    gradient = (sum of clip(g_i) over a Poisson sample + noise_multiplier * clip * N(0, I)) / B

`B` is the expected size of the sample. All that a node sends is computed from such gradients.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

from torch import Tensor, nn

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.ledger import Ledger
from beer_flwr.torch.privacy.budget import PrivacyBudget
from beer_flwr.torch.privacy.per_example import GradientRecorder, Gradients, norms_of
from beer_flwr.torch.privacy.randomness import normal
from beer_flwr.torch.privacy.refusals import require_fitting
from beer_flwr.torch.privacy.sampling import Examples, rows_for
from beer_flwr.torch.privacy.trial import TOLERANCE, TrialBatches
from beer_flwr.torch.shared.flat_module import FlatModule
from beer_flwr.torch.shared.optimizers import Optimizers

log = logging.getLogger(__name__)


class Mechanism:
    """DP-SGD for one module: it samples batches, and clips and noises their gradients.

    After `use` and `begin_round`, each step is `draw`, a backward pass, and `gradients`.
    """

    def __init__(self, flat: FlatModule, optimizers: Optimizers | None, ledger: Ledger) -> None:
        require_fitting(flat, optimizers)
        self._model, self._ledger, self._budget = flat.module, ledger, PrivacyBudget(ledger)
        # What stays on the node shapes the later gradients, so it needs the noise too.
        self._parameters = flat.trained | flat.inventory.trained_locally
        self._hooks = ExitStack()  # They last from `draw` to `gradients`.
        self._padding = {
            part.weight: part.padding_idx
            for part in self._model.modules()
            if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.padding_idx is not None
            if part.weight.requires_grad and not part.weight[part.padding_idx].any()
        }
        self._loader: object = None
        self._warn_once = cache(log.warning)  # A count of the cases would have no noise.

    def use(self, loader: object) -> None:
        """Sets the loader. A new one gets new trials, since its `collate_fn` may mix examples."""
        if loader is not self._loader:
            self._examples, self._loader = Examples(loader), loader
            self._trial: TrialBatches | None = None

    def begin_round(self, recipe: Recipe, number: int) -> None:
        self._budget.begin_round(recipe, number, len(self._examples), self._examples.batch_size)

    def draw(self) -> Any:
        """The next batch, which is charged to the budget unless it is a trial."""
        self._hooks.close()
        if not self._trial:
            rows, rate = rows_for(self._budget.record), self._budget.share.sample_rate
            self._trial = TrialBatches(self._model, self._parameters, self._examples, rows)
            self._batches: Iterator[tuple[Any, Tensor]] = self._examples.batches(rate, rows)
        self._recorder: GradientRecorder | None = None
        if not self._trial.over or self._budget.spend():
            self._recorder = GradientRecorder(self._model, self._parameters.values(), self._hooks)
        if self._trial.over:
            batch, self._counting = next(self._batches)
            self._trial.require_like(batch, len(self._counting))
        else:
            batch, self._counting = self._trial.batch(self._hooks)
        # Models count on zeros there to hide the padding, and compression need not keep them.
        for table, row in self._padding.items():
            table.data[row] = 0
        return batch

    def gradients(self) -> dict[Tensor, Tensor | None] | None:
        """The noisy gradients of the last batch, or None if that was a trial.

        A frozen parameter's is None, and so are all once the budget is spent.
        """
        self._hooks.close()
        noisy: dict[Tensor, Tensor | None] = dict.fromkeys(self._parameters.values())
        if not self._recorder:
            return noisy
        if not (found := self._recorder.gradients(len(self._counting))):
            raise ConfigError(
                "[privacy]: no gradient has passed through a trained layer's forward(). Call the "
                "model on each batch, without torch.compile, and call backward() before step()."
            )
        if self._trial and not self._trial.over:
            self._trial.judge(found)
            return None
        return noisy | self._noisy_mean(found)

    def close(self) -> None:
        """Leaves the model with no hook, and with no gradient that lacks noise."""
        self._hooks.close()
        self._model.zero_grad()

    def _noisy_mean(self, found: Mapping[Tensor, Gradients]) -> dict[Tensor, Tensor]:
        clip, share = self._ledger.settings.clip, self._budget.share
        norms = norms_of(found.values())
        weights = ((1 - TOLERANCE) * clip / norms).clamp(max=1).nan_to_num(0) * self._counting
        if not norms.isfinite().all():
            self._warn_once(
                "%s leaves out examples whose gradient is not finite", self._ledger.name
            )
        expected = share.sample_rate * self._ledger.examples
        noisy: dict[Tensor, Tensor] = {}
        for p in (p for p in self._parameters.values() if p.requires_grad):
            total = normal(p.numel()).mul_(share.noise_multiplier * clip)
            total += found[p].sum(weights) if p in found else 0
            if p in self._padding:
                total.view(p.shape)[self._padding[p]] = 0
            dtype = getattr(p, "grad_dtype", None) or p.dtype
            noisy[p] = total.div_(expected).view(p.shape).to(dtype).to(p.device)
        return noisy
