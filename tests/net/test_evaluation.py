"""Evaluation as the run goes, and the best model."""

import asyncio
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from beer_flwr.net.admin.pull import pull_models
from beer_flwr.net.ports import free_address
from beer_flwr.protocol.coordinator.ranking import MOST_KEPT
from beer_flwr.report.history import History
from beer_flwr.report.run_folder import RunFolder
from tests.support.processes import beer, eventually, settings
from tests.support.scored import COUNTING


def option(key, value=True):
    return settings({f"task.options.{key}": value})


def evaluated(deployment, index):
    return [row.round for row in History.load(deployment.out(index)).evaluations]


def test_evaluating_changes_no_bit_and_a_failure_ends_nothing(deployment):
    fleet = {"fleet.nodes": 2, "training.rounds": 40, "task.options.draws": True}
    deployment.init(COUNTING | fleet | {"fleet.evaluate-every": 0})
    deployment.relay()
    for client in deployment.clients():
        client.ends()
    unevaluated = deployment.model(0)["x"]
    assert evaluated(deployment, 0) == [40] and deployment.status()["evaluation"] is None

    deployment.init({"fleet.evaluate-every": 10}, new_run=True)
    deployment.apply()
    sound, failing = deployment.client(0), deployment.client(1, *option("fails"))
    sound.ends()
    assert failing.ends().count("the test set is gone") == 2  # the line of code, and its message
    assert evaluated(deployment, 0) == [10, 20, 30, 40]
    assert np.array_equal(deployment.model(1)["x"], unevaluated)

    status = json.loads(beer("status", deployment.bundles / "admin", "--json").stdout)
    assert (status["evaluation"]["round"], status["evaluation"]["nodes"]) == (40, 1)
    assert (status["best"]["round"], status["best"]["by"]) == (20, "accuracy")


def test_a_long_evaluation_is_rare_and_makes_nobody_late(deployment):
    fleet = {"fleet.nodes": 3, "fleet.pace": "typical", "training.rounds": 60}
    deployment.init(COUNTING | fleet | {"task.options.seconds": 0.01})
    relay = deployment.relay()
    clients = [deployment.client(0, *option("evaluate-seconds", 2.5)), deployment.client(1)]
    for client in [*clients, deployment.client(2)]:
        client.ends()
    assert evaluated(deployment, 0)[0] == 2 and len(evaluated(deployment, 0)) <= 3  # not all 30
    assert "set aside" not in relay.log
    assert deployment.summary(0)["nodes"][0]["health"]["work"] > 0.5


@pytest.mark.parametrize("topology", ["complete", "ring"])
def test_the_fleet_goes_on_beside_an_evaluation_that_hangs(deployment, topology):
    fleet = {"fleet.nodes": 3, "fleet.pace": "typical", "fleet.topology": topology}
    fleet |= {"training.rounds": 10**6, "task.options.seconds": 0.01}
    deployment.init(COUNTING | fleet | {"fleet.evaluate-every": 10})
    deployment.relay()
    deployment.client(0, *deployment.gate(0), *option("hang-at", 20))
    deployment.client(1), deployment.client(2)
    eventually(lambda: (deployment.status()["evaluation"] or {"round": 0})["round"] > 100)


def test_the_best_model_outlasts_a_liar_restarts_and_its_coordinator(deployment):
    fleet = {"fleet.nodes": 3, "fleet.topology": "ring", "fleet.evaluate-every": 10}
    fleet |= {"fleet.relays": [free_address(), free_address()], "training.rounds": 60}
    deployment.init(COUNTING | fleet | {"fleet.checkpoint-rounds": 1, "fleet.deposit": True})
    first, _ = deployment.relay(0), deployment.relay(1)
    admin, held = deployment.bundles / "admin", deployment.gate(45)
    lies = option("lies")
    clients = [deployment.client(index, *held, *lies * (index == 2)) for index in range(3)]
    eventually(lambda: (deployment.status()["evaluation"] or {"round": 0})["round"] == 40)
    printed = beer("status", admin).stdout
    assert "Round 40, as the mean of 3 nodes: accuracy 0.83, regret 40." in printed
    assert "The best is round 20, with accuracy 0.85." in printed

    for process in (first, *clients):
        process.crash()
    beer("promote", admin, "relay-1")
    clients = [deployment.client(index, *held, *lies * (index == 2)) for index in range(3)]
    deployment.reach(44)
    np.testing.assert_allclose(deployment.pull("--best")[0]["x"], 20, rtol=1e-5)

    deployment.open_gate()
    for client in clients:
        client.ends()
    best, printed = deployment.pull("--best")
    assert "The best model, of round 20 with accuracy 0.85" in printed
    np.testing.assert_allclose(best["x"], 20, rtol=1e-5)
    assert len([*deployment.state("node-0").glob("*/evaluated-*")]) == 1


def test_the_best_model_is_found_among_those_from_while_the_coordinator_was_down(deployment):
    fleet = {"fleet.nodes": 2, "fleet.relays": [free_address(), free_address()]}
    fleet |= {"fleet.evaluate-every": 2, "training.rounds": 120, "task.options.peak": 30}
    deployment.init(COUNTING | fleet)
    coordinator, _ = deployment.relay(0), deployment.relay(1)
    clients = deployment.clients(*deployment.gate(5))
    deployment.reach(4)
    coordinator.crash()
    deployment.open_gate()
    for client in clients:
        client.says("has finished")
    assert len([*deployment.state("node-0").glob("*/evaluated-*")]) <= MOST_KEPT
    deployment.relay(0)
    for client in clients:
        client.ends()
    best, printed = deployment.pull("--best")
    assert "of round 30 " in printed and best["x"][0] == pytest.approx(30)


def test_the_best_model_so_far_is_pulled_while_it_keeps_improving(deployment, tmp_path):
    fleet = {"fleet.nodes": 2, "fleet.evaluate-every": 1, "training.rounds": 10**6}
    deployment.init(COUNTING | fleet | {"task.options.peak": 10**6, "task.options.seconds": 0.01})
    deployment.relay(), deployment.clients()
    eventually(lambda: (deployment.status() or {}).get("best"))
    for attempt in range(5):
        folder, said = RunFolder.create(tmp_path / str(attempt)), []
        asyncio.run(pull_models(deployment._admin(), folder, [], said.append, best=True))
        assert f"of round {load_file(folder.model_path())['x'][0]:,.0f} with" in said[-1]
