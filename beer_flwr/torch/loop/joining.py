"""`join`: a node's life around a training loop, from connecting to saving the model."""

import logging
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from pathlib import Path
from typing import Literal

from torch import nn
from torch.optim import Optimizer

from beer_flwr.core.layout import Array, Layout, Model
from beer_flwr.errors import ConfigError, Terminated
from beer_flwr.fleet.bundle import Bundle, read_manifest
from beer_flwr.fleet.ledger import Ledger
from beer_flwr.fleet.storage import writing
from beer_flwr.net.client.client import Client
from beer_flwr.net.client.hooks import Hooks, Progress
from beer_flwr.net.client.results import Results
from beer_flwr.tasks import NodeInfo
from beer_flwr.torch.loop.evaluation import LoopEvaluation
from beer_flwr.torch.loop.logs import show_log
from beer_flwr.torch.loop.module_sync import ModuleSync
from beer_flwr.torch.loop.optimizer import FleetOptimizer
from beer_flwr.torch.loop.own_opacus import draw_in_secret, require_noise_first
from beer_flwr.torch.loop.rounds import Rounds
from beer_flwr.torch.shared.evaluation import Evaluate
from beer_flwr.torch.shared.flat_module import FlatModule
from beer_flwr.torch.shared.node_optimizer import NodeOptimizer
from beer_flwr.torch.shared.optimizers import Optimizers
from beer_flwr.torch.shared.stepper import Stepper

log = logging.getLogger(__name__)


def node_info(bundle: Path | str) -> NodeInfo:
    """Which node a bundle is for, with the fleet file's `seed` and `task.options`."""
    manifest = read_manifest(Path(bundle).expanduser().resolve(), "node")
    node = manifest.node
    assert node
    return NodeInfo(manifest.name, node.index, node.count, node.seed, node.options)


@contextmanager
def join(
    bundle: Path | str,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    key: Path | str | None = None,
    state: Path | str | None = None,
    out: Path | str | None = None,
    examples: int | None = None,
    evaluate: Evaluate | None = None,
    max_grad_norm: float | None = None,
    overlap: int = 0,
    constant: Iterable[str] = (),
    averaged: Iterable[str] = (),
    local: Iterable[str] = (),
    trained: Iterable[str] = (),
    save: Literal["all", "trained"] = "all",
    insecure: bool = False,
) -> Iterator[FleetOptimizer]:
    """Trains `model` as one node of a fleet. Entering waits until it holds the fleet's weights.

    Use the optimizer that this yields in place of `optimizer`. Leaving the block before the
    last round writes a checkpoint and leaves the fleet, which goes on without this node.

    Args:
        bundle: this node's folder, as `beer init` wrote it.
        optimizer: one, which may wrap another, or a list of several.
        key: the key that `beer request` wrote, for a bundle that has none.
        state: where checkpoints go. Default: the user's state folder.
        out: where the model, summary and metrics go. Default: beside the checkpoints.
        examples: the size of this node's data, for `weighting = "examples"`.
        evaluate: held-out metrics, from the model in eval mode and without gradients. It is
            called now and then, at the same rounds on all nodes, and for the final model.
        max_grad_norm: clips the gradient that `optimizer` is handed.
        overlap: on the mesh, so many local steps may run while the last round is exchanged.
        constant: names or glob patterns of float buffers that never change, and so are sent once.
        averaged: those of untrained parameters or integer buffers that change, and have a mean.
        local: those of whatever in the `state_dict` stays on this node.
        trained: those of parameters that the loop thaws, or gives to the optimizer, only later.
        save: "trained" leaves frozen tensors out of the file, and saves a PEFT model's adapter.
        insecure: plaintext, to a relay that runs with `--insecure`.
    """
    if isinstance(optimizer, FleetOptimizer):  # as left in the variable by an earlier block
        optimizer = optimizer.wrapped
    if examples is not None and not (isinstance(examples, Integral) and examples > 0):
        raise ConfigError(f"examples must be a whole number from 1, not {examples!r}.")
    if not (isinstance(overlap, Integral) and overlap >= 0) or overlap is True:
        raise ConfigError(f"overlap must be a number of local steps, not {overlap!r}.")
    if save not in ("all", "trained"):
        raise ConfigError(f"save must be 'all' or 'trained', not {save!r}.")
    if evaluate is not None and not callable(evaluate):
        raise ConfigError(f"evaluate must be a function of the model, not {evaluate!r:.60}.")
    show_log()
    loaded = Bundle.load(bundle, "node", key)
    optimizers = Optimizers(optimizer)
    flat = FlatModule(
        model,
        optimizers.parameters,
        constant=constant,
        averaged=averaged,
        local=local,
        trained=trained,
    )
    if optimizers.private and not loaded.node.privacy:
        require_noise_first(flat, wrapped=bool(optimizers.wrappers))
        draw_in_secret(optimizers, flat.device)
    stepper = Stepper(flat, optimizers, max_grad_norm)
    with ExitStack() as ending:
        ending.callback(stepper.convert_state, wide=False)  # not before the last checkpoint
        session = _Session(
            loaded,
            stepper,
            state=_folder(state) or loaded.default_state(),
            out=_folder(out),
            examples=examples and int(examples),
            evaluate=evaluate,
            overlap=int(overlap),
            saves_frozen=save == "all",
            insecure=insecure,
        )
        ending.enter_context(session.client)
        fleet_optimizer = session.start()
        ending.push(session.stop)
        with optimizers.diverted(fleet_optimizer.step_of_base):
            yield fleet_optimizer
        if not fleet_optimizer.finished:
            log.warning(
                "the loop has ended before the run. To train to its end, loop over "
                "optimizer.batches(loader) or until optimizer.finished, or lower training.rounds."
            )
        elif flat.module.state_dict().keys() == flat.inventory.saved_as.keys():
            session.save(session.client.model)  # again, with what the block has changed since


def _folder(path: Path | str | None) -> Path | None:
    return None if path is None else Path(path).expanduser().absolute()


class _Session(Hooks):
    """Builds the parts of one `join` block, and writes its results when the client asks."""

    def __init__(
        self,
        bundle: Bundle,
        stepper: Stepper,
        *,
        state: Path,
        out: Path | None,
        examples: int | None,
        evaluate: Evaluate | None,
        overlap: int,
        saves_frozen: bool,
        insecure: bool,
    ) -> None:
        self._flat = stepper.flat
        optimizer = NodeOptimizer(stepper, has_loop=True)
        ledger, initial = Ledger.of(bundle, state), self._flat.model()
        self._initial = weakref.ref(initial.x)
        self._state, self._saves_frozen = state, saves_frozen
        self.client = Client(
            bundle,
            self._flat.layout,
            initial,
            state=state,
            hooks=self,
            preferences=optimizer.preferences,
            optimizer=optimizer,
            examples=examples,
            ledger=ledger,
            private=stepper.optimizers.private,
            insecure=insecure,
        )
        self._results = Results(self.client, self._flat.layout, state, out)
        sync = ModuleSync(self.client, self._flat, initial.frozen)
        evaluation = LoopEvaluation(self.client, self._results, sync, evaluate)
        self._rounds = Rounds(self.client, optimizer, sync, evaluation, examples, overlap)
        self._private_loop = None
        if ledger:
            from beer_flwr.torch.loop.private import PrivateLoop  # it needs Opacus

            self._private_loop = PrivateLoop(self._rounds, ledger)

    def start(self) -> FleetOptimizer:
        """Waits for the first round, and makes the optimizer that `join` yields."""
        client, own_lr = self.client, self._rounds.optimizer.preferences.lr
        self._rounds.begin(self._state)
        if not self._rounds.finished:
            client.recipe.require_same_descent(client.name, has_optimizer=True)
        self._results.started()
        with client.holding() as node:
            is_replaced = not node.round and node.model.x is not self._initial()
            if is_replaced and not node.trust.charter.HasField("start"):
                log.info(
                    "where this node's weights differed, they have given way to those of the node "
                    "that seeds the run. If only this node loads a trained model, name that in "
                    "training.start-from."
                )
        if self._rounds.finished:
            log.warning(
                "this run's training is over, so the model is the fleet's final one. "
                "`beer init --new-run` starts another."
            )
        elif client.recipe.lr != own_lr:
            log.warning(
                "the run's lr is %g, from the fleet file or from the nodes that began it. This "
                "node's optimizer has %g. Give all nodes the same, and leave training.lr out.",
                *(client.recipe.lr, own_lr),
            )
        return FleetOptimizer(self._rounds, self._private_loop)

    def stop(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Ends the block as an `__exit__` would: with the run's results, or else by leaving."""
        if self._private_loop:
            self._private_loop.mechanism.close()
        if self._rounds.finished:
            metrics = self._rounds.evaluation.after_the_loop()
            self._results.write_summary(metrics)
            self._results.announce(metrics)
            self._results.conclude(metrics)
        else:
            self._results.record.end(error or Terminated())
            log.warning(
                "%s leaves the fleet after round %d of %d",
                *(self.client.name, self.client.progress().round, self.client.recipe.rounds),
            )

    def export(self, layout: Layout, model: Model) -> Mapping[str, Array]:
        return self._flat.export(model.named(layout), frozen=self._saves_frozen)

    def stepped(self, progress: Progress, model: Model) -> None:
        self._results.stepped(progress)

    def finished(self, model: Model) -> None:
        self._rounds.sync.load_final(model)
        self.save(model)
        self._results.write_summary({})
        self._rounds.evaluation.final(model)

    def save(self, model: Model) -> None:
        self._results.write_model(self._flat.snapshot(model, frozen=self._saves_frozen))
        if not self._saves_frozen and type(self._flat.module).__module__.startswith("peft."):
            folder = self._results.folder.model_path().parent
            with writing(folder):
                self._flat.module.save_pretrained(folder)  # type: ignore[operator]
                for adapter in folder.rglob("adapter_model.*"):
                    adapter.chmod(0o600)

    def unfinished(self, round_: int, model: Model) -> None:
        self._results.write_unfinished(
            round_, lambda: {**self.export(self._flat.layout, model), **self._flat.local_arrays()}
        )
