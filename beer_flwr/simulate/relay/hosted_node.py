"""One node of the relay engine, inside a worker: it trains, suffers its faults, and evaluates."""

import io
import time
from contextlib import nullcontext, redirect_stdout, suppress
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
from beer_flwr.simulate.conclusion import INITIAL, has_batch_norm
from beer_flwr.simulate.isolation import Generators, own_import
from beer_flwr.simulate.relay.faults import Injection
from beer_flwr.simulate.relay.placement import Footprint
from beer_flwr.simulate.relay.snapshots import FINAL, MEAN, Snapshots
from beer_flwr.simulate.relay.worker import ParentPipes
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


class HostedNode(TaskNode):
    """The parent calls `footprint`, then `take_part`, and then the two methods that evaluate.

    All of it runs on one thread, since a task may be bound to the thread that made it. The task
    runs only while the node holds its generators.
    """

    def __init__(
        self,
        parent: ParentPipes,
        name: str,
        scratch: Path,
        faults: list[Injection],
        slowness: float,
    ) -> None:
        self._parent, self._name, self._faults, self._slowness = parent, name, faults, slowness
        self._snapshots, self._links = Snapshots(scratch), LinkChanges(name)
        self._bundle = Bundle.load(bundle_path(scratch, "node", name), "node")
        restarts = any(fault.action == "restart" for fault in faults)
        self._state = scratch / "state" / name if restarts else None
        self._before_restart: Progress | None = None
        self._left_at: int | None = None
        self._start()
        with Generators((node := self._bundle.node).seed, node.index):
            self._data = census(self.objective, node.index, node.count)

    def _start(self) -> None:
        """Makes a new task and a new client, as a new process would."""
        self._generators = Generators(self._bundle.node.seed, self._bundle.node.index)
        with own_import(self._bundle.task(), self._name, self._generators):
            super().__init__(self._bundle, state=self._state)

    def footprint(self) -> Footprint:
        return Footprint(
            parameters=self.objective.layout.size(),
            buffers=self.objective.layout.size(Role.BUFFER),
            evaluates=hasattr(self.objective.task, "evaluate"),
            process=psutil.Process().memory_info().rss,
        )

    def take_part(self, folder: RunFolder, kept_rounds: list[int]) -> tuple[NodeSummary, float]:
        """Trains, keeping a snapshot of each of `kept_rounds`, and writes its model.

        It returns its summary, still without metrics, and its weight in the mean model.
        """
        self._kept_rounds = kept_rounds
        while self._train_until_a_restart():
            self._before_restart = self._with_earlier_counts(self.client.progress())
            self._start()
        self._snapshots.save(FINAL, self._name, self.client.model)
        with self._generators:
            folder.write_model(self.objective.export(self.client.model), self._name)
        last = self._with_earlier_counts(self.client.progress())
        own = {"left_at": self._left_at, "held_back": self.client.held_back(), **self._data}
        return NodeSummary(**vars(last) | own), last.weight

    def evaluate(self, round_: int) -> tuple[Metrics, Metrics]:
        """Evaluates the node's own model of that round, and the mean model if it had not left."""

        def metrics_of(name: str) -> Metrics:
            model = self._snapshots.load(round_, name, self.client.model.frozen)
            return self.objective.evaluate(model) if model else {}

        was_there = self._left_at is None or round_ <= self._left_at
        # What the task prints would otherwise repeat for every round.
        with self._generators, nullcontext() if round_ == FINAL else redirect_stdout(io.StringIO()):
            return metrics_of(self._name), metrics_of(MEAN) if was_there else {}

    def evaluate_with_own_statistics(self, batches: int) -> Metrics:
        """Evaluates the final model, after the node's own data have moved the BatchNorm buffers."""
        if self._left_at is None and has_batch_norm(self.objective.layout):
            with self._generators, redirect_stdout(io.StringIO()), suppress(BeerError):
                self.objective.gradient(model := self.client.model.copy(), LocalSteps(0, batches))
                return self.objective.evaluate(model)
        return {}

    def started(self) -> None:
        progress = self.client.progress()
        self._links.note(progress.round, progress.neighbours)
        if self._before_restart:
            away = counted(progress.round - self._before_restart.round, "round")
            self._record("rejoined", f"after {away} away")
            return
        if self._kept_rounds and self._bundle.node.index == 0:
            self._snapshots.save(INITIAL, MEAN, self.client.model)
        self._parent.tell("started", time.time(), self.client.run, self.client.recipe.settings())

    def work(self, round_: Round) -> Work:
        self._working_since = time.monotonic()
        with self._generators:
            work = super().work(round_)
            self._slow_down()
        return work

    def is_time_up(self, steps_taken: int) -> bool:
        self._slow_down()
        return super().is_time_up(steps_taken)

    def stepped(self, progress: Progress, model: Model) -> None:
        if hasattr(self.objective.task, "end_round"):
            with self._generators:
                super().stepped(progress, model)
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

    def _train_until_a_restart(self) -> bool:
        """Returns True if a restart is due, and False once the run is over for this node."""
        try:
            with self.client:
                self.train()
        except RunOverError:
            self._left_at = self._record("missed the end", "the fleet finished without it")
        except _FaultIsDue:
            if self._faults.pop(0).action == "restart":
                self._record("restarted", "by --restart")
                return True
            self._left_at = self._record("stopped", "by --stop")
        return False

    def _slow_down(self) -> None:
        """Sleeps for as long as the work since the last call would take more under `--slow`."""
        if self._slowness > 1:
            self._generators.sleep((self._slowness - 1) * (time.monotonic() - self._working_since))
            self._working_since = time.monotonic()

    def _record(self, what: str, detail: str) -> int:
        """Tells the parent of a fault, and returns its round."""
        round_ = self.client.progress().round
        self._parent.tell("fault", Fault(round=round_, node=self._name, what=what, detail=detail))
        return round_

    def _with_earlier_counts(self, progress: Progress) -> Progress:
        if not (earlier := self._before_restart):
            return progress
        sums = {key: getattr(progress, key) + getattr(earlier, key) for key in _COUNTERS}
        aggregates = progress.aggregates or earlier.aggregates
        return progress.model_copy(update=sums | {"aggregates": aggregates})
