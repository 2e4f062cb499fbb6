import json
import re
import sys

import numpy as np
import pytest

from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.conformance import Conformance
from tests.conformance.support import MINIMAL_CLIENT, run_documented
from tests.support.manual import Page


def test_it_conforms():
    output = run_documented(Page(MINIMAL_CLIENT / "README.md"), "beer conformance client")
    assert re.search(r"^passed +whole-run", output, re.MULTILINE)
    assert re.search(r"^passed +mesh-default-recipe", output, re.MULTILINE)
    assert re.search(r"^skipped +compressor-topk +it needs topk", output, re.MULTILINE)


@pytest.mark.parametrize(
    "settings",
    [
        {"task.options.size": 600},
        {"task.options.size": 3000, "fleet.topology": "ring"},  # large enough to be packed
    ],
    ids=["defaults", "ring"],
)
def test_it_trains_in_one_fleet_with_ordinary_clients(deployment, settings):
    """Node 0 seeds the fleet and node 2 takes its model from a neighbour."""
    deployment.init(
        {"task.use": "conformance", "fleet.nodes": 4, "training.rounds": 200, **settings}
    )
    deployment.relay()
    command = [sys.executable, "-X", "importtime", MINIMAL_CLIENT / "client.py"]
    minimal = [deployment.start("minimal", [*command, deployment.node_bundle(i)]) for i in (0, 2)]
    ordinary = {index: deployment.client(index) for index in (1, 3)}

    options = {"size": settings.get("task.options.size", 70)}
    tasks = [Conformance(NodeInfo("", index, 4, options=options)) for index in range(4)]
    models = []
    for process in minimal:
        log = process.ends()
        assert "numpy" in log and "beer_flwr" not in log
        models.append(np.float32(json.loads(re.findall(r"^\[.*\]$", log, re.MULTILINE)[-1])))
    for index, process in ordinary.items():
        process.ends()
        models.append(tasks[index].layout.flatten(deployment.model(index)))
    optimum = np.mean([task.target for task in tasks], axis=0)
    assert len({model.tobytes() for model in models}) == 1
    np.testing.assert_allclose(models[0], optimum, atol=1e-3)
