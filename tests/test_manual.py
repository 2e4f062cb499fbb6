"""The commands and samples of the pages on fleet files, tasks, deployment and operating."""

import re
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

from beer_flwr.fleet.config import load_fleet
from tests.support.manual import Page, follow, follow_readme, use_free_port
from tests.support.processes import ROOT, beer, summary

DEPLOYMENT = Page("docs/deployment.md")
FIRST_FLEET = DEPLOYMENT.samples("sh")[0]


def write_fleet_file(folder):
    (folder / "fleet.toml").write_text(DEPLOYMENT.sample("toml"))
    use_free_port(folder / "fleet.toml")


def test_the_fleet_file_page_shows_the_real_defaults(deployment, tmp_path):
    page = Page("docs/fleet-file.md")
    (tmp_path / "fleet.toml").write_text(page.sample("toml"))
    assert load_fleet(tmp_path / "fleet.toml").file.model_dump() == load_fleet().file.model_dump()
    follow(deployment, page.sample("sh"), tmp_path)
    [run] = (tmp_path / "runs").iterdir()
    assert summary(run)["settings"]["topology"] == "torus"


def test_the_same_task_on_the_mesh_and_on_a_ring(deployment, tmp_path):
    follow(deployment, Page("docs/topologies.md").sample("sh"), tmp_path)
    mesh, ring = map(summary, sorted((tmp_path / "runs").iterdir()))
    assert [run["settings"]["algorithm"] for run in (mesh, ring)] == ["beer-mesh", "beer"]
    assert mesh["verdict"]["bytes_sent"] < ring["verdict"]["bytes_sent"]


def test_rehearsing_a_slow_device(deployment, tmp_path):
    follow(deployment, Page("docs/uneven-devices.md").sample("sh"), tmp_path)
    [run] = map(summary, (tmp_path / "runs").iterdir())
    assert run["nodes"][3]["health"]["work"] < 1 and run["verdict"]["learned"]


def test_writing_a_task(deployment, tmp_path):
    page = Page("docs/tasks.md")
    (tmp_path / "task.py").write_text(page.sample("python"))
    follow(deployment, page.sample("sh"), tmp_path)
    assert summary(tmp_path / "run")["metrics"]["first"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("block", "result"), [(0, "run"), (1, "attic")])
def test_the_numpy_client(deployment, block, result):
    folder = follow_readme(deployment, "numpy_client", block)
    model = load_file(folder / result / "model.safetensors")
    np.testing.assert_allclose([*model["weights"], model["bias"]], [2, -1, 0.5, 3], atol=0.05)


def test_deploying(deployment, tmp_path):
    write_fleet_file(tmp_path)
    follow(deployment, FIRST_FLEET, tmp_path)
    assert summary(tmp_path / "result-0")["metrics"]["accuracy"] > 0.9


def test_deploying_with_the_devices_own_keys(deployment, tmp_path):
    write_fleet_file(tmp_path)
    follow(deployment, DEPLOYMENT.sample("sh", "--request keys/"), tmp_path)
    assert summary(tmp_path / "result-0")["metrics"]["accuracy"] > 0.9
    assert not [*tmp_path.glob("bundles/nodes/*/key.pem")]

    init = ["init", "--out", "other", "--request", "keys/pi-0.csr"]
    assert "made here: pi-1." in beer(*init, "fleet.toml", cwd=tmp_path).stdout
    misordered = beer(*init, "keys/pi-1.csr", "fleet.toml", cwd=tmp_path, status=2)
    assert "Name the fleet file first" in misordered.stderr


def test_every_link_in_the_manual_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("clients/*/README.md")]
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"


def test_the_readme_gives_the_commands_that_ci_runs():
    run, test = Page("README.md").samples("sh")[:2]
    assert run.strip().endswith("beer simulate")
    command = test.strip().rpartition(".venv/bin/")[2]
    assert subprocess.run(["grep", "-qxF", command, ROOT / ".ci" / "run"]).returncode == 0
