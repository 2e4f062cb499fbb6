"""Turning the steps of a training loop into the fleet's rounds."""

import logging
import math

from torch.optim import Optimizer

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Vector
from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import ConfigError, DivergedError
from beer_flwr.net.client import Client
from beer_flwr.protocol.exchange import Round
from beer_flwr.protocol.node import Work
from beer_flwr.tasks.bad_batches import BadBatches
from beer_flwr.torch.clipping import Clip, ClipWatch
from beer_flwr.torch.descent import Descent
from beer_flwr.torch.local_steps import LocalSteps
from beer_flwr.torch.loop_evaluation import LoopEvaluation
from beer_flwr.torch.private_state import PrivateState
from beer_flwr.torch.shown import Shown
from beer_flwr.torch.voter import Voter

log = logging.getLogger(__name__)


class Rounds:
    """`current` is the round to train for, and None before `advance` and after the last."""

    def __init__(
        self,
        client: Client,
        descent: Descent,
        private: PrivateState,
        shown: Shown,
        evaluation: LoopEvaluation,
        examples: int | None,
    ) -> None:
        self.client, self.descent, self.private = client, descent, private
        self.shown, self.evaluation, self._examples = shown, evaluation, examples
        self.current: Round | None = None
        self.done = 0  # rounds that the model has behind it
        self._mirror, self._optimizers = descent.mirror, descent.optimizers
        self._local: LocalSteps | None = None
        self._gradients: dict[Optimizer, Vector] = {}  # of those that have stepped
        self._bad_batches = BadBatches(client.name)
        self.clip_watch = ClipWatch(self._mirror.trained.values())
        self._clips: list[Clip] = []  # of the step that is under way
        self.voter = Voter(descent, private.optimizer.tuning)
        self.voter.before_ballot = self._catch_up

    @property
    def is_within_round(self) -> bool:
        """Whether it has taken some of the round's local steps."""
        return self._local is not None

    def step(self, core: Optimizer, loss: float | None) -> None:
        """In place of its own. Once each optimizer has stepped, that is a step of the fleet's."""
        round_ = self.current
        assert round_
        if core in self._gradients:
            raise ConfigError(
                f"{type(core).__name__} has stepped twice before another optimizer has stepped "
                "once. A round takes one step of each."
            )
        if not self._gradients:
            self._prepare(round_)
            self.evaluation.at_step(round_)
        try:
            # A private step begins from the flat model, which the loop cannot have written to.
            long = round_.recipe.local_steps > 1 and not self.client.private
            if long and math.isfinite(loss or 0) and self.descent.can_step_in_place():
                self.descent.step_locally(core, self._lr_factor(round_))
                self._bad_batches.in_a_row = 0
                self._local_steps(round_).step_in_place()
                self._after_local_step(round_, loss)
            else:
                self._collect(core, round_, loss)
        except DivergedError as error:
            setting = f"the optimizer's lr (now {max(self._optimizers.rates()):g})"
            raise self.client.explained(error, setting) from None

    def _collect(self, core: Optimizer, round_: Round, loss: float | None) -> None:
        with self.clip_watch.undone() as clips:
            self._gradients[core] = self._mirror.gradient(self._optimizers.parameters_of[core])
        self._clips += clips
        if is_finite(self._gradients[core]):
            self.descent.step_locally(core, self._lr_factor(round_))
        if len(self._gradients) == len(self._optimizers.cores):
            self.voter.clips, self._clips = self._clips, []
            self._train(round_, loss)

    def descend(self, x: Vector, v: Vector, factor: float) -> None:
        """After a late gradient, a mesh has this node take several rounds in a row."""
        self.shown.before_descent(x)
        if self.current and self.voter.own_schedule:
            factor = self._lr_factor(self.current)
        self.voter.descend(x, v, factor, alike=self.client.recipe.mesh, spent=True)

    def advance(self) -> None:
        """Waits until the module holds the next round's model, or the final one."""
        self._local = None
        self.current = self.client.next_round()
        self.done = self.current.number - 1 if self.current else self.client.recipe.rounds
        if self.current:
            self.shown.show(self.current.model)
            self.evaluation.before(self.current)
        else:
            self.shown.show_final(self.client.model)

    def _prepare(self, round_: Round) -> None:
        recipe = round_.recipe
        steps = self.done * recipe.local_steps + (self._local.count if self._local else 0)
        if self.client.private:  # what the loop or the model has written there has no noise
            x = self._local.x() if self._local else round_.model.x
            self._mirror.write(self._mirror.layout.views(x))
        self.shown.watch.check(last=steps + 1 == recipe.rounds * recipe.local_steps)
        self._follow_schedule(steps, recipe)

    def _follow_schedule(self, steps: int, recipe: Recipe) -> None:
        schedulers, tuning = self.private.schedulers, self.private.optimizer.tuning
        alike = recipe.mesh and recipe.own_optimizer and bool(self.client.progress().neighbours)
        schedulers.align(steps, recipe, alike=alike)
        for number, plateau in enumerate(schedulers.take_plateaus()):
            if self.client.ledger:
                raise ConfigError(
                    "[privacy]: ReduceLROnPlateau follows a metric that has no noise, and the rate "
                    "shows in what the node sends. Use a scheduler that counts steps."
                )
            self.private.keep(f"ReduceLROnPlateau {number}", plateau)
        tuning.note_step()
        # What a loop sets by hand may follow its loss, which has no noise.
        self.voter.abstains = self.client.private and not self._optimizers.scheduled
        if not self.voter.own_schedule and (schedulers.found or tuning.sets_rate):
            self.voter.own_schedule = True
            if recipe.schedule[-1].gives_way:
                log.info("the loop has a schedule of its own, which replaces the default decay")

    def _catch_up(self, number: int) -> None:
        """A late gradient counts for a later round than the one that it was computed for."""
        if self.done != number - 1:
            self.done = number - 1
            self.private.schedulers.move_to(self.done)

    def _lr_factor(self, round_: Round) -> float:
        return round_.recipe.lr_factor(round_.number, own_schedule=self.voter.own_schedule)

    def _train(self, round_: Round, loss: float | None) -> None:
        gradient = self._gradients.popitem()[1]
        while self._gradients:
            gradient += self._gradients.popitem()[1]
        if is_finite(gradient) and math.isfinite(loss or 0):
            self._bad_batches.in_a_row = 0
        else:
            self._bad_batches.prepare(round_.recipe)
            self._bad_batches.skip()
            gradient.fill(0)
            loss = None
        if round_.recipe.local_steps > 1:
            self._local_steps(round_).step(gradient)
            del gradient
            self._after_local_step(round_, loss)
            return
        self._submit(round_, gradient, loss, 1.0)
        del gradient  # the step frees its memory
        self.advance()

    def _local_steps(self, round_: Round) -> LocalSteps:
        self._local = self._local or LocalSteps(self.descent, round_, self._lr_factor(round_))
        return self._local

    def _after_local_step(self, round_: Round, loss: float | None) -> None:
        taken, steps = self._local_steps(round_).count, round_.recipe.local_steps
        if taken == steps or self.client.is_time_up(taken):
            self._submit(round_, self._local_steps(round_).gradient(), loss, taken / steps)
            self.advance()

    def _submit(self, round_: Round, gradient: Vector, loss: float | None, done: float) -> None:
        skipped, timed = self._bad_batches.count, self.evaluation.is_typical(round_)
        self.shown.read_buffers(round_.model.buffers, after_bad_batch=bool(skipped))
        self.private.accounts.write()
        self.client.submit(Work(gradient, loss, self._examples, done, skipped, timed=timed))
