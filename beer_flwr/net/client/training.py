"""Training a bundle's task on a client. `beer client` and `beer simulate` both run this."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from beer_flwr.core.layout import Array, Layout, Model
from beer_flwr.errors import ConfigError, DivergedError
from beer_flwr.factories import make_task
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.config import apply_override, validate
from beer_flwr.fleet.ledger import Ledger
from beer_flwr.net.client.client import Client
from beer_flwr.net.client.hooks import Hooks, Progress
from beer_flwr.protocol.node.exchange import Round
from beer_flwr.protocol.node.node import Work
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.objective import LocalSteps, Objective


class TaskNode(Hooks):
    """A bundle's task, with a client for it. Subclasses follow the run through the hooks."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        state: Path | None,
        overrides: Sequence[str] = (),
        stays: bool = False,
        insecure: bool = False,
    ) -> None:
        task, ledger = make_task(bundle.task(), _info(bundle, overrides)), Ledger.of(bundle, state)
        self.objective = Objective(task, bundle.name, ledger)
        self.client = Client(
            bundle,
            self.objective.layout,
            self.objective.initial,
            state=state,
            hooks=self,
            examples=self.objective.examples,
            preferences=self.objective.preferences,
            optimizer=self.objective.optimizer,
            ledger=ledger,
            stays=stays,
            insecure=insecure,
        )

    def export(self, layout: Layout, model: Model) -> Mapping[str, Array]:
        return self.objective.export(model)

    def stepped(self, progress: Progress, model: Model) -> None:
        self.objective.end_round(self.client.recipe, progress.round, model)

    def started(self) -> None:
        """Called once the recipe is known, before the first gradient."""

    def work(self, round_: Round) -> Work:
        """Computes a round's gradient, over as many local steps as there is time for."""
        objective, recipe = self.objective, round_.recipe
        taken = recipe.local_steps

        def is_time_up(steps: int) -> bool:
            nonlocal taken
            if up := self.is_time_up(steps):
                taken = steps
            return up

        objective.begin_round(round_.number)
        steps = LocalSteps.of(recipe, round_.number, round_.correction())
        loss, gradient = objective.gradient(round_.model, replace(steps, is_time_up=is_time_up))
        return Work(
            gradient,
            None if math.isnan(loss) else loss,
            objective.examples,
            taken / recipe.local_steps,
            objective.bad_batches.count,
        )

    def is_time_up(self, steps_taken: int) -> bool:
        return self.client.is_time_up(steps_taken)

    def train(self) -> None:
        """Trains until the run has ended. Call it inside `with self.client`."""
        client = self.client
        try:
            round_ = client.next_round()
            self.objective.prepare(prepared := client.recipe)
            own = bool(self.objective.optimizer)
            if round_ and (own or not getattr(self.objective.task, "beside_optimizers", False)):
                round_.recipe.require_same_descent(client.name, own)
            self.started()
            while round_:
                if round_.recipe != prepared:  # the admin has changed the schedule
                    self.objective.prepare(prepared := round_.recipe)
                client.submit(self.work(round_))
                del round_  # the step frees its memory
                round_ = client.next_round()
        except DivergedError as error:
            raise client.explained(error, self.objective.lr_setting(client.recipe)) from None


def _info(bundle: Bundle, overrides: Sequence[str]) -> NodeInfo:
    node = bundle.node.model_copy(deep=True)
    document = {"task": {"options": node.options}}
    for override in overrides:
        if not override.strip().lower().startswith("task.options."):
            raise ConfigError(
                f"a client takes only --set task.options.KEY=VALUE, not {override!r}. "
                "The rest holds for the whole fleet: change the fleet file and run `beer init`."
            )
        apply_override(document, override)
    return NodeInfo(bundle.name, node.index, node.count, node.seed, validate(document).task.options)
