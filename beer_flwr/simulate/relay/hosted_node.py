"""One node of the relay engine, inside a worker: it trains, suffers its faults, and evaluates."""

import io
import time
from contextlib import nullcontext, redirect_stdout, suppress
from functools import partial
from pathlib import Path

import psutil

from beer_flwr.core.layout import Model, Role
from beer_flwr.errors import BeerError, RunOverError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.provision import bundle_path
from beer_flwr.net.client.hooks import Progress
from beer_flwr.net.client.training import TaskNode
from beer_flwr.protocol.node.exchange import Round
from beer_flwr.protocol.node.node import Work
from beer_flwr.report.link_changes import LinkChanges
from beer_flwr.report.rows import Fault, Metrics
from beer_flwr.report.run_folder import NodeSummary, RunFolder
from beer_flwr.simulate.conclusion import has_batch_norm
from beer_flwr.simulate.isolation import Generators, own_import
from beer_flwr.simulate.relay.faults import Injection
from beer_flwr.simulate.relay.placement import Footprint
from beer_flwr.simulate.relay.snapshots import FINAL, INITIAL, MEAN, Snapshots
from beer_flwr.simulate.relay.worker import Parent
from beer_flwr.tasks.census import census
from beer_flwr.tasks.objective import LocalSteps
from beer_flwr.text import counted

# The fields of Progress that a restarted client counts from 0 again.
_COUNTERS = (
    "bytes_sent",
    "bytes_received",
    "closing_bytes_sent",
    "control_bytes_sent",
    "control_bytes_received",
    "rounds_trained",
)


class _FaultIsDue(Exception):
    """Unwinds the training loop for an injected restart or stop."""


class _Incarnation(TaskNode):
    """A node from one start to the next. Its task runs only while it holds its generators."""

    def __init__(self, host: "HostedNode", bundle: Bundle, state: Path | None) -> None:
        self._host, self._working_since = host, 0.0
        self.generators = Generators(bundle.node.seed, bundle.node.index)
        with own_import(bundle.task(), bundle.name, self.generators):
            super().__init__(bundle, state=state)

    def work(self, round_: Round) -> Work:
        self._working_since = time.monotonic()
        with self.generators:
            work = super().work(round_)
            self._slow_down()
        return work

    def is_time_up(self, steps_taken: int) -> bool:
        self._slow_down()
        return super().is_time_up(steps_taken)

    def started(self) -> None:
        self._host.started()

    def stepped(self, progress: Progress, model: Model) -> None:
        if hasattr(self.objective.task, "end_round"):
            with self.generators:
                super().stepped(progress, model)
        self._host.stepped(progress, model)

    def _slow_down(self) -> None:
        """Sleeps for as long as the work since the last call would take more under `--slow`."""
        if self._host.slowness > 1:
            worked = time.monotonic() - self._working_since
            self.generators.sleep((self._host.slowness - 1) * worked)
            self._working_since = time.monotonic()


class HostedNode:
    """The parent calls `footprint`, then `train`, and then the two methods that evaluate.

    All of it runs on one thread, since a task may be bound to the thread that made it.
    """

    def __init__(
        self, parent: Parent, name: str, scratch: Path, faults: list[Injection], slowness: float
    ) -> None:
        self._parent, self._name, self._faults, self.slowness = parent, name, faults, slowness
        self._snapshots, self._links = Snapshots(scratch), LinkChanges(name)
        bundle = Bundle.load(bundle_path(scratch, "node", name), "node")
        self._is_first = bundle.node.index == 0
        restarts = any(fault.action == "restart" for fault in faults)
        state = scratch / "state" / name if restarts else None
        self._start = partial(_Incarnation, self, bundle, state)
        self._node = self._start()
        with Generators(bundle.node.seed, bundle.node.index):
            self._data = census(self._node.objective, bundle.node.index, bundle.node.count)
        self._left_at: int | None = None
        self._kept_rounds: list[int] = []
        self._before_restart: Progress | None = None

    def footprint(self) -> Footprint:
        objective = self._node.objective
        return Footprint(
            parameters=objective.layout.size(),
            buffers=objective.layout.size(Role.BUFFER),
            evaluates=hasattr(objective.task, "evaluate"),
            process=psutil.Process().memory_info().rss,
        )

    def train(self, folder: RunFolder, kept_rounds: list[int]) -> tuple[NodeSummary, float]:
        """Takes part in the run, keeping a snapshot of each of `kept_rounds`, and writes its model.

        It returns its summary, still without metrics, and its weight in the mean model.
        """
        self._kept_rounds = kept_rounds
        stayed = self._take_part()
        client = self._node.client
        last = self._with_earlier_counts(client.progress())
        self._left_at = None if stayed else last.round
        self._snapshots.save(FINAL, self._name, client.model)
        with self._node.generators:
            folder.write_model(self._node.objective.export(client.model), self._name)
        own = {"left_at": self._left_at, "held_back": client.held_back(), **self._data}
        return NodeSummary(**vars(last) | own), last.weight

    def evaluate(self, round_: int) -> tuple[Metrics, Metrics]:
        """Its metrics of its own model of that round, and of the mean model if it was there."""
        node = self._node

        def metrics_of(name: str) -> Metrics:
            model = self._snapshots.load(round_, name, node.client.model.frozen)
            return node.objective.evaluate(model) if model else {}

        was_there = self._left_at is None or round_ <= self._left_at
        # What the task prints would otherwise repeat for every round.
        with node.generators, nullcontext() if round_ == FINAL else redirect_stdout(io.StringIO()):
            return metrics_of(self._name), metrics_of(MEAN) if was_there else {}

    def evaluate_with_own_statistics(self, batches: int) -> Metrics:
        """Its metrics of the final model, after its own data have moved the BatchNorm buffers."""
        node = self._node
        if self._left_at is None and has_batch_norm(node.objective.layout):
            with node.generators, redirect_stdout(io.StringIO()), suppress(BeerError):
                node.objective.gradient(model := node.client.model.copy(), LocalSteps(0, batches))
                return node.objective.evaluate(model)
        return {}

    def started(self) -> None:
        client = self._node.client
        progress = client.progress()
        self._links.note(progress.round, progress.neighbours)
        if self._before_restart:
            away = progress.round - self._before_restart.round
            self._record("rejoined", f"after {counted(away, 'round')} away")
            return
        if self._kept_rounds and self._is_first:
            self._snapshots.save(INITIAL, MEAN, client.model)
        self._parent.tell("started", time.time(), client.run, client.recipe.settings())

    def stepped(self, progress: Progress, model: Model) -> None:
        progress = self._with_earlier_counts(progress)
        totals = progress.bytes_sent, progress.bytes_received, progress.rounds_trained
        self._parent.tell(
            "step", time.time(), self._name, progress.round, progress.loss, totals, urgent=False
        )
        if progress.round in self._kept_rounds:
            self._snapshots.save(progress.round, self._name, model)
        for fault in self._links.note(progress.round, progress.neighbours):
            self._parent.tell("fault", fault)
        if self._faults and self._faults[0].round <= progress.round:
            raise _FaultIsDue

    def _take_part(self) -> bool:
        """Trains, through any restarts. It returns whether the node stayed to the end."""
        while True:
            try:
                with self._node.client:
                    self._node.train()
                return True
            except RunOverError:
                self._record("missed the end", "the fleet finished without it")
                return False
            except _FaultIsDue:
                if self._faults.pop(0).action == "stop":
                    self._record("stopped", "by --stop")
                    return False
            self._record("restarted", "by --restart")
            self._before_restart = self._with_earlier_counts(self._node.client.progress())
            self._node = self._start()

    def _record(self, what: str, detail: str) -> None:
        round_ = self._node.client.progress().round
        self._parent.tell("fault", Fault(round=round_, node=self._name, what=what, detail=detail))

    def _with_earlier_counts(self, progress: Progress) -> Progress:
        if not (earlier := self._before_restart):
            return progress
        sums = {key: getattr(progress, key) + getattr(earlier, key) for key in _COUNTERS}
        aggregates = progress.aggregates or earlier.aggregates
        return progress.model_copy(update=sums | {"aggregates": aggregates})
