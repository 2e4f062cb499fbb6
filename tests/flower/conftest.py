import logging
import os
import subprocess

import pytest

from tests.flower.folder import Folder
from tests.flower.grid import MESH, RING
from tests.support import zygote
from tests.support.processes import ROOT

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"


@pytest.fixture(autouse=True)
def forking(monkeypatch):
    """`beer` and the ServerApp's process start without importing Flower again."""
    monkeypatch.setattr(zygote, "modules", zygote.FLOWER)


@pytest.fixture(autouse=True)
def quiet_flower(caplog):
    caplog.set_level(logging.WARNING, "flwr")


@pytest.fixture(params=[MESH, RING], ids=["grid", "ring"])
def route(request):
    """Settings of BeerStrategy."""
    return request.param


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return Folder(tmp_path)


@pytest.fixture
def offline():
    """The script through which Ray and Flower's servers must be started."""
    script = ROOT / "scripts" / "offline"
    probe = subprocess.run([script, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"no network namespace with loopback alone can be made: {probe.stderr}")
    return script
