"""Holding a user's training loop to DP-SGD: one batch of ours, one backward pass, one step."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.ledger import Ledger
from beer_flwr.torch.loop.rounds import Rounds
from beer_flwr.torch.privacy.mechanism import Mechanism


class PrivateLoop:
    """Under [privacy], draws a loop's batches and replaces its gradients by noisy ones."""

    def __init__(self, rounds: Rounds, ledger: Ledger) -> None:
        self._rounds, self._optimizers = rounds, rounds.stepper.optimizers
        self.mechanism = Mechanism(rounds.stepper.flat, self._optimizers, ledger)
        self._due: set[Optimizer] = set()  # those that have yet to step for the last batch
        self._gradients: dict[Tensor, Tensor | None] | None = None  # None after a trial

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        mechanism, rounds = self.mechanism, self._rounds
        mechanism.use(loader)
        while True:
            if not rounds.local:
                mechanism.begin_round(rounds.current.recipe, rounds.current.number)
            if self._gradients is None:  # the loop has stepped its schedulers for no round
                rounds.optimizer.schedulers.rewind()
            self._due = set(self._optimizers.bases)
            yield mechanism.draw()
            if self._due:
                raise ConfigError(
                    "[privacy] needs one step() for each batch, but the loop has passed over one. "
                    "Leave out gradient accumulation, GradScaler and any test that skips a batch. "
                    "For larger batches, raise the loader's batch_size."
                )

    def prepare_step(self, base: Optimizer) -> bool:
        """Puts the noisy gradients in place of the loop's. False if this step is only a trial."""
        if base not in self._due:
            raise ConfigError(
                "[privacy] needs a new random sample for each step. Take the batches from "
                "optimizer.batches(loader), and call step() once for each."
            )
        if len(self._due) == len(self._optimizers.bases):
            self._gradients = self.mechanism.gradients()
        self._due.remove(base)
        for p in self._optimizers.parameters_of[base]:
            p.grad = self._gradients.pop(p, None) if self._gradients else None
        vars(base)["_opt_called"] = True  # or a scheduler would warn of a trial step
        return self._gradients is not None
