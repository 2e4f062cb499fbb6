"""Models and fleets at and over the limits."""

import os
import pty
import resource
import subprocess
from contextlib import suppress
from functools import partial

import pytest

from beer_flwr.errors import ConfigError
from beer_flwr.fleet import plan
from beer_flwr.fleet.bundle import Bundle
from tests.support.processes import BEER, ROOT, beer, settings

OUTSIZE = {"task.use": f"{ROOT}/tests/support/outsize.py:Outsize", "fleet.nodes": 2}
VALUES = {"task.options.size": 2**31 + 5}, "2,147,483,653 values, and the limit is 2,147,483,647"
TENSORS = {"task.options.count": 70_000}, "70,000 tensors, and the limit is 65,536"
NAME = {"task.options.name": "x" * 2000}, "over the limit of 1,024 characters"


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [("vector", *VALUES), ("vector", *TENSORS), ("vector", *NAME), ("relay", *VALUES)],
)
def test_a_simulation_refuses_an_outsize_model(tmp_path, engine, options, message):
    shown = beer(
        "simulate", "--engine", engine, *settings(OUTSIZE | options), cwd=tmp_path, status=2
    )
    assert message in shown.stderr and "Traceback" not in shown.stderr


def test_a_device_refuses_it_before_it_dials(deployment):
    deployment.init(OUTSIZE | VALUES[0])
    assert VALUES[1] in deployment.client(0).ends(2)


def test_a_plan_that_no_relay_would_accept_changes_nothing(deployment, monkeypatch):
    monkeypatch.setattr(plan, "_MAX_PLAN_BYTES", 2000)
    before = deployment.init({"fleet.nodes": 3}).plan
    with pytest.raises(ConfigError, match=r"a plan of 20 nodes takes .* Use fewer nodes"):
        deployment.init({"fleet.nodes": 20})
    assert Bundle.load(deployment.bundles / "admin", "admin").plan() == before
    assert not deployment.node_bundle(3).exists()


def test_a_large_init_shows_its_progress_on_a_terminal(tmp_path):
    (tmp_path / "fleet.toml").write_text("[fleet]\nnodes = 200")
    ours, theirs = pty.openpty()
    command = [*BEER, "init", "fleet.toml", "--out", "bundles"]
    environment = os.environ | {"TERM": "xterm"}
    shown = b""
    with subprocess.Popen(command, cwd=tmp_path, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with (
            os.fdopen(ours, "rb", 0) as terminal,
            suppress(OSError),
        ):  # how Linux says that it ended
            while piece := terminal.read(4096):
                shown += piece
    assert process.returncode == 0 and b"certificates" in shown and b"100%" in shown
    assert Bundle.load(tmp_path / "bundles/nodes/node-199", "node").name == "node-199"


def test_a_large_mesh_is_initialized_in_little_memory(tmp_path):
    """A list of its 2 million edges would not fit."""
    (tmp_path / "fleet.toml").write_text("[fleet]\nnodes = 2001")
    limit = partial(resource.setrlimit, resource.RLIMIT_DATA, (300 << 20, 300 << 20))
    subprocess.check_call(
        [*BEER, "init", "fleet.toml", "--out", "b"], cwd=tmp_path, preexec_fn=limit
    )
    assert Bundle.load(tmp_path / "b/nodes/node-2000", "node").name == "node-2000"
