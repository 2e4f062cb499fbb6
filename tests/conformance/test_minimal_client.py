import json
import re
import sys

import numpy as np
import pytest

from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.conformance import Conformance
from tests.conformance.support import MINIMAL_CLIENT, assert_conforms, play, run_documented
from tests.support.manual import Page

README = Page(MINIMAL_CLIENT / "README.md")


@pytest.mark.parametrize("profile", ["member", "graph"])
def test_it_conforms(profile):
    words = README.command(f"beer conformance {profile}")
    features = words[words.index("--features") + 1]
    passed = assert_conforms(profile, MINIMAL_CLIENT / "client.py", features=features)
    assert "whole-run" in passed and "goodbye" not in passed


def test_the_command_of_its_page_works():
    output = run_documented(
        README, "beer conformance member", "--case", "whole-run", "--case", "S11"
    )
    assert re.search(r"^passed +member/whole-run", output, re.MULTILINE)
    assert re.search(r"^skipped +member/goodbye +it needs goodbye", output, re.MULTILINE)


def test_a_failure_names_the_feature_that_its_case_needs():
    details = play("member", "step-with-buffers", [MINIMAL_CLIENT / "client.py"]).details
    assert "If the command lacks buffers, leave that out of --features." in details


def start_minimal(deployment, index):
    """In a new interpreter and not a fork, so that its log lists all that it imports."""
    command = ["env", "PYTHONPROFILEIMPORTTIME=1", sys.executable, MINIMAL_CLIENT / "client.py"]
    return deployment.start("minimal", [*command, deployment.node_bundle(index)])


def printed_model(process):
    log = process.ends()
    assert "numpy" in log and "beer_flwr" not in log
    return np.float32(json.loads(re.findall(r"^\[.*\]$", log, re.MULTILINE)[-1]))


@pytest.mark.parametrize(
    "settings",
    [
        {"task.options.size": 600},
        {"task.options.size": 3000, "fleet.topology": "ring"},  # large enough to be packed
    ],
    ids=["defaults", "ring"],
)
def test_it_trains_in_one_fleet_with_ordinary_clients(deployment, settings):
    """On the ring, node 0 seeds the fleet and node 2 takes its model from a neighbour."""
    deployment.init(
        {"task.use": "conformance", "fleet.nodes": 4, "training.rounds": 200, **settings}
    )
    deployment.relay()
    minimal = [start_minimal(deployment, index) for index in (0, 2)]
    ordinary = {index: deployment.client(index) for index in (1, 3)}

    options = {"size": settings["task.options.size"]}
    tasks = [Conformance(NodeInfo("", index, 4, options=options)) for index in range(4)]
    models = [*map(printed_model, minimal)]
    for index, process in ordinary.items():
        process.ends()
        models.append(tasks[index].layout.flatten(deployment.model(index)))
    optimum = np.mean([task.target for task in tasks], axis=0)
    assert len({model.tobytes() for model in models}) == 1
    np.testing.assert_allclose(models[0], optimum, atol=1e-3)


def test_it_comes_late_and_goes_on_from_a_snapshot(deployment):
    """The entries outweigh a snapshot more than once, so the relay has dropped the first ones."""
    options = {"size": 50_000}
    training = {"training.rounds": 60, "training.compressor": "none"}
    fleet = {"fleet.nodes": 2, "fleet.min-nodes": 1, "fleet.grace": 3}
    deployment.init({"task.use": "conformance", "task.options.size": 50_000, **training, **fleet})
    deployment.relay()
    deployment.client(0).ends()
    layout = Conformance(NodeInfo("", 0, 2, options=options)).layout
    model = printed_model(start_minimal(deployment, 1))
    assert model.tobytes() == layout.flatten(deployment.model(0)).tobytes()
