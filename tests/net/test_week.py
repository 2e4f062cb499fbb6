"""An operator's week, by the commands of docs/operating.md."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from beer_flwr.net.ports import free_address
from tests.support import quadratic
from tests.support.manual import Page, follow
from tests.support.processes import eventually

TASK = """

class Task(Quadratic):
    def __init__(self, node):
        super().__init__(node)
        self.point, self.options = point(int(node.name[-1])), {"seconds": 0.02}

    def evaluate(self, parameters):
        return {"error": error(parameters["x"], [0, 1, 3])}


make = Task
"""


class Walk:
    def __init__(self, deployment, topology):
        self.deployment, self.file = deployment, deployment.folder / "fleet.toml"
        text = Page("docs/operating.md").text
        for port in (9470, 9471, 9472):
            text = text.replace(f"127.0.0.1:{port}", free_address())
        text = text.replace("[fleet]\n", f'[fleet]\ntopology = "{topology}"\n', 1)
        self.blocks = iter(re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
        self.round = 0

    def next(self):
        """Makes the edits up to the next commands, and runs those."""
        for language, block in self.blocks:
            if language == "sh":
                return follow(self.deployment, block, self.deployment.folder, wait=False)
            if language == "diff":
                lines = block.splitlines(keepends=True)
                old, new = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
                assert old in self.file.read_text()
                block = self.file.read_text().replace(old, new)
            self.file.write_text(block)
        return None

    def goes_on(self, *names):
        """Waits until just these train, and have gone beyond the last step's round."""

        def advanced():
            status = self.deployment.status() or {"nodes": []}
            rounds = {n["name"]: n["round"] or 0 for n in status["nodes"] if n["member"]}
            done = rounds.keys() == {*names} and min(rounds.values()) > self.round + 20
            return done and status

        status = eventually(advanced, f"{names} to pass round {self.round + 20}")
        self.round = max(node["round"] or 0 for node in status["nodes"])
        return status


@pytest.mark.parametrize("topology", ["ring", "auto"])
def test_an_operators_week(deployment, topology, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    task = tmp_path / "task.py"
    task.write_text(Path(quadratic.__file__).read_text() + TASK)
    walk, first, later = (
        Walk(deployment, topology),
        ("pi-0", "pi-1", "pi-2"),
        ("pi-0", "pi-1", "pi-3"),
    )

    _, relay_0, relay_1, pi_0, pi_1, pi_2 = walk.next()
    run = walk.goes_on(*first)["run"]
    table, as_json = walk.next()
    assert "training, round" in table.log and '"coordinator": "relay-0"' in as_json.log

    assert "change lr from 0.1 to 0.03" in walk.next()[1].log
    assert walk.goes_on(*first)["lr"] == 0.03
    walk.next()
    assert walk.goes_on(*first)["rounds"] == 100_000

    _, applied, pi_3 = walk.next()
    assert "revoke pi-2\n  add pi-3" in applied.log and "it was revoked" in pi_2.ends(3)
    walk.goes_on(*later)

    relay_0.crash()
    assert walk.goes_on(*later)["relays"] == ["relay-1"]
    before = walk.round
    assert "revoke relay-0" in walk.next()[2].log
    assert walk.goes_on(*later)["coordinator"] == "relay-1"
    _, _, promoted = relay_1.log.partition("relay-1 coordinates")
    assert int(re.search(r"(seeds run \w+ at|leads from) round (\d+)", promoted)[2]) >= before

    assert "move relay-1" in walk.next()[1].log
    walk.goes_on(*later)
    relay_1.crash()
    [relay_1] = walk.next()
    eventually(lambda: all(f"{name} connected" in relay_1.log for name in later))
    assert walk.goes_on(*later)["run"] == run

    assert "has ended after round" in walk.next()[0].log
    finals = [
        load_file(path)["x"] for path in tmp_path.glob(f"state/*/*/*/{run}/model.safetensors")
    ]
    assert len(finals) == 3 and len({model.tobytes() for model in finals}) == 1
    best = load_file(tmp_path / "best/model.safetensors")["x"]
    assert quadratic.error(best, [0, 1, 3]) < 0.1

    # The new code does not move the model, so its result is what it has started from.
    still = "make = type('Still', (Task,), {'gradient': lambda _, p: (1.0, {'x': 0 * p['x']})})"
    task.write_text(task.read_text().replace("make = Task", still))
    walk.file.write_text(walk.file.read_text().replace("rounds = 100000", "rounds = 5"))
    assert "start run" in walk.next()[1].log
    eventually(lambda: all(client.log.count("stays") == 2 for client in (pi_0, pi_1, pi_3)))
    results = list(tmp_path.glob(f"state/*/*/*/{deployment.status()['run']}/model.safetensors"))
    assert len(results) == 3 and walk.next() is None
    for path in results:
        np.testing.assert_allclose(load_file(path)["x"], best, atol=1e-6)
