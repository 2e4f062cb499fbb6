"""`beer simulate` and `beer compare` run an app's own ServerApp, on a Grid in one process."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from beer_flwr.errors import ConfigError, DivergedError, TaskError
from beer_flwr.fleet.config import load_fleet
from beer_flwr.report.history import History
from beer_flwr.report.traffic import fedavg_so_far
from beer_flwr.simulate.flower_app import runs_on_a_grid, why_off_the_grid
from tests.flower import folder
from tests.flower.folder import LEGACY, WORKFLOW, assert_refused, assert_same_model
from tests.support.processes import beer, settings, summary


@pytest.mark.parametrize(
    ("overrides", "on_a_grid"),
    [
        ([], True),
        (["fleet.nodes=50", "training.compressor=sign", "task.options.run-config.beer=x"], True),
        (["training.algorithm=fedavg", "training.lr=auto"], True),
        (["fleet.topology=complete"], False),
        (["training.algorithm=beer"], False),
        (["training.lr=0.5"], False),
        (["task.options.train-config.lr=0.5"], False),
    ],
)
def test_the_grid_is_the_default_unless_a_setting_needs_nodes(app, overrides, on_a_grid):
    app.write()
    fleet = load_fleet(None, [f"task.use=flower:{app.path}", *overrides])
    assert runs_on_a_grid(fleet, None) == on_a_grid and not runs_on_a_grid(fleet, "relay")
    assert bool(why_off_the_grid(fleet)) != on_a_grid
    if not on_a_grid:
        with pytest.raises(
            ConfigError, match=f"but {overrides[0].split('=')[0].removesuffix('.lr')}"
        ):
            runs_on_a_grid(fleet, "grid")


@pytest.mark.parametrize(
    "parts",
    [
        {"strategy": "Krum()", "train": "arrays['w'] += node**2 / 7"},
        {"strategy": "FedAdam()"},
        {"strategy": "BeerStrategy(FedMedian(), topology='ring')"},
        {"strategy": "Own()", "before": folder.HALVING_THE_MODEL.format(0.5)},
        {"before": folder.SHOULD_STOP, "main": folder.STOPPING},
        {"before": "initial['n'] = np.arange(3)", "train": "arrays['n'] = arrays['n'] + node"},
    ],
    ids=["Krum", "FedAdam", "BeerStrategy", "helper", "should_stop", "integers"],
)
def test_the_server_app_gets_flowers_model_and_the_run_folder_has_it(app, parts):
    app.write(
        **parts | ({"strategy": "FedMedian()"} if "Beer" in parts.get("strategy", "") else {})
    )
    expected = app.run("flower", nodes=5).model
    rounds = max(event["round"] for event in app.events("train"))
    app.write(**parts)
    outcome = app.run("grid", nodes=5)
    assert_same_model(outcome.model, expected)
    assert_same_model(outcome.saved, outcome.model, atol=0)
    assert outcome.summary["rounds"] == History.load(app.out).start.rounds == rounds
    assert len(app.events("finished")) == 1


@pytest.mark.parametrize("route", ["grid", "vector"])
def test_the_settings_of_the_apps_beer_strategy_hold(app, route):
    app.write("BeerStrategy(lr=0.5, schedule='decay', momentum=0.2, weighting='uniform')")
    assert_same_model(app.run(route).model, app.run("flower").model)


def test_the_apps_beer_strategy_has_its_verdict_and_the_runs_bytes(app):
    finish = "def finish(_): note('sent', bytes=own.verdict.bytes_sent)"
    app.write("own", before="own = BeerStrategy()", end=finish)
    sent = app.run("grid").summary["verdict"]["bytes_sent"]
    assert app.events("sent")[0]["bytes"] == sent > 0


def test_a_start_of_the_apps_own_runs_once(app):
    app.write("Logging()", before=folder.OWN_START)
    outcome = app.run("grid")
    assert len(app.events("logger")) == 1 and outcome.summary["settings"]["strategy"] == "Logging"
    assert_same_model(outcome.saved, outcome.model, atol=0)


def test_all_metrics_are_kept_and_aggregated_as_the_strategy_does(app):
    largest = """
        def largest(contents, key):
            return MetricRecord({"epsilon": max(c["metrics"]["epsilon"] for c in contents)})
    """
    app.write(
        "FedAvg(train_metrics_aggr_fn=largest)",
        before=largest,
        train="metrics['epsilon'] = round_ + node / 10",
    )
    expected = app.run("flower").evaluated
    summary = app.run("grid").summary
    metrics = summary["metrics"]
    assert metrics["train/epsilon"] == 4.3
    assert summary["nodes"][1]["metrics"]["train/epsilon"] == 4.1
    assert [metrics["recall[0]"], metrics["recall[1]"]] == pytest.approx(expected["recall"])
    assert metrics["distance"] == pytest.approx(expected["distance"], abs=0.01)
    assert metrics["server/w"] == app.events("central")[-1]["w"]
    history = History.load(app.out)
    assert [row.mean.get("train/epsilon") for row in history.evaluations[-4:]] == [
        1.3,
        2.3,
        3.3,
        4.3,
    ]
    assert history.outcome == "finished"


def test_an_older_strategy_aggregates_and_evaluates_with_its_own_functions(app):
    arguments = """
        on_fit_config_fn=lambda number: {"lr": 0.3},
        fit_metrics_aggregation_fn=lambda all: {"sites": len({m["site"] for _, m in all})},
        evaluate_metrics_aggregation_fn=lambda all: {"site": {"n": max(m["node"] for _, m in all)}},
        evaluate_fn=lambda number, arrays, config: (float(arrays[0][0]), {}),
        fraction_fit=0.75,
    """
    app.write(end=LEGACY.format(f"FedAvg({arguments})"))
    outcome = app.run("grid")
    metrics = outcome.summary["metrics"]
    assert (metrics["train/sites"], metrics["site/n"]) == (3, 3)
    assert metrics["server/loss"] == outcome.saved["0"][0] > 0


FEDPROX = "legacy.FedProx(proximal_mu=1, fit_metrics_aggregation_fn=lambda all: {})"
# A strategy of the app's own making, which leaves some nodes' results out.
SELECTIVE = """
    class Selective(legacy.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            quick = [each for each in results if each[1].metrics["site"] != "site 3"]
            return super().aggregate_fit(server_round, quick, failures)
"""


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(("strategy", "optimum"), [(FEDPROX, 2), ("Selective()", 4 / 3)])
def test_an_app_shaped_like_flowers_baselines_runs(app, strategy, optimum, wrapped):
    """Those have a `server_fn`, a Server that saves its history, and a strategy of their own."""
    end = folder.SAVING_SERVER.format(strategy)
    app.write(
        before=SELECTIVE,
        end=end + "import beer_flwr.flower as b; server = b.wrap(server)" * wrapped,
    )
    outcome = app.run("flower" if wrapped else "grid")
    [history] = app.events("history")
    w = optimum * (1 - 0.7**4)
    assert history["losses"][-1] == [4, pytest.approx(np.abs(w - np.arange(4)).mean(), abs=2e-3)]
    if not wrapped:
        np.testing.assert_allclose(outcome.saved["0"], w, atol=2e-3)


def test_the_grid_tells_its_run_and_its_nodes(app):
    app.write(main="note('grid', run=grid.run.run_id, nodes=len([*grid.get_nodes()]))")
    app.run("grid")
    assert [(event["run"], event["nodes"]) for event in app.events("grid")] == [(1, 4)]


def test_the_default_workflow_trains_and_hands_back_its_model(app):
    app.write()
    expected = app.run("flower").model["w"]
    app.write(end=WORKFLOW.format(""))
    saved = app.run("grid").saved
    [finished] = app.events("finished")
    np.testing.assert_allclose(finished["w"], expected, atol=2e-3)
    assert [round_ for round_, _ in finished["losses"]] == [1, 2, 3, 4]
    assert saved["0"].tolist() == finished["w"]


def test_a_loop_of_the_apps_own_runs_and_saves_its_own_model(app):
    app.write()
    expected = app.run("flower").model["w"]
    app.write(
        end=folder.OWN_LOOP,
        train="metrics['steps'] = 7",
        before="def pulled(w, node, *_): return w + 0.3 * (node - w)",
    )
    outcome = app.run("grid")
    np.testing.assert_allclose(app.events("finished")[0]["w"], expected, atol=2e-3)
    assert outcome.summary["metrics"]["train/steps"] == 7 and outcome.summary["rounds"] == 4
    assert "keeps its final model to itself" in str(outcome.summary["verdict"])


def test_an_app_that_fixes_its_rounds_keeps_them(app):
    app.write(rounds_key="epochs")
    result = app.run("grid", rounds=6).summary
    assert result["rounds"] == 4 and "though training.rounds is 6" in str(result["verdict"])


def test_the_server_apps_seed_does_not_reach_the_nodes(app):
    def draws(seed):
        app.write(main=f"np.random.seed({seed})", train="note('draw', value=np.random.rand())")
        app.run("grid", rounds=2)
        return {event["value"] for event in app.events("draw")}

    assert len(draws(1)) == 8 and draws(1) == draws(2)


def test_a_failure_after_the_training_keeps_the_model(app):
    app.write(end="def finish(result): raise OSError('the disk is full')")
    with pytest.raises(TaskError, match=r"(?s)failed on the ServerApp.*the disk is full"):
        app.run("grid")
    assert load_file(app.out / "model.safetensors")["w"].all()


def test_a_node_that_fails_is_told_of_and_a_fleet_that_fails_ends_the_run(app):
    app.write(train="assert (node, round_) != (1, 2), 'no data today'")
    [warning] = app.run("grid").summary["verdict"]["warnings"]
    assert "1 call of the ClientApp failed" in warning and "no data today" in warning
    assert [(f.round, f.node) for f in History.load(app.out).faults] == [(2, "node-1")]
    app.write(train="1 / 0")
    with pytest.raises(TaskError, match=r"(?s)failed on node-\d.*ZeroDivisionError"):
        app.run("grid")
    assert len(app.events("train")) == 4


@pytest.mark.parametrize("route", ["grid", "vector"])
def test_a_handler_that_returns_nothing_is_told_so(app, route):
    app.write(train="return")
    with pytest.raises(TaskError, match="train handler must return a Message"):
        app.run(route)


@pytest.mark.parametrize(
    ("route", "message"), [("grid", "ends without training"), ("vector", "asks no node to train")]
)
def test_a_strategy_that_trains_no_node_is_refused(app, route, message):
    app.write("FedAvg(fraction_train=0)")
    assert_refused(app, route, message)


def test_a_model_that_is_not_finite_is_a_divergence(app):
    app.write(train="arrays['w'] = arrays['w'] * np.nan")
    with pytest.raises(DivergedError, match="Lower the app's learning rate"):
        app.run("grid")
    assert History.load(app.out).outcome == "diverged"


@pytest.mark.parametrize(
    "parts",
    [
        {"strategy": "FedAvg(min_train_nodes=5)"},
        {"end": LEGACY.format("FedAvg(min_available_clients=5)")},
    ],
)
def test_a_strategy_that_would_wait_for_ever_is_refused(app, parts):
    app.write(**parts)
    assert_refused(app, "grid", "= 5, but the fleet has 4")


def test_the_verdict_compares_with_the_same_samples_and_makes_up_no_loss(app, tmp_path):
    before = "initial['m'] = np.zeros((100, 100), np.float32)"
    train = "arrays['m'] = arrays['m'] + 1; del metrics['loss']"
    app.write("FedYogi(fraction_train=0.1, fraction_evaluate=0.1)", before=before, train=train)
    values = settings({"task.use": f"flower:{app.path}", "fleet.nodes": 50})
    beer("simulate", *values, "--out", "run", cwd=tmp_path)
    beer("compare", *values, "--out", "study", cwd=tmp_path)
    own, ours = json.loads((tmp_path / "study" / "results.json").read_text())["results"]
    assert (own["label"], ours["label"]) == ("FedYogi (the app's own)", "beer-grid")
    assert ours["best"]["metrics"] == pytest.approx(own["best"]["metrics"], rel=0.01)

    verdict, history = summary(tmp_path / "run")["verdict"], History.load(tmp_path / "run")
    assert verdict["fedavg_bytes"] == pytest.approx(own["best"]["bytes_sent"], rel=0.001)
    assert verdict["fedavg_bytes"] == round(fedavg_so_far(history))
    for key in ("bytes_sent", "bytes_received"):
        assert verdict[key] == pytest.approx(ours["best"][key], rel=0.01)
    assert all(step.loss is None for step in history.steps)
    assert "loss went" not in str(verdict)
    assert (tmp_path / "run" / "report.html").exists()


def test_compare_calls_the_mesh_by_its_name(app, tmp_path):
    app.write("FedAvg(fraction_train=0.1, fraction_evaluate=0)")
    values = settings({"task.use": f"flower:{app.path}", "fleet.nodes": 50})
    beer("compare", *values, "--engine", "vector", "--out", "study", cwd=tmp_path)
    results = json.loads((tmp_path / "study" / "results.json").read_text())["results"]
    assert [result["label"] for result in results] == ["FedAvg (the app's own)", "beer-mesh"]
