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
from beer_flwr.report.metrics_log import MetricsLog, evaluation_rounds
from beer_flwr.report.rows import ErrorTerms, Evaluation, Graph, Metrics, Start
from beer_flwr.report.run_folder import NodeSummary, RunFolder, Summary
from beer_flwr.simulate.conclusion import conclude, has_batch_norm
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.vector.objectives import row
from beer_flwr.simulate.vector.simulation import Simulation
from beer_flwr.tasks.objective import LocalSteps

# In a larger fleet, so many evenly spread nodes are evaluated on the way. At the end all are.
_SAMPLE = 16


def run_with_vectors(
    fleet: Fleet, folder: RunFolder, observer: Observer, *, evaluations: int = 40
) -> Summary:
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
    seconds = 0.0
    evidence = _Evidence(simulation, sample)
    data = simulation.objectives.census()
    observer.started(start)
    with MetricsLog(folder, start) as log:
        for round_ in range(1, recipe.last_round + 1):
            began = time.perf_counter()
            loss = simulation.step()
            seconds += time.perf_counter() - began
            sent = int(traffic.sent.sum()) / count
            if loss is not None:
                log.node_losses.add(round_, simulation.objectives.node_losses)
            trained = float(simulation.algorithm.rounds_trained.mean())
            log.step(
                round_, loss, sent, int(traffic.received.sum()) / count, log.fedavg(round_, trained)
            )
            observer.round_done(round_, recipe.last_round, loss, sent)
            if round_ in due:
                judges = range(count) if round_ == recipe.last_round else sample
                mean, own = _evaluate(simulation, judges)
                log.add(Evaluation.of(round_, mean, own))
                if round_ == recipe.rounds:
                    evidence.trained = {fleet.names[i]: m for i, m in zip(judges, own, strict=True)}
                with np.errstate(over="ignore", invalid="ignore"):
                    if errors := simulation.algorithm.errors():
                        log.add(ErrorTerms.model_validate({"round": round_, **errors}))

        weights = simulation.objectives.weights.tolist()
        folder.write_model(mean_model(_saved_models(simulation, folder), weights)[0])
        models = simulation.models
        vectors = ({"x": x, "b": b} for x, b in zip(models.x, models.buffers, strict=True))
        losses = log.node_losses.at_the_end()
        summary = Summary(
            run=start.run,
            rounds=recipe.rounds,
            consensus_rounds=recipe.closes,
            seconds=seconds,
            metrics=mean,
            nodes=[
                NodeSummary(
                    name=name,
                    metrics=own[index],
                    bytes_sent=int(traffic.sent[index]),
                    bytes_received=int(traffic.received[index]),
                    closing_bytes_sent=int(traffic.closing_sent[index]),
                    aggregates=bool(traffic.aggregates[index]),
                    rounds_trained=int(simulation.algorithm.rounds_trained[index]),
                    held_back=simulation.algorithm.held_back(index),
                    drift=simulation.algorithm.drifts.get(index),
                    health=simulation.health(index),
                    privacy_history=simulation.privacy_history(index),
                    loss=losses[index],
                    **data[index],
                )
                for index, name in enumerate(fleet.names)
            ],
            parameters=start.parameters,
            disagreement=mean_model(vectors, weights)[1],
            settings=start.settings,
        )
        folder.write_summary(summary)
        summary.verdict = conclude(
            fleet,
            summary,
            log.losses,
            evidence,
            buffers=start.buffers,
            batch_norm=has_batch_norm(simulation.layout),
        )
        folder.write_summary(summary)
    return summary


class _Evidence:
    """For the verdict, from a sample of the nodes. A task that fails here just gives none."""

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
        simulation, names = self._simulation, self._simulation.fleet.names
        models = replace(simulation.models, buffers=simulation.models.buffers.copy())
        with suppress(BeerError):
            simulation.objectives.gradients(models, LocalSteps(0, batches))
            return {
                names[i]: simulation.objectives.evaluate(i, row(models, i)) for i in self._sample
            }
        return {}


def _evaluate(simulation: Simulation, nodes: Sequence[int]) -> tuple[Metrics, list[Metrics]]:
    """These nodes' verdict on the mean model, and each one's on its own."""
    objectives = simulation.objectives
    mean = objectives.judge(simulation.mean_model(), nodes)
    if (simulation.server or simulation.recipe.mesh) and objectives.shared_evaluation:
        return mean, [mean] * len(nodes)
    return mean, [objectives.evaluate(index, row(simulation.models, index)) for index in nodes]


def _saved_models(simulation: Simulation, folder: RunFolder) -> Iterator[dict[str, Array]]:
    """Syncing thousands would outlast the training."""
    for index, name in enumerate(simulation.fleet.names):
        tensors = simulation.objectives.export(index, row(simulation.models, index))
        folder.write_model(tensors, name, sync=False)
        yield tensors
