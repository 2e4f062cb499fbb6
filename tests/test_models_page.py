"""The samples of docs/models.md."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from beer_flwr.report.history import History
from tests.support.manual import Page, follow, start_plainly, use_free_port
from tests.support.processes import beer, summary

PAGE = Page("docs/models.md")


@pytest.fixture
def folder(tmp_path):
    PAGE.write_files(tmp_path)
    use_free_port(tmp_path / "fleet.toml")
    return tmp_path


def test_fetching_the_best_model_and_going_on_from_it(deployment, folder):
    logs = "".join(each.log for each in follow(deployment, PAGE.sample("sh", "--best"), folder))
    assert "The best is round" in logs and "The best model, of round" in logs
    [first] = (path.parent for path in (folder / "state/0").glob("*/summary.json"))
    own, pulled = (load_file(path / "model.safetensors") for path in (first, folder / "final"))
    assert own.keys() == pulled.keys() and all(np.array_equal(own[k], pulled[k]) for k in own)

    follow(deployment, PAGE.sample("sh", "start-from"), folder)
    [second] = {path.parent for path in (folder / "state/0").glob("*/summary.json")} - {first}
    fresh, *resumed = (History.load(p).steps[0].loss for p in (first, second, folder / "rehearsal"))
    assert max(resumed) < fresh / 4


def test_the_pytorch_loop(deployment, folder):
    pytest.importorskip("torch")
    from tests.torch.scripts import Script

    beer("init", "fleet.toml", "--out", "bundles", cwd=folder)
    start_plainly(deployment, "beer relay bundles/relays/relay-0", folder)
    for script in [Script(deployment, folder, "train.py", f"bundles/nodes/node-{i}") for i in "01"]:
        script.ends()
    status = json.loads(beer("status", "bundles/admin", "--json", cwd=folder).stdout)
    assert status["evaluation"]["round"] == 200 and status["best"]["metrics"]["loss"] < 1e-3
    for path in folder.rglob("summary.json"):
        assert summary(path.parent)["metrics"]["loss"] < 1e-3
