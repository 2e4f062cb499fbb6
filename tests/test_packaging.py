"""The package as users install it: built from the sources, and run outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.processes import BEER, ROOT, beer

HEAVY = {"torch", "flwr", "matplotlib", "scipy"}


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_a_wheel_from_the_dockerfiles_sources_trains(tmp_path, compiler):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    copied = re.findall(r"^COPY (.*) /source", (ROOT / "deploy/Dockerfile").read_text(), re.M)
    for path in (ROOT / name for name in " ".join(copied).split()):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, source / path.name)
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    subprocess.run(build, cwd=source, env=os.environ | {"CC": compiler}, check=True)

    [wheel] = source.glob("dist/*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    compiled = bool(shutil.which(compiler))
    assert (site / "beer_flwr/core/libkernels.so").exists() == compiled
    assert wheel.name.endswith("-py3-none-any.whl") != compiled
    assert (site / "beer_flwr/py.typed").exists()
    shown = subprocess.check_output([*BEER, "--version"], cwd=site, text=True)
    assert shown.startswith(f"beer-flwr {wheel.name.split('-')[1]}\n")
    assert ("kernels: compiled" if compiled else "kernels: not compiled") in shown

    command = ["simulate", "--engine", "vector", "--out", "run", "--set", "training.rounds=150"]
    command += ["--set", "fleet.nodes=4"]  # without the kernels, each node's coding takes seconds
    subprocess.run([*BEER, *command], cwd=site, check=True)
    assert json.loads((site / "run/summary.json").read_text())["metrics"]["accuracy"] > 0.93
    assert (site / "run/report.html").exists()


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        (
            "beer_flwr.cli",
            HEAVY | {"numpy", "grpc", "pydantic", "networkx"},
        ),  # so that --help is quick
        ("beer_flwr.net.client.device", HEAVY | {"networkx"}),
        ("beer_flwr.net.relay.server", HEAVY | {"networkx"}),
    ],
)
def test_nothing_heavy_is_imported(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not unwanted & set(loaded)


def test_help_is_plain_and_whole():
    assert "...\n" not in beer("--help").stdout.partition("Commands:")[2]
    assert " [required]" in beer("client", "--help").stdout
