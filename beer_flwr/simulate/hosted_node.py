"""One node of the relay engine, inside a worker: it trains, suffers its faults, and evaluates."""

import io
import queue
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from safetensors.numpy import load_file

from beer_flwr.core.layout import Model, Role
from beer_flwr.errors import BeerError, RunOverError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.provision import bundle_path
from beer_flwr.net.hooks import Progress
from beer_flwr.net.training import TaskNode
from beer_flwr.protocol.exchange import Round
from beer_flwr.protocol.node import Work
from beer_flwr.report.link_changes import LinkChanges
from beer_flwr.report.rows import Fault
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.conclusion import has_batch_norm
from beer_flwr.simulate.faults import Injection
from beer_flwr.simulate.isolation import Generators, own_import
from beer_flwr.simulate.parent import Parent
from beer_flwr.simulate.snapshots import FINAL, INITIAL, MEAN, Snapshots
from beer_flwr.tasks.census import census
from beer_flwr.tasks.objective import LocalSteps
from beer_flwr.text import counted


class _Leave(Exception):
    """An injected fault is due."""


class _Life(TaskNode):
    """A node from one start to the next. Its task runs only while it holds the generators."""

    def __init__(self, host: "HostedNode", bundle: Bundle, state: Path | None) -> None:
        self._host, self._working_since = host, 0.0
        self.generators = Generators(bundle.node.seed, bundle.node.index)
        with own_import(bundle.task(), bundle.name, self.generators):
            super().__init__(bundle, state=state)

    def work(self, round_: Round) -> Work:
        self._working_since = time.monotonic()
        with self.generators:
            work = super().work(round_)
            self._dawdle()
        return work

    def is_time_up(self, steps_taken: int) -> bool:
        self._dawdle()
        return super().is_time_up(steps_taken)

    def _dawdle(self) -> None:
        if self._host.slowness > 1:
            worked = time.monotonic() - self._working_since
            self.generators.sleep((self._host.slowness - 1) * worked)
            self._working_since = time.monotonic()

    def started(self) -> None:
        self._host.started()

    def stepped(self, progress: Progress, model: Model) -> None:
        if hasattr(self.objective.task, "end_round"):
            with self.generators:
                super().stepped(progress, model)
        self._host.stepped(progress, model)


class HostedNode:
    """All of it runs on one thread, since a task may be bound to the thread that made it."""

    def __init__(
        self,
        parent: Parent,
        scratch: Path,
        folder: RunFolder,
        name: str,
        faults: list[Injection],
        slowness: float,
        orders: queue.SimpleQueue[dict[str, Any]],
    ) -> None:
        self._parent, self._folder, self._name = parent, folder, name
        self._tell = partial(parent.tell, node=name)
        self._faults, self.slowness, self._orders = faults, slowness, orders
        self._snapshots = Snapshots(scratch)
        bundle = Bundle.load(bundle_path(scratch, "node", name), "node")
        self._is_first = bundle.node.index == 0
        restarts = any(fault.action == "restart" for fault in faults)
        self._new_life = partial(
            _Life, self, bundle, scratch / "state" / name if restarts else None
        )
        self._life = self._new_life()
        with Generators(bundle.node.seed, bundle.node.index):
            self._data = census(self._life.objective, bundle.node.index, bundle.node.count)
        self._links = LinkChanges(name)
        self._left_at: int | None = None
        self._kept_rounds: set[int] = set()
        self._earlier: Progress | None = None  # at the end of its previous life

    def serve(self) -> NoReturn:
        objective = self._life.objective
        task = {
            "parameters": objective.layout.size(),
            "buffers": objective.layout.size(Role.BUFFER),
            "evaluates": hasattr(objective.task, "evaluate"),
            "batch_norm": has_batch_norm(objective.layout),
        }
        self._tell("made", task=task)
        jobs: dict[str, Callable[..., None]] = {
            "train": self._train,
            "judge": self._judge,
            "settle": self._settle,
        }
        while True:
            order = dict(self._orders.get())
            jobs[order.pop("order")](**order)

    def started(self) -> None:
        client = self._life.client
        progress = client.progress()
        self._links.note(progress.round, progress.neighbours)
        if self._earlier:
            away = progress.round - self._earlier.round
            self._record("rejoined", f"after {counted(away, 'round')} away")
            return
        if self._kept_rounds and self._is_first:
            self._snapshots.save(INITIAL, MEAN, client.model)
        self._tell("started", run=client.run, settings=client.recipe.settings())

    def stepped(self, progress: Progress, model: Model) -> None:
        progress = self._in_all(progress)
        self._parent.tell_step(
            self._name,
            progress.round,
            progress.loss,
            progress.bytes_sent,
            progress.bytes_received,
            progress.rounds_trained,
        )
        if progress.round in self._kept_rounds:
            self._snapshots.save(progress.round, self._name, model)
        for row in self._links.note(progress.round, progress.neighbours):
            self._tell("fault", row=row.model_dump())
        if self._faults and self._faults[0].round <= progress.round:
            raise _Leave

    def _train(self, keep: list[int]) -> None:
        self._kept_rounds = set(keep)
        complete = self._live()
        client, objective = self._life.client, self._life.objective
        model = client.model
        if complete:
            self._snapshots.save(FINAL, self._name, model)
        else:
            self._left_at = client.progress().round
        with self._life.generators:
            self._folder.write_model(objective.export(model), self._name)
            metrics = objective.evaluate(model)
        last = self._in_all(client.progress())
        progress = asdict(last) | {
            "health": last.health.model_dump(),
            "held_back": client.held_back(),
        }
        self._tell("finished", metrics=metrics, left_at=self._left_at, **progress, **self._data)

    def _live(self) -> bool:
        """Whether the node takes part to the end."""
        while True:
            try:
                with self._life.client:
                    self._life.train()
                return True
            except RunOverError:
                self._record("missed the end", "the fleet finished without it")
                return False
            except _Leave:
                if self._faults.pop(0).action == "stop":
                    self._record("stopped", "by --stop")
                    return False
            self._record("restarted", "by --restart")
            self._earlier = self._in_all(self._life.client.progress())
            self._life = self._new_life()

    def _judge(self, round_: int) -> None:
        """Evaluates the mean model of a round, and its own if that is still unknown."""
        life = self._life

        def evaluate(name: str) -> dict[str, float]:
            path = self._snapshots.path(round_, name)
            if not path.exists():
                return {}
            vectors = load_file(path)
            frozen = life.client.model.frozen
            return life.objective.evaluate(Model(vectors["x"], vectors["buffers"], frozen))

        mean: dict[str, float] = {}
        own: dict[str, float] = {}
        with life.generators:
            if round_ == FINAL and self._left_at is None:
                mean = evaluate(MEAN)
            elif round_ != FINAL and (self._left_at is None or round_ <= self._left_at):
                with redirect_stdout(io.StringIO()):  # its prints would repeat for every round
                    mean, own = evaluate(MEAN), evaluate(self._name)
        self._tell("judged", mean=mean, own=own)

    def _settle(self, batches: int) -> None:
        """Evaluates its final model with the buffers that its own data give."""
        life, metrics = self._life, {}
        if self._left_at is None:
            model = life.client.model.copy()
            with life.generators, redirect_stdout(io.StringIO()), suppress(BeerError):
                life.objective.gradient(model, LocalSteps(0, batches))
                metrics = life.objective.evaluate(model)
        self._tell("settled", metrics=metrics)

    def _record(self, what: str, detail: str) -> None:
        round_ = self._life.client.progress().round
        row = Fault(round=round_, node=self._name, what=what, detail=detail)
        self._tell("fault", row=row.model_dump())

    def _in_all(self, progress: Progress) -> Progress:
        """With the bytes of its earlier lives."""
        if not (earlier := self._earlier):
            return progress
        counts: tuple[str, ...] = (
            "bytes_sent",
            "bytes_received",
            "closing_bytes_sent",
            "rounds_trained",
        )
        counts += ("control_bytes_sent", "control_bytes_received")
        return replace(progress, **{c: getattr(progress, c) + getattr(earlier, c) for c in counts})
