"""Running a simulation to its end, and writing the run folder that the relay engine would."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from beer_flwr.core.layout import Array, Role
from beer_flwr.errors import BeerError
from beer_flwr.fleet.config import Fleet
from beer_flwr.report.averages import mean_model
from beer_flwr.report.metrics_log import evaluation_rounds
from beer_flwr.report.rows import ErrorTerms, Evaluation, Graph, Metrics, Start
from beer_flwr.report.run_folder import NodeSummary, RunFolder, Summary
from beer_flwr.simulate.conclusion import has_batch_norm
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
    sample = np.linspace(0, count - 1, min(count, _SAMPLE)).round().astype(int).tolist()
    evidence, data, seconds = _Evidence(simulation, sample), simulation.objectives.census(), 0.0
    with Recorder(fleet, folder, observer, start) as recorder:
        for round_ in range(1, recipe.last_round + 1):
            began = time.perf_counter()
            loss = simulation.step()
            seconds += time.perf_counter() - began
            totals = traffic.sent, traffic.received, simulation.algorithm.rounds_trained
            means = (int(total.sum()) / count for total in totals)
            recorder.nodes_stepped(round_, loss, simulation.objectives.node_losses, *means)
            if round_ in due:
                nodes = range(count) if round_ == recipe.last_round else sample
                mean, own = _evaluate(simulation, nodes)
                recorder.add(Evaluation.of(round_, mean, own))
                if round_ == recipe.rounds:
                    evidence.trained = {fleet.names[i]: m for i, m in zip(nodes, own, strict=True)}
                with np.errstate(over="ignore", invalid="ignore"):
                    if errors := simulation.algorithm.errors():
                        recorder.add(ErrorTerms.model_validate({"round": round_, **errors}))

        weights, models = simulation.objectives.weights.tolist(), simulation.models
        folder.write_model(mean_model(_saved_models(simulation, folder), weights)[0])
        vectors = ({"x": x, "b": b} for x, b in zip(models.x, models.buffers, strict=True))
        return recorder.conclude(
            [NodeSummary(metrics=own[i], **simulation.result(i), **data[i]) for i in range(count)],
            mean,
            evidence,
            seconds=seconds,
            disagreement=mean_model(vectors, weights)[1],
        )


class _Evidence:
    """The verdict's evaluations, on a sample of the nodes. A task that fails here gives none."""

    def __init__(self, simulation: Simulation, sample: list[int]) -> None:
        self._simulation, self._sample = simulation, sample
        self._initial = row(simulation.models, 0).copy()
        self.trained: dict[str, Metrics] = {}

    def before_closing(self) -> dict[str, Metrics]:
        return self.trained

    def at_the_start(self) -> Metrics:
        with suppress(BeerError):
            return self._simulation.objectives.judge(self._initial, self._sample)
        return {}

    def with_own_statistics(self, batches: int) -> dict[str, Metrics]:
        simulation, objectives = self._simulation, self._simulation.objectives
        if has_batch_norm(simulation.layout):
            models = replace(simulation.models, buffers=simulation.models.buffers.copy())
            with suppress(BeerError):
                objectives.gradients(models, LocalSteps(0, batches))
                names = simulation.fleet.names
                return {names[i]: objectives.evaluate(i, row(models, i)) for i in self._sample}
        return {}


def _evaluate(simulation: Simulation, nodes: Sequence[int]) -> tuple[Metrics, list[Metrics]]:
    """These nodes' metrics of the mean model, averaged, and each one's of its own model."""
    objectives = simulation.objectives
    mean = objectives.judge(simulation.mean_model(), nodes)
    if (simulation.server or simulation.recipe.mesh) and objectives.shared_evaluation:
        return mean, [mean] * len(nodes)
    return mean, [objectives.evaluate(index, row(simulation.models, index)) for index in nodes]


def _saved_models(simulation: Simulation, folder: RunFolder) -> Iterator[dict[str, Array]]:
    """Writes each node's model and yields it. Syncing thousands would outlast the training."""
    for index, name in enumerate(simulation.fleet.names):
        tensors = simulation.objectives.export(index, row(simulation.models, index))
        folder.write_model(tensors, name, sync=False)
        yield tensors
