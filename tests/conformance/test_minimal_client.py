import json
import re
import sys

import numpy as np

from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.conformance import Conformance
from tests.conformance.support import MINIMAL_CLIENT, run_documented
from tests.support.manual import Page


def test_it_conforms():
    output = run_documented(Page(MINIMAL_CLIENT / "README.md"), "beer conformance client")
    assert re.search(r"^passed +whole-run", output, re.MULTILINE)
    assert re.search(r"^skipped +compressor-topk +it needs topk", output, re.MULTILINE)


def test_it_trains_in_one_fleet_with_ordinary_clients(deployment):
    """Node 0 seeds the fleet and node 2 takes its model from a neighbour."""
    deployment.init({"task.use": "conformance", "fleet.nodes": 4, "training.rounds": 200})
    deployment.relay()
    command = [sys.executable, "-X", "importtime", MINIMAL_CLIENT / "client.py"]
    minimal = [deployment.start("minimal", [*command, deployment.node_bundle(i)]) for i in (0, 2)]
    ordinary = {index: deployment.client(index) for index in (1, 3)}

    tasks = [Conformance(NodeInfo("", index, 4)) for index in range(4)]
    models = []
    for process in minimal:
        log = process.ends()
        assert "numpy" in log and "beer_flwr" not in log
        models += map(json.loads, re.findall(r"^\[.*\]$", log, re.MULTILINE))
    for index, process in ordinary.items():
        process.ends()
        models.append(tasks[index].layout.flatten(deployment.model(index)))
    optimum = np.mean([task.target for task in tasks], axis=0)
    np.testing.assert_allclose(models, [optimum] * 4, atol=1e-3)
