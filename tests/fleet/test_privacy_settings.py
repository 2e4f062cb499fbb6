"""[privacy] in the fleet file and in the bundles."""

import pytest

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.config import load_fleet
from beer_flwr.simulate.vector.simulation import Simulation
from tests.support.processes import ROOT, beer


def test_the_settings_are_in_the_bundles_and_each_change_is_a_new_run(deployment):
    plans = [deployment.init({"fleet.nodes": 2}).plan]
    assert "privacy" not in (deployment.node_bundle(0) / "bundle.json").read_text()
    for change in ({"privacy.epsilon": 2}, {"privacy.delta": 1e-6}, {"privacy.clip": 0.5}):
        result = deployment.init(change)
        assert result.new_run and len(result.updated) == 2
        plans.append(result.plan)
    assert len({plan.task_digest for plan in plans}) == 4
    assert not deployment.init({"privacy.epsilon": 2.0, "training.rounds": 7}).new_run
    settings = Bundle.load(deployment.node_bundle(1), "node").node.privacy
    assert settings.model_dump() == {"epsilon": 2, "delta": 1e-6, "clip": 0.5}


def test_an_empty_section_turns_it_on(tmp_path):
    (tmp_path / "fleet.toml").write_text("[Privacy]")
    settings = load_fleet(tmp_path / "fleet.toml").file.privacy
    assert settings.model_dump() == {"epsilon": 3, "delta": 1e-5, "clip": 1}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("privacy.epsilon=0", "privacy.epsilon: must be a number from"),
        ("privacy.epsilon=inf", "privacy.epsilon: must be a number from"),
        ("privacy.delta=1e5", "such as 1e-5"),
        ("privacy.clip=-1", "privacy.clip: must be"),
        ("privacy.epsilom=1", "Did you mean 'epsilon'"),
        ("training.epsilon=1", r"under \[privacy\]"),
    ],
)
def test_a_wrong_key_is_named(override, message):
    with pytest.raises(ConfigError, match=message):
        load_fleet(None, [override])


def test_flower_apps_and_numpy_tasks_are_refused(deployment):
    with pytest.raises(ConfigError, match="which a Flower app keeps to itself"):
        load_fleet(ROOT / "clients/flower_app/fleet.toml", ["privacy.epsilon=3"])
    with pytest.raises(ConfigError, match="returns a TorchTask"):
        Simulation(load_fleet(None, ["privacy.epsilon=3"]))
    deployment.init({"fleet.nodes": 1, "privacy.epsilon": 3})
    assert "returns a TorchTask" in deployment.client(0).ends(2)


def test_beer_init_says_when_a_run_gets_no_new_budget(tmp_path):
    (tmp_path / "fleet.toml").write_text("[fleet]\nnodes = 1\n[privacy]")

    def warns(*options):
        said = beer("init", "fleet.toml", "--out", "bundles", *options, cwd=tmp_path).stdout
        return "only what is left of the privacy budget" in said

    assert [warns(), warns("--new-run"), warns("--set", "training.seed=1")] == [False, True, False]
