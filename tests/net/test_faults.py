"""Real processes that crash, and real connections that break."""

import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from beer_flwr.core.layout import Layout, Model
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.net.client.client import Client
from beer_flwr.net.ports import free_address
from beer_flwr.protocol.node.node import Work
from benchmarks.proxy import Proxy
from tests.support import quadratic
from tests.support.lockstep import run_in_lockstep
from tests.support.processes import QUADRATIC, eventually, simulate

FLEET = {"fleet.nodes": 3, "training.rounds": 300}
RING = FLEET | {"fleet.topology": "ring"}
# The coordinator lets a lost estimate fade at a tick of its clock, which may be many rounds late.
LONG = FLEET | {"training.rounds": 700}
SHORT = {"training.rounds": 60}
on_both = pytest.mark.parametrize("fleet", [FLEET, RING], ids=["mesh", "ring"])


def undisturbed(deployment):
    """The same run with no network at all."""
    fleet = deployment.fleet
    points = [quadratic.point(index) for index in range(len(fleet.names))]
    return run_in_lockstep(
        fleet.topology, fleet.training, 0 * points[0], lambda i, x: x - points[i]
    )


def assert_not_a_bit_changed(deployment, clients):
    for index, (client, expected) in enumerate(zip(clients, undisturbed(deployment), strict=True)):
        client.ends()
        assert deployment.model(index)["x"].tobytes() == expected.tobytes()


def assert_at_optimum(deployment, clients):
    """On the mesh, a trace is left of the estimate of a node that has gone for good."""
    fades = deployment.fleet.graph == "complete" and len(clients) < len(deployment.fleet.names)
    for index, client in clients.items():
        client.ends()
        assert quadratic.error(deployment.model(index)["x"], clients) < (2e-2 if fades else 1e-3)
    assert len({deployment.model(index)["x"].tobytes() for index in clients}) == 1


def start_held(deployment, at):
    """All clients, with node-0 holding the fleet in its gradient number `at`."""
    others = range(1, len(deployment.fleet.names))
    clients = [deployment.client(0, *deployment.gate(at)), *map(deployment.client, others)]
    deployment.reach(at - 1)
    return clients


@on_both
def test_cut_connections_change_no_bit(deployment, fleet):
    listen = free_address()
    with Proxy(listen, delay=0.002) as proxy:
        deployment.init(fleet | {"fleet.relays": [proxy.address], "training.rounds": 100})
        deployment.relay(0, "--listen", listen)
        clients = deployment.clients(*deployment.gate(90))
        for client in clients:
            client.says("has the neighbours")
        for cuts in range(1, 7):
            time.sleep(0.1)
            proxy.cut()
            eventually(lambda n=cuts: all(c.log.count("is connected to") > n for c in clients))
        deployment.open_gate()
        assert_not_a_bit_changed(deployment, clients)
    assert all(client.log.count("Reconnecting") >= 2 for client in clients)


@on_both
def test_a_killed_relay_changes_no_bit(deployment, fleet):
    deployment.init(fleet | SHORT | {"task.options.seconds": 0.01})
    relay = deployment.relay()
    clients = start_held(deployment, 20)
    deployment.open_gate()
    time.sleep(0.1)
    relay.crash()
    relay = deployment.relay()
    assert_not_a_bit_changed(deployment, clients)
    assert "out of the fleet" not in relay.log


@pytest.mark.parametrize("lost", [0, 1])
def test_losing_a_relay_costs_only_a_reconnect(deployment, lost):
    two = {"fleet.relays": [free_address(), free_address()]}
    deployment.init((FLEET if lost else RING) | SHORT | two)
    relays = [deployment.relay(0), deployment.relay(1)]
    clients = start_held(deployment, 20)
    assert [node["relay"] for node in deployment.status()["nodes"]] == [
        "relay-0",
        "relay-1",
        "relay-0",
    ]
    relays[lost].crash()
    deployment.open_gate()
    if lost == 0:  # training goes on without the coordinator, but only it can announce the end
        for client in clients:
            client.says("has finished")
        deployment.relay(0)
    assert_not_a_bit_changed(deployment, clients)


@on_both
def test_a_killed_client_rejoins(deployment, fleet):
    deployment.init(fleet)
    relay = deployment.relay()
    clients = start_held(deployment, 50)
    clients[0].crash()
    clients[0] = deployment.client(0)
    assert_at_optimum(deployment, dict(enumerate(clients)))
    assert "has a checkpoint of round 45" in clients[0].log
    assert "node-0 is out of the fleet: it was restarted" in relay.log


@on_both
def test_a_power_cut_and_a_truncated_checkpoint(deployment, fleet):
    run = deployment.init(fleet).run
    relay = deployment.relay()
    for process in [relay, *start_held(deployment, 100)]:
        process.crash()
    newest = deployment.state("node-0") / run / "checkpoint.safetensors"
    newest.write_bytes(newest.read_bytes()[:-10])

    clients = deployment.clients()
    relay = deployment.relay()
    assert_at_optimum(deployment, dict(enumerate(clients)))
    assert "checkpoint.safetensors is cut short" in clients[0].log
    assert "has a checkpoint of round 75" in clients[0].log
    resumed = f"node-1 seeds run {run} at round 90" if fleet is RING else "leads from round 99 on"
    assert resumed in relay.log


@pytest.mark.parametrize(("how", "fleet"), [(signal.SIGKILL, LONG), (signal.SIGSTOP, RING)])
def test_the_rest_go_on_without_a_client_that_is_gone(deployment, how, fleet):
    deployment.init(fleet | {"fleet.nodes": 4, "fleet.grace": 5, "fleet.min-nodes": 4})
    relay = deployment.relay()
    clients = dict(enumerate(start_held(deployment, 20)))
    deployment.init({"fleet.min-nodes": 3})
    deployment.apply()
    gone = clients.pop(0)
    gone.send_signal(how)
    assert_at_optimum(deployment, clients)
    assert "node-0 is out of the fleet: it was not heard from for 5 s" in relay.log

    gone.crash()
    late = deployment.client(0, "--state", deployment.state("other"))
    # On the mesh it finishes by the log.
    assert ("missed the end, and takes the final model" in late.ends()) == (fleet is RING)
    assert np.array_equal(deployment.model(0)["x"], deployment.model(1)["x"])


def test_sigterm_checkpoints_and_leaves_at_once(deployment):
    deployment.init(LONG | {"fleet.grace": 1000})
    relay = deployment.relay()
    clients = dict(enumerate(start_held(deployment, 38)))
    clients[0].terminate()
    clients.pop(0).ends()
    assert_at_optimum(deployment, clients)
    assert "node-0 is out of the fleet: it left: it was stopped" in relay.log
    assert "has a checkpoint of round 37" in deployment.client(0).ends()


def test_a_hung_client_is_evicted_and_returns_when_it_wakes(deployment):
    patience = {"fleet.stall": 4, "fleet.grace": 9, "fleet.min-nodes": 3}
    deployment.init(FLEET | patience | {"training.rounds": 150})
    relay = deployment.relay()
    clients = [
        deployment.client(0, *deployment.gate(20)),
        deployment.client(1),
        deployment.client(2),
    ]
    relay.says("node-0 is out of the fleet: it kept the others waiting for 4 s")
    eventually(lambda: deployment.status()["state"] == "paused")
    deployment.open_gate()
    assert_at_optimum(deployment, dict(enumerate(clients)))


def test_a_client_whose_optimizer_hangs_is_evicted(deployment):
    deployment.init(RING | {"fleet.stall": 2, "fleet.grace": 9, "fleet.min-nodes": 3})
    relay = deployment.relay()
    for index in (1, 2):
        deployment.client(index)
    evicted = "node-0 is out of the fleet: it kept the others waiting for 2 s"
    optimizer = SimpleNamespace(descend=lambda x, v, factor: relay.says(evicted))
    bundle, layout = Bundle.load(deployment.node_bundle(0), "node"), Layout.flat(40)
    model = Model(np.zeros(40, np.float32), np.zeros(0, np.float32), {})
    with Client(bundle, layout, model, state=None, optimizer=optimizer) as client:
        client.next_round()
        client.submit(Work(np.ones(40, np.float32)))
        client.next_round()
    assert evicted in relay.log


def test_a_gradient_of_over_two_graces_evicts_nobody(deployment):
    deployment.init({"fleet.nodes": 2, "fleet.grace": 3, "training.rounds": 30})
    relay = deployment.relay()
    clients = start_held(deployment, 5)
    time.sleep(7)
    deployment.open_gate()
    assert_not_a_bit_changed(deployment, clients)
    assert "out of the fleet" not in relay.log


def test_a_message_that_takes_longer_than_grace_and_stall_evicts_nobody(deployment):
    listen, size = free_address(), 400_000  # 13 s at 1 Mbit/s
    with Proxy(listen, up=1e6, down=1e6) as proxy:
        training = {
            "training.algorithm": "dsgd",
            "training.rounds": 1,
            "training.local-steps": 2,  # so that each waits for the other's delta
            "training.consensus-rounds": 0,
        }
        fleet = {
            "fleet.nodes": 2,
            "fleet.relays": [proxy.address],
            "fleet.grace": 6,
            "fleet.stall": 10,
            "fleet.deposit": False,
        }
        deployment.init(training | fleet | {"task.options.size": size})
        relay = deployment.relay(0, "--listen", listen)
        logs = [client.ends() for client in deployment.clients()]
    assert deployment.summary(0)["nodes"][0]["bytes_received"] > 4 * size
    assert "out of the fleet" not in relay.log
    assert not any("Reconnecting" in log for log in logs)


def test_32_clients_train_through_one_relay(tmp_path):
    settings = {"task.use": QUADRATIC, "fleet.nodes": 32, "training.rounds": 12, "training.lr": 1}
    summary = simulate(tmp_path / "run", settings | {"training.schedule": "constant"})
    assert (summary["settings"]["algorithm"], summary["disagreement"]) == ("beer-mesh", 0)
    assert quadratic.error(load_file(tmp_path / "run/model.safetensors")["x"], range(32)) < 1e-2
    assert [node["name"] for node in summary["nodes"] if node["aggregates"]] == ["node-0"]
    verdict = summary["verdict"]
    assert verdict["bytes_received"] < verdict["mean_bytes"][1] < verdict["aggregator_bytes"][1]
    assert "an ordinary member sent" in verdict["findings"][0]
