"""What the experiments share: running a fleet, and the form of their findings."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from beer_flwr.fleet.config import load_fleet
from beer_flwr.simulate.vector.objectives import row
from beer_flwr.simulate.vector.simulation import Simulation

HERE = Path(__file__).parent
NAMES = {"beer": "BEER", "choco": "CHOCO-SGD", "dsgd": "DSGD", "fedavg": "FedAvg"}


@dataclass
class Finding:
    title: str
    table: list[list[str]]  # the first row is its head
    claims: dict[str, bool]
    charts: list = field(default_factory=list)


def start(file, settings):
    """A simulation of a fleet file in this folder. A key without a section is in [training]."""
    overrides = [
        f"{key if '.' in key else f'training.{key}'}={json.dumps(value, ensure_ascii=False)}"
        for key, value in settings.items()
        if value is not None
    ]
    return Simulation(load_fleet(HERE / file, overrides))


def trace(simulation, every=1):
    """Runs it, and returns columns: the round, a node's mean bytes and the mean model's metrics."""
    columns = defaultdict(list)
    for round_ in range(1, simulation.recipe.rounds + 1):
        simulation.step()
        if round_ % every == 0:
            nodes = range(len(simulation.fleet.names))
            measured = simulation.objectives.fleet_metrics(simulation.mean_model(), nodes) | {
                "round": round_,
                "sent": simulation.traffic.sent.mean(),
                "received": simulation.traffic.received.mean(),
            }
            for key, value in measured.items():
                columns[key].append(value)
    return {key: np.array(values) for key, values in columns.items()}


def of_each_node(simulation, metric):
    nodes = range(len(simulation.fleet.names))
    return [simulation.objectives.evaluate(i, row(simulation.models, i))[metric] for i in nodes]
