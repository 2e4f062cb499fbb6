"""Choosing one of the three engines, and running a fleet on it."""

from functools import partial
from pkgutil import resolve_name
from typing import Any

from beer_flwr.core.step.settings import BASELINES
from beer_flwr.fleet.config import Fleet
from beer_flwr.report.run_folder import RunFolder, Summary
from beer_flwr.simulate.flower_app import rehearse, runs_on_a_grid
from beer_flwr.simulate.observer import Observer

# Each is imported only when it runs, since the grid engine loads Flower.
_ENGINES = {
    "relay": "beer_flwr.simulate.relay.engine:run_with_relays",
    "vector": "beer_flwr.simulate.vector.engine:run_with_vectors",
    "grid": "beer_flwr.simulate.grid.engine:run_on_a_grid",
}


def choose_engine(fleet: Fleet, asked: str | None, default: str = "relay") -> str:
    """The engine that was asked for. Otherwise a Flower app gets the grid engine if that can run
    it, a baseline the vector engine, and the rest `default`."""
    if runs_on_a_grid(fleet, asked):
        return "grid"
    return asked or ("vector" if fleet.training.algorithm in BASELINES else default)


def run_engine(
    engine: str, fleet: Fleet, folder: RunFolder, observer: Observer, **options: Any
) -> Summary:
    """Trains the fleet and writes its run folder. `options` are the engine's own."""
    run: partial[Summary] = partial(
        resolve_name(_ENGINES[engine]), folder=folder, observer=observer, **options
    )
    return run(fleet) if engine == "grid" else rehearse(fleet, folder, run)
