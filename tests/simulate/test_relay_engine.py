"""`beer simulate` as a user runs it."""

import json
import signal
import subprocess

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.relay.engine import run_with_relays
from tests.simulate.vector.problems import fleet
from tests.support import quadratic
from tests.support.processes import BEER, QUADRATIC, beer, eventually, settings


def simulate(out, values, processes=1):
    """Without the command and its report, which would take longer than these runs."""
    summary = run_with_relays(fleet(values), RunFolder.create(out), Observer(), processes=processes)
    return summary.model_dump()


def node_models(out, key="x"):
    return np.array(
        [load_file(path)[key] for path in sorted(out.glob("nodes/*/model.safetensors"))]
    )


def test_with_no_arguments_every_node_learns_all_digits(tmp_path):
    shown = beer("simulate", cwd=tmp_path)
    printed = shown.stdout
    assert "auto: topology = complete, algorithm = beer-mesh, compressor = lowrank:" in shown.stderr
    [out] = (tmp_path / "runs").iterdir()
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["rounds"], len(summary["nodes"])) == (600, 8)
    assert min(node["metrics"]["accuracy"] for node in summary["nodes"]) >= 0.93
    assert f"{summary['metrics']['accuracy']:.4f}" in printed
    assert printed.splitlines()[-3:] == summary["verdict"]["findings"] and "closing" not in printed
    assert summary["verdict"]["agreed"] and summary["verdict"]["learned"]
    mean = load_file(out / "model.safetensors")["hidden.weight"]
    np.testing.assert_allclose(mean, node_models(out, "hidden.weight").mean(axis=0), atol=1e-6)

    assert "never overwritten" in beer("simulate", "--out", out, status=2).stderr
    assert json.loads((out / "summary.json").read_text()) == summary


def test_the_same_seed_gives_the_same_bits(tmp_path):
    values = {"fleet.nodes": 3, "training.rounds": 30, "training.compressor": "gsgd:5"}
    for name, seed, processes in (("a", 5, 1), ("b", 5, 2), ("c", 6, 1)):
        simulate(tmp_path / name, values | {"training.seed": seed}, processes)
    a, b, c = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


def test_sign_costs_at_most_2_2_bits_on_the_wire(tmp_path):
    values = {"task.use": QUADRATIC, "task.options.size": 50_000, "fleet.nodes": 3}
    values["fleet.topology"] = "ring"
    summary = simulate(tmp_path, values | {"training.rounds": 100, "training.consensus-rounds": 0})
    for node in summary["nodes"]:
        assert 1 < 8 * node["bytes_sent"] / 50_000 / 100 <= 2.2
        assert node["bytes_received"] == pytest.approx(2 * node["bytes_sent"], rel=0.01)


@pytest.mark.parametrize("route", [{"fleet.topology": "ring"}, {"training.compressor": "none"}])
def test_one_node_with_local_steps_is_plain_sgd(tmp_path, route):
    """On the mesh, a node applies its own delta as it was compressed."""
    values = {"task.use": QUADRATIC, "fleet.nodes": 1, "training.schedule": "constant"} | route
    simulate(
        tmp_path, values | {"training.rounds": 4, "training.local-steps": 3, "training.lr": 0.1}
    )
    np.testing.assert_allclose(
        node_models(tmp_path)[0], quadratic.point(0) * (1 - 0.9**12), rtol=1e-5
    )


def test_weighting_by_examples_moves_the_optimum(tmp_path):
    values = {"task.use": QUADRATIC, "fleet.nodes": 2, "training.weighting": "examples"}
    simulate(tmp_path, values | {"training.rounds": 200})
    optimum = (quadratic.point(0) + 2 * quadratic.point(1)) / 3
    np.testing.assert_allclose(node_models(tmp_path), [optimum] * 2, atol=1e-3)


def test_a_run_that_diverges_says_where_and_what_to_lower(tmp_path):
    values = {"task.use": QUADRATIC, "fleet.nodes": 2, "training.lr": 300}
    message = beer("simulate", "--out", tmp_path, *settings(values), status=1).stderr
    assert "diverged in round" in message and "node-" in message
    assert "Lower training.lr (now 300)" in message
    assert "Traceback" not in message


TASK = """
import subprocess, sys
import numpy as np

class Task:
    def __init__(self, node):
        self.node, self.steps = node, 0
        self.helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])

    def initial_parameters(self):
        return {"x": np.zeros(2)}

    def gradient(self, parameters):
        self.steps += 1
        if self.steps == 3 and self.node.index == 1:
            print("third step", flush=True)
            if sys.stdin.read() or self.node.options["fail"]:
                raise ValueError("bad [bold]batch")
        return 0.0, {"x": np.ones(2)}
"""


@pytest.mark.parametrize("ending", ["exception", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(deployment, tmp_path, ending):
    (tmp_path / "my task.py").write_text(TASK)
    values = {"task.use": "my task.py:Task", "task.options.fail": ending == "exception"}
    values |= {"fleet.nodes": 2, "training.rounds": 10**8}
    simulation = deployment.start(
        "simulate",
        [*BEER, "simulate", *settings(values)],
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        # A shell that runs the tests in the background has them ignore SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    if ending != "exception":
        simulation.says("third step")
        simulation.send_signal(ending)
    assert simulation.wait(120) != 0

    def left_behind():
        found = psutil.process_iter(["cwd", "status"])
        return [p for p in found if p.info["cwd"] == str(tmp_path) and p.info["status"] != "zombie"]

    eventually(lambda: not left_behind(), "the workers to end")
    if ending == "exception":
        assert "the task failed on node-1" in simulation.log
        assert 'my task.py", line 18, in gradient' in simulation.log
        assert "ValueError: bad [bold]batch" in simulation.log
        assert "beer_flwr" not in simulation.log
    else:
        assert "Traceback" not in simulation.log
