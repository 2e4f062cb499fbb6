"""A step of DP-SGD, for a TorchTask and for `join` alike.

    gradient = (sum of clip(g_i) over a Poisson sample + noise_multiplier * clip * N(0, I)) / B

`B` is the expected size of the sample. All that a node sends is computed from such gradients.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.ledger import Ledger
from beer_flwr.torch.dpsgd.budget import Budget
from beer_flwr.torch.dpsgd.per_example import Recorder, Rows
from beer_flwr.torch.dpsgd.randomness import normal
from beer_flwr.torch.dpsgd.refusals import require_fitting
from beer_flwr.torch.dpsgd.rehearsal import Rehearsal
from beer_flwr.torch.dpsgd.sampling import Examples, rows_for
from beer_flwr.torch.mirror import Mirror
from beer_flwr.torch.optimizers import Optimizers

log = logging.getLogger(__name__)

_MARGIN = 1 + 1e-5  # for the rounding of a norm


class Mechanism:
    """After `use` and `begin_round`, each step is `draw`, a backward pass, and `gradients`."""

    def __init__(self, mirror: Mirror, optimizers: Optimizers | None, ledger: Ledger) -> None:
        require_fitting(mirror, optimizers)
        self._model, self._ledger, self._budget = mirror.module, ledger, Budget(ledger)
        # What stays on the node shapes the later gradients, so it needs the noise too.
        self._parameters = mirror.trained | mirror.inventory.trained_locally
        self._recorder = Recorder(self._model, self._parameters.values())
        self._examples: Examples | None = None
        self._batches: Iterator[tuple[Any, int, int]] | None = None
        self._rehearsal: Rehearsal | None = None
        self._rows = self._counting = 0  # of the batch that was drawn
        self._paid = self._has_warned = False

    @property
    def rehearsing(self) -> bool:
        return not (self._rehearsal and self._rehearsal.over)

    def use(self, loader: object) -> None:
        if not (self._examples and self._examples.loader is loader):
            self._examples, self._batches = Examples(loader), None

    def begin_round(self, recipe: Recipe, number: int) -> None:
        assert self._examples
        self._budget.begin_round(recipe, number, len(self._examples), self._examples.batch_size)

    def draw(self) -> Any:
        examples, budget = self._examples, self._budget
        assert examples
        if not self._rehearsal:
            rows = rows_for(budget.record)
            self._rehearsal = Rehearsal(self._model, self._parameters, examples, rows)
        if self.rehearsing:
            batch, self._rows = self._rehearsal.batch(), self._rehearsal.rows
        else:
            self._paid = budget.spend()
            if not self._batches:
                self._batches = examples.batches(budget.share.sample_rate, self._rehearsal.rows)
            batch, self._rows, self._counting = next(self._batches)
        if self.rehearsing or self._paid:
            self._recorder.start()
        return batch

    def gradients(self) -> dict[Tensor, Tensor | None] | None:
        """None after a trial batch. Past the budget, each parameter's is None."""
        assert self._rehearsal
        if not (self.rehearsing or self._paid):
            return dict.fromkeys(self._parameters.values())
        self._paid, found = False, self._recorder.gradients(self._rows)
        if trial := self.rehearsing:
            self._rehearsal.judge(found)
        if not found:
            raise ConfigError(
                "[privacy]: a step has no gradient. Run the model on each batch, and call "
                "backward() on its loss before step()."
            )
        return None if trial else {**self._noisy_mean(found)}

    def stop(self) -> None:
        """Leaves the model with no hook, and with no gradient that lacks noise."""
        self._recorder.stop()
        if self._rehearsal:
            self._rehearsal.stop()
        self._model.zero_grad()

    @torch.no_grad()
    def _noisy_mean(self, found: Mapping[Tensor, Rows]) -> dict[Tensor, Tensor]:
        clip, share = self._ledger.settings.clip, self._budget.share
        squares = (rows.norms().cpu().double().square() for rows in found.values())
        norms = sum(squares, torch.zeros(self._rows, dtype=torch.float64)).sqrt()
        weights = (clip / (_MARGIN * norms)).clamp(max=1).nan_to_num(0)
        weights[self._counting :] = 0
        if not self._has_warned and not norms.isfinite().all():
            self._has_warned = True  # only here: a count in the status would have no noise
            log.warning("%s leaves out examples whose gradient is not finite", self._ledger.name)
        expected = share.sample_rate * self._ledger.examples
        noisy: dict[Tensor, Tensor] = {}
        for p in self._parameters.values():
            total = normal(p.numel()).view(p.shape).mul_(share.noise_multiplier * clip)
            if p in found:
                total += found[p].sum(weights).cpu()
            dtype = getattr(p, "grad_dtype", None) or p.dtype
            noisy[p] = total.div_(expected).to(dtype).to(p.device)
        return noisy
