"""Turning the steps of a training loop into the fleet's rounds."""

import logging
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from statistics import median_low

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from beer_flwr.core.layout import Vector
from beer_flwr.core.step.guard import size_of
from beer_flwr.errors import ConfigError, DivergedError
from beer_flwr.fleet.accountants import Accountants
from beer_flwr.net.client.client import Client
from beer_flwr.protocol.node.exchange import Round
from beer_flwr.protocol.node.node import Work
from beer_flwr.tasks.bad_batches import BadBatches
from beer_flwr.torch.loop.evaluation import LoopEvaluation
from beer_flwr.torch.loop.local_round import LocalRound
from beer_flwr.torch.loop.module_sync import ModuleSync
from beer_flwr.torch.shared.node_optimizer import NodeOptimizer
from beer_flwr.torch.shared.stepper import Tensors

log = logging.getLogger(__name__)

_SPIKE, _RECENT = 4, 15  # a spike is _SPIKE times the median of the _RECENT last gradients


class Rounds:
    """Gathers the optimizers' gradients into steps, and takes a round after one or several.

    After `begin`, `current` is the round to train for, unless the run has `finished`. Up to
    `overlap` of a round's local steps run during the last round's exchange. Until that is over,
    `current` is a stand-in that starts from the node's own weights.
    """

    def __init__(
        self,
        client: Client,
        optimizer: NodeOptimizer,
        sync: ModuleSync,
        evaluation: LoopEvaluation,
        examples: int | None,
        overlap: int,
    ) -> None:
        self.client, self.stepper, self.optimizer = client, optimizer.stepper, optimizer
        self.sync, self.evaluation, self._examples = sync, evaluation, examples
        self.finished = False
        self.local: LocalRound | None = None  # in a round of several steps, after the first
        self.has_scaler: bool | None = None  # None until the first step
        self.loss: float | None = None  # of the step that is under way
        self._flat, self._optimizers = self.stepper.flat, self.stepper.optimizers
        self._bad_batches = BadBatches(client.name)
        self._norms: deque[float] = deque(maxlen=_RECENT)
        self._overlap, self._overlap_began = overlap, 0.0
        self._background: Future[None] | None = None  # the last exchange, while the loop goes on
        self._length = 0  # the run's rounds at the last step
        self._gradients: dict[Optimizer, dict[Tensor, Tensor] | None] = {}  # None if not finite

    @property
    def done(self) -> int:
        """The rounds that the model has behind it."""
        return self.client.recipe.rounds if self.finished else self.current.number - 1

    def begin(self, state: Path) -> None:
        """Waits for the first round. `state` is the folder of the node's checkpoints."""
        self.advance()
        if self._overlap and not (self.client.recipe.mesh and self.client.recipe.local_steps > 1):
            log.warning("overlap has no effect: it needs the mesh, and training.local-steps.")
        self.accountants = Accountants(
            state / self.client.run / "accountants.json", self._optimizers.wrappers
        )

    def notice_loop(self) -> None:
        """Until the loop's first step, finds its schedulers and restores its settings."""
        if not self.optimizer.steps:
            self.optimizer.schedulers.find()
            self.optimizer.manual.resume()

    def step(self, base: Optimizer) -> None:
        """Collects one optimizer's gradients. Once all have stepped, it calls `finish_step`."""
        if base in self._gradients:
            self.finish_step()
        if self.finished:
            return
        if not self._gradients:
            self._prepare(self.current)
        self.stepper.groups.read(base)
        own = self._optimizers.parameters_of[base]
        gradients = {p: p.grad for p in own if p.grad is not None}
        self._flat.inventory.require_trained(p for p in own if p.requires_grad)
        self._gradients[base] = None
        if all(map(_is_finite, gradients.values())):
            local = self._flat.inventory.trained_locally.values()
            if unshared := {p: gradients[p] for p in local if p in gradients}:
                self.stepper.step(
                    unshared, self.optimizer.lr_factor(self.current.lr_factor), fleet={}
                )
            waits = len(self._gradients) < len(self._optimizers.bases)  # the loop may zero them
            self._gradients[base] = {
                p: gradients[p].to_dense().to(copy=waits)
                for p in self._flat.trained.values()
                if p in gradients
            }
        if len(self._gradients) == len(self._optimizers.bases):
            self.finish_step()

    def finish_step(self) -> None:
        """Takes the step with the optimizers that have stepped so far, if any has."""
        if self.finished or not self._gradients:
            return
        parts, self._gradients = self._gradients.values(), {}
        loss, self.loss = self.loss, None
        gradients = {p: gradient for part in parts for p, gradient in (part or {}).items()}
        try:
            if None in parts:
                self._bad_batches.prepare(self.current.recipe)
                self._bad_batches.skip()
                gradients, loss = {}, None
            else:
                self._bad_batches.in_a_row = 0
            self.optimizer.steps += 1
            if self.current.recipe.local_steps > 1:
                self._step_locally(gradients, loss)
            else:
                self._exchange(gradients, loss)
        except DivergedError as error:
            rate = max(float(group["lr"]) for group in self._optimizers.groups)
            raise self.client.explained(error, f"the optimizer's lr (now {rate:g})") from None

    def advance(self) -> None:
        """Waits until the module holds the next round's model, or the final one."""
        self.local = None
        if round_ := self.client.next_round():
            self.current = round_
            self.sync.load(round_.model)
            self.evaluation.before(round_)
        else:
            self.finished = True
            self.sync.load_final(self.client.model)

    def _prepare(self, round_: Round) -> None:
        """Before each step, checks the module and reads what the loop has set since the last."""
        recipe, schedulers, manual = round_.recipe, self.optimizer.schedulers, self.optimizer.manual
        steps = self.done * recipe.local_steps + (self.local.steps if self.local else 0)
        if self.client.private:  # what the loop or the model has written there has no noise
            for p, value in self.local.masters.items() if self.local else ():
                p.data.copy_(value)
            self._flat.write({} if self.local else self._flat.layout.views(round_.model.x))
        self._flat.require_constant(last=steps + 1 == recipe.rounds * recipe.local_steps)
        if not self._background:  # it would keep a copy of a model that is changing
            self.evaluation.at_step(round_)
        self.notice_loop()
        schedulers.align(steps, is_first=not self.optimizer.steps, has_scaler=bool(self.has_scaler))
        # The rates that a plateau restores have the other schedulers' steps in them already.
        for number, plateau in enumerate(() if self.optimizer.steps else schedulers.plateaus):
            if self.client.ledger:
                raise ConfigError(
                    "[privacy]: ReduceLROnPlateau follows a metric that has no noise, and the rate "
                    "shows in what the node sends. Use a scheduler that counts steps."
                )
            self.optimizer.extra.register(f"ReduceLROnPlateau {number}", plateau)
        manual.note_step(is_first=not self.optimizer.steps)
        if schedulers.counting or schedulers.plateaus or manual.sets_rate:
            self.optimizer.own_factor = recipe.lr_factor(round_.number, own_schedule=True)
        # What a private loop sets by hand may follow its loss, which has no noise.
        self.optimizer.is_secret = self.client.private and not self._optimizers.scheduled
        if schedulers.counting and 0 < self._length < recipe.rounds:
            log.warning(
                "the run now has %d rounds in place of %d, and the loop's scheduler goes on as it "
                "was made. If it has a length, start the script again on every node.",
                *(recipe.rounds, self._length),
            )
        self._length = recipe.rounds

    def _exchange(self, gradients: Tensors, loss: float | None) -> None:
        """Takes a round of one step."""
        # A layer that sets itself from its first batch gives each node another model.
        has_set_weights = self.optimizer.steps == 1 and not self._flat.holds(self.current.model.x)
        self._submit(self._without_spike(self._flat.gradient(gradients)), loss, 1.0)
        self.advance()
        if has_set_weights and not self.finished:
            self.client.compare_models("its first step has set weights by itself")

    def _without_spike(self, gradient: Vector) -> Vector:
        """Under `max_grad_norm`, scales down a gradient that is far above the recent ones.

        Compression would spread it over many rounds, and drown the other gradients in all of them.
        """
        if (least := self.stepper.groups.max_grad_norm) and self.client.recipe.compressor != "none":
            self._norms.append(norm := size_of(gradient))
            if norm > (limit := max(least, _SPIKE * median_low(self._norms))):
                gradient *= limit / norm
        return gradient

    def _step_locally(self, gradients: Tensors, loss: float | None) -> None:
        """Takes one of a round's several steps, and after the last, the round."""
        self.local = self.local or LocalRound(
            self.optimizer, self.current, private=self.client.private
        )
        self.local.step(gradients)
        steps = self.current.recipe.local_steps
        if self._background:
            # Catching up gives the module the fleet's buffers, so they need later steps to learn.
            most = steps // 2 if self.current.model.buffers.size else steps
            if self.local.steps < min(self._overlap, most) and not self._background.done():
                return
            self._catch_up()
        if self.local and (self.local.steps >= steps or self.client.is_time_up(self.local.steps)):
            self._end_locally(loss)

    def _end_locally(self, loss: float | None) -> None:
        """Submits the local steps. Under `overlap`, the loop then goes on from their result."""
        assert self.local
        recipe, number = self.current.recipe, self.current.number
        self._flat.idle = self.local.idle
        self._submit(self.local.gradient(), loss, self.local.steps / recipe.local_steps)
        if self._overlap and recipe.mesh and number < recipe.rounds:
            x = self._flat.store_weights(np.empty_like(self.current.model.x), self.local.masters)
            model = replace(self.current.model, x=x)
            self.current = replace(self.current, number=number + 1, model=model, member=None)
            self.local, self._background = None, self.client.exchange_in_background()
            self._overlap_began = time.monotonic()
        else:
            self.advance()

    def _catch_up(self) -> None:
        """Waits for the exchange, and moves the steps taken meanwhile onto the fleet's model."""
        assert self.local and self._background
        seconds = time.monotonic() - self._overlap_began
        taken = self.local.subtract_from(self.current.model.x), self.local.steps, self.local.idle
        self.local = None
        self._background.result()
        self._background = None
        self.advance()
        if not self.finished:
            self.evaluation.at_step(self.current)
            self.local = LocalRound(self.optimizer, self.current, private=self.client.private)
            self.local.repeat(*taken)
            with self.client.holding() as node:
                node.pace.count(seconds)

    def _submit(self, gradient: Vector, loss: float | None, done: float) -> None:
        """Hands in the round's gradient, for which the share `done` of its steps was taken."""
        skipped, timed = self._bad_batches.count, self.evaluation.is_typical(self.current)
        self.sync.read_buffers(self.current.model.buffers, after_bad_batch=bool(skipped))
        self.accountants.write()
        self.client.submit(Work(gradient, loss, self._examples, done, skipped, timed=timed))
        # The next round's vectors can then take the place of this one's.
        self.current = replace(self.current, model=self.client.model)


def _is_finite(gradient: Tensor) -> bool:
    # A sum is the quicker test, but one of finite values may overflow.
    return bool(gradient.sum().isfinite() or gradient.to_dense().isfinite().all())
