"""Every strategy that flwr ships runs through BeerGrid. The benchmark has longer runs."""

import json

import numpy as np
import pytest
from flwr.app import ArrayRecord, Context, RecordDict
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.common import Code, FitRes, Parameters, Status
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server import strategy as older
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as newer

from beer_flwr.flower import BeerGrid, wrap
from benchmarks.flower_grid import NO_FLOAT_MODEL, NODES, STRATEGIES, Perceptron, run
from tests.flower import toy
from tests.flower.grid import FaultyGrid


def points(seed, count):
    centres = np.random.default_rng(0).normal(0, 0.3, (10, 150))
    labels = np.arange(count) % 10
    noise = np.random.default_rng(seed).normal(size=(count, 150)) / np.arange(1, 151) ** 0.25
    return (centres[labels] + noise).astype("f") / 2, labels


@pytest.mark.parametrize("name", STRATEGIES)
def test_one_that_trains_a_float_model_learns_as_it_does_alone(name):
    data = points(1, 2000), points(2, 2000)
    (alone, whole), (ours, traffic) = (
        run(name, Perceptron(data, NODES, 0, "iid"), NODES, 0, compressor, rounds=4)
        for compressor in ("none", "auto")
    )
    assert alone["accuracy"] > 0.5 and ours["accuracy"] > alone["accuracy"] - 0.01
    assert traffic.uploaded.total() < whole.uploaded.total() / 5


def tree(number):
    model = {"gbtree_model_param": {"num_trees": "1", "num_parallel_tree": "1"}}
    model |= {"iteration_indptr": [0, 1], "trees": [{"id": 0, "leaf": number}], "tree_info": [0]}
    return json.dumps({"learner": {"gradient_booster": {"model": model}}}).encode()


@pytest.mark.parametrize("name", sorted(NO_FLOAT_MODEL & {*newer.__all__}))
def test_trees_pass_through_unchanged_and_the_log_says_so(name, caplog):
    app = toy.app_of(lambda arrays, _: {"0": np.frombuffer(tree(arrays["0"].size), np.uint8)})

    def end(grid):
        initial = ArrayRecord([np.zeros(0, np.uint8)])
        return getattr(newer, name)(fraction_evaluate=0).start(grid, initial, 3).arrays["0"].data

    assert end(BeerGrid(FaultyGrid(wrap(app), 2))) == end(FaultyGrid(app, 2))
    assert caplog.text.count("were not compressed") == 1


@pytest.mark.parametrize("name", ["FedXgbBagging", "FedXgbCyclic", "FedAvgAndroid"])
def test_the_older_apis_own_formats_pass_through_unchanged(name, caplog):
    class Raw(Client):
        def fit(self, ins):
            given.append(ins.parameters.tensors)
            size = sum(map(len, ins.parameters.tensors))
            data = np.full(9, size, "f").tobytes() if "Android" in name else tree(size)
            return FitRes(Status(Code.OK, ""), Parameters([data], ""), 1, {})

    def server_fn(context):
        strategy = getattr(older, name)(fraction_evaluate=0, initial_parameters=Parameters([], ""))
        return ServerAppComponents(strategy=strategy, config=ServerConfig(3))

    given = []
    for around in (lambda app: app, wrap):
        grid = FaultyGrid(around(ClientApp(lambda context: Raw())), 2)
        around(ServerApp(server_fn=server_fn))(grid, Context(1, 1, {}, RecordDict(), {}))
    assert given[-1] and given[: len(given) // 2] == given[len(given) // 2 :]
    assert caplog.text.count("were not compressed") == 1
