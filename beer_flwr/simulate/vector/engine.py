"""Running a simulation to its end, and writing the run folder that the relay engine would."""

import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from beer_flwr.core.layout import Array, Model, Role
from beer_flwr.errors import BeerError
from beer_flwr.fleet.config import Fleet
from beer_flwr.report.averages import mean_model
from beer_flwr.report.metrics_log import evaluation_rounds
from beer_flwr.report.rows import ErrorTerms, Evaluation, Graph, Metrics, Start
from beer_flwr.report.run_folder import NodeSummary, RunFolder, Summary
from beer_flwr.simulate.conclusion import INITIAL, Scores, has_batch_norm
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.recorder import Recorder
from beer_flwr.simulate.vector.objectives import row
from beer_flwr.simulate.vector.simulation import Simulation
from beer_flwr.tasks.objective import LocalSteps

# In a larger fleet, so many evenly spread nodes are evaluated on the way. At the end all are.
_SAMPLE = 16


def run_with_vectors(
    fleet: Fleet, folder: RunFolder, observer: Observer, *, evaluations: int = 40
) -> Summary:
    """Trains the fleet in this process, and evaluates it in about `evaluations` of its rounds."""
    simulation = Simulation(fleet)
    recipe, traffic, count = simulation.recipe, simulation.traffic, len(fleet.names)
    start = Start(
        run=secrets.token_hex(6),
        engine="vector",
        nodes=count,
        rounds=recipe.rounds,
        consensus_rounds=recipe.closes,
        parameters=simulation.layout.size(),
        buffers=simulation.layout.size(Role.BUFFER),
        settings=simulation.settings(),
        graph=None if simulation.server else Graph.of(fleet),
    )
    due = set(evaluation_rounds(recipe.rounds, recipe.last_round, evaluations))
    evaluator, data, seconds = _Evaluator(simulation), simulation.objectives.census(), 0.0
    with Recorder(fleet, folder, observer, start) as recorder:
        for round_ in range(1, recipe.last_round + 1):
            began = time.perf_counter()
            loss = simulation.step()
            seconds += time.perf_counter() - began
            totals = traffic.sent, traffic.received, simulation.algorithm.rounds_trained
            means = (int(total.sum()) / count for total in totals)
            recorder.nodes_stepped(round_, loss, simulation.objectives.node_losses, *means)
            if round_ in due:
                mean, own = evaluator.evaluate(round_)
                recorder.add(Evaluation.of(round_, mean, [*own.values()]))
                with np.errstate(over="ignore", invalid="ignore"):
                    if round_ <= recipe.rounds and (errors := simulation.algorithm.errors()):
                        recorder.add(ErrorTerms.model_validate({"round": round_, **errors}))

        weights, models = simulation.objectives.weights.tolist(), simulation.models
        folder.write_model(mean_model(_saved_models(simulation, folder), weights)[0])
        vectors = ({"x": x, "b": b} for x, b in zip(models.x, models.buffers, strict=True))
        return recorder.conclude(
            [
                NodeSummary(metrics=own[name], **simulation.result(i), **data[i])
                for i, name in enumerate(fleet.names)
            ],
            mean,
            evaluator,
            seconds=seconds,
            disagreement=mean_model(vectors, weights)[1],
        )


class _Evaluator:
    """Evaluates a sample of the nodes. A task that fails in the verdict's extra evaluations only
    leaves the verdict without them."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._objectives = simulation, simulation.objectives
        self._names, count = simulation.fleet.names, len(simulation.fleet.names)
        self._sample = np.linspace(0, count - 1, min(count, _SAMPLE)).round().astype(int).tolist()
        self._initial = row(simulation.models, 0).copy()
        self._scores: dict[int, Scores] = {}

    def evaluate(self, round_: int) -> Scores:
        """The metrics of the present models, which are those of this round."""
        run = self._simulation
        nodes = range(len(self._names)) if round_ == run.recipe.last_round else self._sample
        mean = self._objectives.fleet_metrics(run.mean_model(), nodes)
        if (run.server or run.recipe.mesh) and self._objectives.shared_evaluation:
            self._scores[round_] = mean, {self._names[i]: mean for i in nodes}
        else:
            self._scores[round_] = mean, self._own_metrics(run.models, nodes)
        return self._scores[round_]

    def scores(self, round_: int) -> Scores:
        if round_ == INITIAL and round_ not in self._scores:
            with suppress(BeerError):
                self._scores[round_] = (
                    self._objectives.fleet_metrics(self._initial, self._sample),
                    {},
                )
        return self._scores.get(round_, ({}, {}))

    def with_own_statistics(self, batches: int) -> dict[str, Metrics]:
        if has_batch_norm((run := self._simulation).layout):
            models = replace(run.models, buffers=run.models.buffers.copy())
            with suppress(BeerError):
                self._objectives.gradients(models, LocalSteps(0, batches))
                return self._own_metrics(models, self._sample)
        return {}

    def _own_metrics(self, models: Model, nodes: Iterable[int]) -> dict[str, Metrics]:
        return {self._names[i]: self._objectives.evaluate(i, row(models, i)) for i in nodes}


def _saved_models(simulation: Simulation, folder: RunFolder) -> Iterator[dict[str, Array]]:
    """Writes each node's model and yields it. Syncing thousands would outlast the training."""
    for index, name in enumerate(simulation.fleet.names):
        tensors = simulation.objectives.export(index, row(simulation.models, index))
        folder.write_model(tensors, name, sync=False)
        yield tensors
