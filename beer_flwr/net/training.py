"""Training a bundle's task on a client. `beer client` and `beer simulate` both run this."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from beer_flwr.core.layout import Array, Layout, Model, Vector
from beer_flwr.core.step import diverged, sgd
from beer_flwr.errors import ConfigError, DivergedError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.config import apply_override, validate
from beer_flwr.net.client import Client, Hooks, Round
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.loading import make_task
from beer_flwr.tasks.objective import Objective


class TaskNode(Hooks):
    """Subclasses follow the run through the hooks."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        state: Path | None,
        overrides: Sequence[str] = (),
        insecure: bool = False,
    ) -> None:
        self.objective = Objective(make_task(bundle.task(), _info(bundle, overrides)), bundle.name)
        self.client = Client(
            bundle,
            self.objective.layout,
            self.objective.initial,
            state=state,
            hooks=self,
            examples=self.objective.examples,
            momentum=self.objective.momentum,
            insecure=insecure,
        )

    def export(self, layout: Layout, model: Model) -> Mapping[str, Array]:
        return self.objective.export(model)

    def started(self) -> None:
        """Before the first gradient."""

    def gradient(self, round_: Round, lr: float) -> tuple[float, Vector]:
        """All of the task's work for one round."""
        self.objective.begin_round(round_.number)
        return self.objective.gradient(round_.model, lr, round_.recipe.local_steps)

    def train(self) -> None:
        """Until the run has ended. Call it inside `with self.client`."""
        client, objective = self.client, self.objective
        try:
            round_ = client.next_round()
            self.started()
            while round_:
                lr = round_.recipe.base_lr(objective.lr) * round_.lr_factor
                client.step(round_, *self.gradient(round_, lr), sgd(lr))
                round_ = client.next_round()
        except DivergedError as error:
            recipe = client.node.recipe
            assert recipe
            setting = f"training.lr (now {recipe.base_lr(objective.lr):g})"
            raise diverged(client.name, client.node.round + 1, error, recipe, setting) from None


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
