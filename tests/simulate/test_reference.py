"""Against trajectories from the BEER authors' update rules, over real gRPC.

Set BEER_REFERENCE_DATA to a folder with reference_trajectories.json, a9a.gz and a9a.t.gz.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from beer_flwr.core.layout import Layout, Model
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.net.client.client import Client
from beer_flwr.protocol.node.node import Work

FOLDER = os.environ.get("BEER_REFERENCE_DATA")
pytestmark = pytest.mark.skipif(not FOLDER, reason="BEER_REFERENCE_DATA is not set")
CASES = json.loads(Path(FOLDER, "reference_trajectories.json").read_text()) if FOLDER else []


@pytest.mark.parametrize(
    ("case", "run"),
    [
        pytest.param(case, run, id=f"{case['name']}, {run['algorithm']}, {run['compressor']}")
        for case in CASES
        for run in case["runs"]
    ],
)
def test_trajectory(deployment, case, run):
    training = {key: run[key] for key in ("algorithm", "compressor", "lr", "gamma")}
    training |= {"rounds": 40, "schedule": "constant", "momentum": 0, "consensus-rounds": 0}
    fleet = {"fleet.nodes": len(case["A"]), "fleet.topology": case["edges"]}
    deployment.init(fleet | {f"training.{key}": value for key, value in training.items()})
    deployment.relay()

    def trajectory(index):
        A, b, models = np.array(case["A"][index]), np.array(case["b"][index]), {}
        model = Model(np.float32(case["x0"]), np.zeros(0, np.float32), {})
        bundle = Bundle.load(deployment.node_bundle(index), "node")
        with Client(bundle, Layout.flat(model.x.size), model, state=None) as client:
            while round_ := client.next_round():
                x = round_.model.x
                gradient = A.T @ (A @ x - b) + 0.1 * x / (1 + x**2) ** 2
                models[str(round_.number - 1)] = x.copy()
                client.submit(Work(np.float32(gradient)))
            return models | {"40": client.model.x}

    with ThreadPoolExecutor(len(case["A"])) as pool:
        nodes = list(pool.map(trajectory, range(len(case["A"]))))
    for round_, expected in run["x_after_round"].items():
        np.testing.assert_allclose([node[round_] for node in nodes], expected, atol=1e-5)
