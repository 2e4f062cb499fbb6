"""`join`: a node's life around a training loop, from the first dial to the saved model."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from beer_flwr.core.layout import Array, Layout, Model, Payload, Vector
from beer_flwr.errors import ConfigError, Terminated
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.net.client import Client, Hooks, Progress
from beer_flwr.net.results import Results
from beer_flwr.tasks import NodeInfo
from beer_flwr.torch.descent import Descent, parameters_of
from beer_flwr.torch.logs import show_log
from beer_flwr.torch.mirror import Mirror
from beer_flwr.torch.optimizer import FleetOptimizer
from beer_flwr.torch.private_state import PrivateState

log = logging.getLogger(__name__)


def node_info(bundle: Path | str) -> NodeInfo:
    """Which node a bundle is for, with the fleet file's `seed` and `task.options`."""
    loaded = Bundle.load(bundle, "node")
    node = loaded.node
    return NodeInfo(loaded.name, node.index, node.count, node.seed, node.options)


@contextmanager
def join(
    bundle: Path | str,
    model: nn.Module,
    optimizer: Optimizer,
    *,
    state: Path | str | None = None,
    out: Path | str | None = None,
    examples: int | None = None,
    max_grad_norm: float | None = None,
    constant: Iterable[str] = (),
    insecure: bool = False,
) -> Iterator[FleetOptimizer]:
    """Trains `model` as one node of a fleet. Entering waits until it holds the fleet's weights.

    Use the optimizer that this yields in place of `optimizer`. Leaving the block before the
    last round writes a checkpoint and leaves the fleet, which goes on without this node.

    Args:
        bundle: this node's folder, as `beer init` wrote it.
        state: where checkpoints go. Default: the user's state folder.
        out: where the model, summary and metrics go. Default: beside the checkpoints.
        examples: the size of this node's data, for `weighting = "examples"`.
        max_grad_norm: clips the gradient that `optimizer` is handed.
        constant: names or glob patterns of float buffers that never change, and so are sent once.
        insecure: plaintext, to a relay that runs with `--insecure`.
    """
    if isinstance(optimizer, FleetOptimizer):  # as left in the variable by an earlier block
        optimizer = optimizer.wrapped
    if examples is not None and not (isinstance(examples, Integral) and examples > 0):
        raise ConfigError(f"examples must be a whole number from 1, not {examples!r}.")
    show_log()
    loaded = Bundle.load(bundle, "node")
    descent = Descent(Mirror(model, parameters_of(optimizer), constant), optimizer, max_grad_norm)
    folders = _folder(state) or loaded.default_state(), _folder(out)
    node = _Node(loaded, descent, *folders, examples, insecure)
    descent.widen_state()
    try:
        with node.client, optimizer.register_step_pre_hook(descent.refuse_other_steps):
            fleet_optimizer = node.start()
            try:
                yield fleet_optimizer
            except BaseException as error:
                if not fleet_optimizer.finished:
                    node.results.cut_short(error)
                raise
            finally:
                node.stop(fleet_optimizer)
    finally:
        descent.narrow_state()  # not before the last checkpoint


def _folder(path: Path | str | None) -> Path | None:
    return None if path is None else Path(path).expanduser().absolute()


class _Node(Hooks):
    def __init__(
        self,
        bundle: Bundle,
        descent: Descent,
        state: Path,
        out: Path | None,
        examples: int | None,
        insecure: bool,
    ) -> None:
        self._descent, self._mirror = descent, descent.mirror
        self._private = PrivateState(descent)
        initial = self._mirror.model()
        self._frozen, self._examples = initial.frozen, examples and int(examples)
        self.client = Client(
            bundle,
            self._mirror.layout,
            initial,
            state=state,
            hooks=self,
            preferences=descent.preferences,
            optimizer=self,
            examples=self._examples,
            insecure=insecure,
        )
        self.results = Results(self.client, self._mirror.layout, state, out)

    def start(self) -> FleetOptimizer:
        optimizer = FleetOptimizer(self.client, self._descent, self._frozen, self._examples)
        self.results.started()
        recipe = optimizer.recipe
        if optimizer.finished:
            log.warning(
                "this run's training is over, so the model is the fleet's final one. "
                "`beer init --new-run` starts another."
            )
        elif recipe.mesh and recipe.local_steps == 1 and not recipe.own_optimizer:
            raise ConfigError(
                "this run began among tasks, which descend by plain SGD, and on the mesh all nodes "
                "must descend alike. Start the run with this node in it, or use `beer client`."
            )
        elif recipe.lr != self._descent.preferences.lr:
            log.warning(
                "the run's lr of %g is for tasks. This node keeps its optimizer's lr.", recipe.lr
            )
        return optimizer

    def stop(self, optimizer: FleetOptimizer) -> None:
        optimizer.close()
        if optimizer.finished:
            metrics = {str(key): float(value) for key, value in optimizer.metrics.items()}
            self.results.write_summary(metrics)
            self.results.announce(metrics)
        else:
            self.results.cut_short(Terminated())  # unless an error is on record already
            name, done = self.client.name, optimizer.round
            log.warning("%s leaves the fleet after round %d of %d", name, done, optimizer.rounds)

    def export(self, layout: Layout, model: Model) -> Mapping[str, Array]:
        return self._mirror.export(model.named(layout))

    def private_state(self) -> Mapping[str, Array]:
        return self._private.save()

    def restore(self, private_state: Mapping[str, Array]) -> None:
        self._private.restore(private_state)

    def stepped(self, progress: Progress, model: Model) -> None:
        self.results.stepped(progress)

    def finished(self, model: Model) -> None:
        self.results.write_model(self.export(self._mirror.layout, model))
        self.results.write_summary({})

    # As the step's optimizer

    def descend(self, x: Vector, v: Vector, factor: float) -> None:
        self._descent.step(x, v, factor, alike=self.client.recipe.mesh)

    def shared_state(self) -> Payload:
        return self._private.encode()

    def adopt_state(self, state: Payload) -> None:
        self._private.decode(state)
