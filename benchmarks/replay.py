"""A task that stands in for a device: it waits as long as a gradient took, and returns it."""

import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from beer_flwr.fleet.storage import tensor_bytes


def record(simulation, folder: Path) -> None:
    """Runs the simulation's training rounds, and stores each node's gradients."""
    rounds, original, layout = [], simulation.objectives.gradients, simulation.layout

    def gradients(*arguments):
        rounds.append(original(*arguments))
        return rounds[-1].copy()

    (folder / "initial").write_bytes(tensor_bytes(layout.views(simulation.models.x[0])))
    simulation.objectives.gradients = gradients
    for _ in range(simulation.recipe.rounds):
        simulation.step()
    for index, own in enumerate(np.stack(rounds, axis=1)):
        (folder / str(index)).write_bytes(tensor_bytes(layout.views(own)))


class Replay:
    is_app = True  # each gradient stands for a whole local training

    def __init__(self, node):
        self._folder, self._seconds = Path(node.options["folder"]), node.options["seconds"]
        self._gradients = load_file(self._folder / str(node.index))

    def initial_parameters(self):
        return load_file(self._folder / "initial")

    def begin_round(self, number):
        self._round = number

    def gradient(self, parameters):
        time.sleep(self._seconds)
        return 1.0, {name: rounds[self._round - 1] for name, rounds in self._gradients.items()}
