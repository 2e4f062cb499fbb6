"""Apps whose result under FedAvg is known, over relays and on a ring inside Flower."""

from dataclasses import dataclass

import numpy as np
import pytest
from safetensors.numpy import load_file

from beer_flwr.errors import ConfigError
from beer_flwr.flower import BeerStrategy, wrap
from beer_flwr.flower.arrays import from_record, to_record
from tests.flower import known
from tests.flower.grid import FaultyGrid
from tests.support.processes import ROOT, beer, settings, simulate

PYPROJECT = """
[tool.flwr.app.components]
clientapp = "app:client"
serverapp = "app:server"
"""
APP = """
import sys
sys.path.append({root!r})
from tests.flower import known
client, server = known.client(known.{step}), known.server(known.{step}, {rounds})
"""


@dataclass
class Outcome:
    model: dict
    totals: list  # of the model that each node ended with
    uploaded: float  # by a node, on average
    closing: float


class InsideFlower:
    def __init__(self, folder, topology):
        self.topology = topology

    def run(self, step, nodes, rounds):
        grid = FaultyGrid(wrap(known.client(step)), nodes)
        strategy = BeerStrategy(topology=self.topology)
        model = from_record(strategy.start(grid, to_record(step.initial), rounds).arrays)
        totals = [call.reply.content["metrics"]["total"] for call in grid.calls[-nodes:]]
        sent = strategy.traffic.uploaded
        return Outcome(model, totals, sent.total() / nodes, sent["closing"] / nodes)

    def refusal(self, *arguments):
        with pytest.raises(ConfigError) as error:
            self.run(*arguments)
        return str(error.value)


class OverRelays:
    def __init__(self, folder, topology):
        self.folder, self.values = folder, {"fleet.topology": topology}
        self.arguments = ["--engine", "relay", "--processes", 1]

    def run(self, *arguments):
        out = self.folder / "out"
        nodes = simulate(out, self._write(*arguments), *self.arguments)["nodes"]
        sent = [np.mean([n[key] for n in nodes]) for key in ("bytes_sent", "closing_bytes_sent")]
        totals = [node["metrics"]["total"] for node in nodes]
        return Outcome(load_file(out / "model.safetensors"), totals, *sent)

    def refusal(self, *arguments):
        values = settings(self._write(*arguments))
        return beer("simulate", *values, *self.arguments, cwd=self.folder, status=3).stderr

    def _write(self, step, nodes, rounds):
        (self.folder / "pyproject.toml").write_text(PYPROJECT)
        code = APP.format(root=str(ROOT), step=step.__name__, rounds=rounds)
        (self.folder / "app.py").write_text(code)
        own = {"task.use": f"flower:{self.folder}", "fleet.nodes": nodes, "training.rounds": rounds}
        return self.values | own


@pytest.fixture(
    params=[(InsideFlower, "ring"), (OverRelays, "auto"), (OverRelays, "ring")],
    ids=["inside", "mesh", "ring"],
)
def fleet(request, tmp_path):
    kind, topology = request.param
    return kind(tmp_path, topology)


def test_a_node_with_seven_times_the_data_counts_seven_times(fleet):
    model = fleet.run(known.nine_tenths, 8, 60).model
    expected = np.average([known.point(node) for node in range(8)], 0, [7, 1, 1, 1, 1, 1, 1, 1])
    np.testing.assert_allclose(model["w"], expected, atol=0.01)


@pytest.mark.parametrize("nodes", [2, 5])
def test_three_rounds_end_with_one_model_for_less_than_one_dense_upload(fleet, nodes):
    outcome = fleet.run(known.regression, nodes, 3)
    assert outcome.totals == [float(outcome.model["w"].sum())] * nodes
    assert outcome.closing < outcome.uploaded < known.regression.initial["w"].nbytes
    fedavg = known.fedavg(known.regression, nodes, 3)["w"]
    assert known.regression_loss(outcome.model["w"]) < 1.3 * known.regression_loss(fedavg)


@pytest.mark.parametrize("rounds", [9, 10])
def test_an_app_that_adds_one_a_round_ends_at_the_number_of_rounds(fleet, rounds):
    np.testing.assert_allclose(fleet.run(known.add_one, 3, rounds).model["w"], rounds, atol=0.02)


@pytest.mark.parametrize(("step", "rounds"), [(known.add_one, 10), (known.regression, 3)])
def test_the_algorithm_fedavg_is_the_apps_fedavg(tmp_path, step, rounds):
    fleet = OverRelays(tmp_path, "auto")
    fleet.values["training.algorithm"], fleet.arguments = "fedavg", ["--engine", "vector"]
    expected = known.fedavg(step, 3, rounds)["w"]
    np.testing.assert_allclose(fleet.run(step, 3, rounds).model["w"], expected, atol=1e-6)


def test_batchnorm_statistics_are_weighted_by_examples(fleet):
    model = fleet.run(known.lopsided_statistics, 3, 10).model
    np.testing.assert_allclose(model["bn.running_mean"], 0.2, atol=0.01)


def test_a_node_counts_from_the_round_in_which_its_data_arrives(fleet):
    np.testing.assert_allclose(fleet.run(known.late_data, 3, 30).model["w"], 1, atol=0.01)


def test_a_fleet_without_any_example_is_refused(fleet):
    assert "every node has 0 examples" in fleet.refusal(known.no_data, 3, 5)
