"""An app does on BEER what it does on its own strategy, by both routes, or is refused by name."""

import json
import logging
import textwrap
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from beer_flwr.errors import ConfigError, TaskError
from beer_flwr.report.history import History
from tests.flower.folder import Folder
from tests.support.processes import beer, settings

BOTH_ROUTES = pytest.mark.parametrize("route", ["inside", "vector"])
EVERY_WAY = pytest.mark.parametrize("route", ["inside", "vector", "relays"])

LEGACY = """
def server_fn(context):
    strategy = legacy.{}
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=4))

server = ServerApp(server_fn=server_fn)
client = ClientApp(lambda context: Client(context).to_client())
"""


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return Folder(tmp_path)


def assert_same_model(first, second, atol=2e-3):
    assert list(first) == list(second)
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=atol)


def assert_refused(app, route, message, **values):
    with pytest.raises(ConfigError, match=message):
        app.run(route, **values)
    assert not app.events("train")


# Sampling


@EVERY_WAY
def test_the_sample_trains_and_the_model_is_its_weighted_mean(app, route):
    app.write("FedAvg(fraction_train=0.5, fraction_evaluate=0.75)")
    model, expected = app.run(route, rounds=6).model, 0
    samples = [[e["node"] for e in app.events("train") if e["round"] == r] for r in range(1, 7)]
    for sample in samples:
        assert len(sample) == 2
        expected += 0.3 * (np.average(sample, weights=np.add(sample, 1)) - expected)
    assert len({frozenset(sample) for sample in samples}) > 1
    np.testing.assert_allclose(model["w"], expected, atol=2e-3)
    assert Counter(event["round"] for event in app.events("evaluate")) == dict.fromkeys(
        range(1, 7), 3
    )


@BOTH_ROUTES
def test_a_node_that_rests_still_owes_what_it_held_back(app, route):
    """Each node moves the model once. A coarse compressor needs many rounds to pass that on."""
    once = """
        if "moved" not in context.state:
            context.state["moved"] = ConfigRecord()
            given += np.random.default_rng(node).normal(size=1000)
        arrays["w"], metrics["num-examples"] = given, 1
    """
    start = "given = message.content['arrays']['w'].numpy()\n" + textwrap.dedent(once)
    before = "initial['w'] = np.zeros(1000, np.float32)"
    app.write("FedAvg(fraction_train=0.5, fraction_evaluate=0)", before=before, train=start)
    moves = sum(np.random.default_rng(node).normal(size=1000) for node in range(4))
    np.testing.assert_allclose(app.run(route, rounds=60).model["w"], moves / 2, atol=0.01)


@BOTH_ROUTES
def test_a_large_fleet_that_samples_takes_the_mesh(app, route):
    app.write("FedAvg(fraction_train=0.1, fraction_evaluate=0)")
    assert app.run(route, nodes=40, rounds=2).model["w"].all()
    assert len(app.events("train")) == 8


@BOTH_ROUTES
@pytest.mark.parametrize(
    ("strategy", "message"),
    [("FedAvg(fraction_train=0.5)", "trains a sample"), ("FedAdam()", "optimizer of FedAdam")],
)
def test_a_graph_refuses_what_needs_one_model(app, route, strategy, message):
    app.write(strategy)
    assert_refused(app, route, f"{message}.*Set the topology to 'complete'", topology="ring")


@BOTH_ROUTES
def test_a_sample_without_any_example_is_an_error(app, route):
    app.write("FedAvg(fraction_train=0.5)", train="metrics['num-examples'] = 0")
    with pytest.raises(ConfigError, match="every node has 0 examples"):
        app.run(route)


@BOTH_ROUTES
def test_what_a_client_without_data_returns_counts_for_nothing(app, route):
    empty = "if node == 3: arrays, metrics = {}, {'num-examples': 0, 'loss': float('nan')}"
    app.write("FedAvg(fraction_evaluate=0)", train=empty)
    np.testing.assert_allclose(app.run(route, rounds=30).model["w"], 8 / 6, atol=2e-3)


# Aggregation


@BOTH_ROUTES
@pytest.mark.parametrize(
    "strategy",
    [
        "FedProx(proximal_mu=0.1)",
        "FedAvgM()",
        "FedAvgM(server_learning_rate=0.7, server_momentum=0.6)",
        "FedAdam()",
        "FedYogi(eta=0.2)",
        "FedAdagrad()",
    ],
)
def test_server_optimizers_are_applied(app, route, strategy):
    app.write(strategy)
    assert_same_model(app.run(route, rounds=8).model, app.run("flower", rounds=8).model)


def test_a_restarted_node_takes_the_server_optimizers_state(app):
    app.write("FedAdam()")
    outcome = app.run("relays", rounds=40, arguments=["--restart", "node-1@3"])
    assert outcome.summary["disagreement"] == 0
    assert_same_model(outcome.model, app.run("flower", rounds=40).model, atol=0.1)


@pytest.mark.parametrize(
    "strategy",
    ["FedAvg(", "FedAdam(tau=0.01, ", "FedYogi(", "FedAdagrad(", "FedAvgM(server_momentum=0.5, "],
)
def test_the_older_strategies_do_what_the_newer_do(app, strategy):
    app.write(f"{strategy})")
    expected = app.run("flower").model["w"]
    app.write(
        end=LEGACY.format(f"{strategy}initial_parameters=ndarrays_to_parameters([initial['w']]))")
    )
    np.testing.assert_allclose(app.run("vector").saved["0"], expected, atol=2e-3)


@BOTH_ROUTES
@pytest.mark.parametrize("name", ["Krum", "FedMedian", "FedTrimmedAvg", "Bulyan"])
def test_what_needs_every_model_is_refused(app, route, name):
    app.write(f"{name}()")
    assert_refused(app, route, f"^{name} needs each node's whole model")


def test_an_older_strategy_that_needs_every_model_is_refused(app):
    app.write(end=LEGACY.format("Krum()"))
    assert_refused(app, "vector", "^Krum needs each node's whole model")


@BOTH_ROUTES
def test_a_subclass_that_saves_each_rounds_model_does_so_once(app, route):
    saving = """
        class Saving(FedAdam):
            def aggregate_train(self, server_round, replies):
                arrays, metrics = super().aggregate_train(server_round, replies)
                note("saved", w=float(arrays["w"].numpy()[0]))
                return arrays, metrics
    """
    app.write("Saving()", before=saving)
    app.run("flower")
    expected = [event["w"] for event in app.events("saved")]
    app.run(route)
    assert [event["w"] for event in app.events("saved")] == pytest.approx(expected, abs=2e-3)


OWN_MEAN = """
    class Own(FedAvg):
        def aggregate_train(self, server_round, replies):
            contents = [reply.content for reply in replies]
            counts = [content["metrics"]["num-examples"] for content in contents]
            mean = np.average([content["arrays"]["w"].numpy() for content in contents], 0, counts)
            return to_record({{"w": {} * mean}}), None
"""


@BOTH_ROUTES
def test_an_aggregation_of_the_apps_own_is_refused_until_it_is_vouched_for(app, route):
    app.write("Own()", before=OWN_MEAN.format(1))
    assert_refused(app, route, "^Own.aggregate_train does more than.*trust-aggregation")
    assert_same_model(app.run(route, trusted=True).model, app.run("flower").model)


@BOTH_ROUTES
def test_a_wrong_word_for_an_aggregation_is_found_out(app, route):
    app.write("Own()", before=OWN_MEAN.format(0.9))
    with pytest.raises(ConfigError, match="other arrays than the fleet's model"):
        app.run(route, trusted=True)


@BOTH_ROUTES
def test_a_strategy_that_sends_another_model_is_refused(app, route):
    shifting = """
        class Shifting(FedAvg):
            def configure_train(self, server_round, arrays, config, grid):
                other = to_record({"w": arrays["w"].numpy() + 1})
                return super().configure_train(server_round, other, config, grid)
    """
    app.write("Shifting()", before=shifting)
    assert_refused(app, route, "other arrays than the fleet's model")


# Central privacy

PRIVATE = """
    class Logged(DifferentialPrivacyServerSideFixedClipping):
        def start(self, *args, **kwargs):
            return super().start(*args, **kwargs)

    class Holder(FedAvg):
        def __init__(self):
            super().__init__()
            self.inner = Logged(FedAvg(), 1, 1, 4)
"""


@BOTH_ROUTES
@pytest.mark.parametrize("strategy", ["Logged(FedAvg(), 1, 1, 4)", "Holder()"])
def test_central_privacy_is_refused_however_it_is_dressed(app, route, strategy):
    app.write(strategy, before=PRIVATE)
    assert_refused(app, route, "privacy guarantee would be lost", trusted=True)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ("DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1, 1, 4)", "privacy guarantee"),
        ("FedAdam()", "names FedAdam, which would not be applied"),
    ],
)
def test_leaving_the_server_app_out_drops_no_strategy(app, strategy, message):
    app.write(strategy)
    options = {"initial": f"{app.module}:initial", "train-config": {"lr": 0.3}}
    assert_refused(app, "vector", message, options=options)


@pytest.mark.parametrize(("noise", "noisy"), [(0, False), (1, True)])
def test_updates_that_are_mostly_noise_are_held_back_less(app, caplog, noise, noisy):
    caplog.set_level(logging.INFO, "flwr")
    change = f"arrays['m'] += 0.1 + {noise} * np.random.default_rng(node).normal(size=(40, 50))"
    app.write(before="initial['m'] = np.zeros((40, 50), np.float32)", train=change)
    inside, outside = (app.run(route, rounds=30) for route in ("inside", "vector"))
    assert (outside.summary["settings"]["compressor"] == "lowrank:70%") == noisy
    assert f"compressor = {outside.summary['settings']['compressor']}" in caplog.text
    assert_same_model(inside.model, outside.model, atol=0)


# Configs and rounds

HALVING = """
    class Halving(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            if server_round == 3:
                config["lr"] *= 0.5
            return super().configure_train(server_round, arrays, config, grid)
"""


@EVERY_WAY
@pytest.mark.parametrize("share", [0, 1])
def test_a_config_that_changes_in_place_changes_once(app, route, share):
    app.write(f"Halving(fraction_evaluate={share})", before=HALVING)
    app.run(route, nodes=2, rounds=5)
    rates = {(event["round"], event["lr"]) for event in app.events("train")}
    assert rates == {(1, 0.3), (2, 0.3), (3, 0.15), (4, 0.15), (5, 0.15)}
    assert len(app.events("evaluate")) == 10 * share


def test_a_device_that_joins_late_has_that_config_too(app):
    app.write("Halving()", before=HALVING)
    task = app.task()
    task.begin_round(4)
    task.gradient(task.initial_parameters())
    assert app.events("train")[-1]["lr"] == 0.15


ADAPTING = """
    class Adapting(FedAvg):
        lr = 0.3

        def aggregate_evaluate(self, server_round, replies):
            metrics = super().aggregate_evaluate(server_round, replies)
            {} = metrics["distance"] / 100
            return metrics

        def configure_train(self, server_round, arrays, config, grid):
            config["lr"] = {}
            return super().configure_train(server_round, arrays, config, grid)

    rates = [0.3]
"""


def test_a_config_that_follows_the_results_works_inside_flower_and_is_refused_over_relays(app):
    app.write("Adapting()", before=ADAPTING.format("self.lr", "self.lr"))
    assert_refused(app, "vector", "Adapting configures its rounds with self.lr")
    assert_same_model(app.run("inside").model, app.run("flower").model)


def test_a_simulation_finds_out_any_other_such_config(app):
    app.write("Adapting()", before=ADAPTING.format("rates[0]", "rates[0]"))
    with pytest.raises(ConfigError, match="in round 2 the ServerApp sets 'lr' otherwise"):
        app.run("vector")


@pytest.mark.parametrize(
    ("key", "asked", "taken"),
    [("num-server-rounds", 6, 6), ("server.num-server-rounds", None, 4), ("epochs", 6, 4)],
)
def test_the_fleet_and_the_app_agree_on_the_rounds(app, key, asked, taken):
    app.write(rounds_key=key)
    assert app.run("vector", rounds=asked).summary["rounds"] == taken
    assert {event["of"] for event in app.events("train")} == {taken}
    assert max(event["round"] for event in app.events("train")) == taken


def test_devices_agree_on_the_rounds_or_refuse(app, deployment):
    app.write(before=OWN_START, strategy="Logging()", rounds_key="server.num-server-rounds")
    values = {"task.use": f"flower:{app.path}", "fleet.nodes": 2, "training.rounds": 6}
    deployment.init(values)
    deployment.relay()
    for client in deployment.clients():
        client.ends()
    assert [(e["round"], e["of"]) for e in app.events("train")][-1] == (6, 6)
    assert deployment.summary(0)["metrics"]["train/loss"] > 0
    assert not app.events("logger") and not (app.path / "outputs").exists()

    app.write(rounds_key="epochs")
    with pytest.raises(ConfigError, match=r"Set training\.rounds = 4"):
        app.task().prepare(app.recipe(rounds=600))


def test_each_node_can_have_a_config_of_its_own(app):
    app.write(train="note('data', file=context.node_config['data'])")
    options = {"node-config": {"data": "usual"}, "node-configs": {"node-1": {"data": "other"}}}
    app.run("vector", nodes=3, rounds=1, options=options)
    assert [event["file"] for event in app.events("data")] == ["usual", "other", "usual"]
    assert_refused(app, "vector", "no node 'node-9'", options={"node-configs": {"node-9": {}}})


# The rest of a ServerApp

OWN_START = """
    class Logging(FedAvg):
        def __init__(self):
            super().__init__()
            Path("outputs").mkdir()

        def start(self, grid, initial_arrays, num_rounds=3, train_config=None, evaluate_fn=None):
            note("logger")
            train_config = ConfigRecord() if train_config is None else train_config
            arrays, result = initial_arrays, Result()
            for number in range(1, num_rounds + 1):
                messages = self.configure_train(number, arrays, train_config, grid)
                new, metrics = self.aggregate_train(number, grid.send_and_receive(messages))
                if new is not None:
                    result.arrays = arrays = new
                    result.train_metrics_clientapp[number] = metrics
            return result
"""


@pytest.mark.parametrize("route", ["vector", "relays"])
def test_a_start_of_the_apps_own_runs_once(app, route):
    app.write("Logging()", before=OWN_START)
    model = app.run(route).model
    assert len(app.events("logger")) == 1
    (app.path / "outputs").rmdir()
    assert_same_model(model, app.run("flower").model)


def test_a_start_that_changes_the_config_is_refused_over_relays(app):
    changing = OWN_START.replace("messages = ", "train_config['lr'] /= 2; messages = ")
    app.write("Logging()", before=changing)
    assert_refused(app, "vector", "Logging.start changes the model or the config")


@EVERY_WAY
@pytest.mark.parametrize("topology", ["auto", "ring"])
def test_evaluate_fn_and_saving_run_once(app, route, topology):
    app.write()
    outcome = app.run(route, topology=topology)
    central = app.events("central")
    assert [event["round"] for event in central] == [0, 1, 2, 3, 4]
    assert len(app.events("finished")) == 1
    seen = [event["w"] for event in central]
    assert seen == sorted(set(seen)) and seen[-1] == outcome.model["w"][0]
    if route != "inside":
        assert_same_model(outcome.model, outcome.saved, atol=0)
        assert outcome.summary["metrics"]["server/w"] == seen[-1]


@pytest.mark.parametrize("route", ["vector", "relays"])
def test_all_metrics_are_kept_and_aggregated_as_the_strategy_does(app, route):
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
    summary = app.run(route).summary
    metrics = summary["metrics"]
    assert metrics["train/epsilon"] == 4.3
    assert summary["nodes"][1]["metrics"]["train/epsilon"] == 4.1
    assert [metrics["recall[0]"], metrics["recall[1]"]] == pytest.approx(expected["recall"])
    assert metrics["distance"] == pytest.approx(expected["distance"], abs=0.01)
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
        evaluate_metrics_aggregation_fn=lambda all: {"node": max(m["node"] for _, m in all)},
        evaluate_fn=lambda number, arrays, config: (float(arrays[0][0]), {}),
        fraction_fit=0.75,
    """
    app.write(end=LEGACY.format(f"FedAvg({arguments})"))
    outcome = app.run("vector")
    metrics = outcome.summary["metrics"]
    assert (metrics["train/sites"], metrics["node"]) == (3, 3)
    assert metrics["server/loss"] == outcome.saved["0"][0] > 0


def test_the_grid_tells_its_run_and_its_nodes(app):
    app.write(main="note('grid', run=grid.run.run_id, nodes=len([*grid.get_nodes()]))")
    app.run("vector")
    assert [(event["run"], event["nodes"]) for event in app.events("grid")] == [(1, 4)]


WORKFLOW = """
server, client = ServerApp(), ClientApp(lambda context: Client(context).to_client())

@server.main()
def run_workflow(grid, context):
    context = LegacyContext(context, ServerConfig(num_rounds=4), legacy.FedAvg())
    workflow.DefaultWorkflow({})(grid, context)
    [w] = context.state["parameters"].to_numpy_ndarrays()
    note("finished", w=w.tolist(), losses=context.history.losses_distributed)
"""


def test_the_default_workflow_trains_and_hands_back_its_model(app):
    app.write()
    expected = app.run("flower").model["w"]
    app.write(end=WORKFLOW.format(""))
    app.run("vector")
    [finished] = app.events("finished")
    np.testing.assert_allclose(finished["w"], expected, atol=2e-3)
    assert [round_ for round_, _ in finished["losses"]] == [1, 2, 3, 4]


OWN_LOOP = """
server = ServerApp()

@server.main()
def loop(grid, context):
    w = initial["w"]
    for number in range(1, 5):
        content = RecordDict({"arrays": to_record({"w": w}), "config": ConfigRecord({"lr": 0.3})})
        sent = grid.push_messages([Message(content, node, "train") for node in grid.get_node_ids()])
        contents = [reply.content for reply in grid.pull_messages(sent)]
        counts = [content["metrics"]["num-examples"] for content in contents]
        w = np.average([content["arrays"]["w"].numpy() for content in contents], 0, counts)
    note("finished", w=w.tolist())
"""


def test_a_loop_of_the_apps_own_is_refused_until_it_is_vouched_for(app):
    app.write()
    expected = app.run("flower").model["w"]
    app.write(end=OWN_LOOP)
    assert_refused(app, "vector", "a loop of its own.*trust-aggregation")
    app.run("vector", trusted=True)
    np.testing.assert_allclose(app.events("finished")[0]["w"], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"end": WORKFLOW.format("workflow.SecAggPlusWorkflow(3, 2)")}, "app's SecAggPlusWorkflow"),
        (
            {"main": "grid.send_and_receive([Message(RecordDict(), 2, 'query')])"},
            "a 'query' message",
        ),
    ],
)
def test_what_needs_a_server_is_refused_over_relays(app, parts, message):
    app.write(**parts)
    assert_refused(app, "vector", message)


def test_a_failure_after_the_training_keeps_the_model(app):
    app.write(end="def finish(result): raise OSError('the disk is full')")
    with pytest.raises(TaskError, match=r"(?s)failed on the ServerApp.*the disk is full"):
        app.run("vector")
    assert load_file(app.out / "model.safetensors")["w"].all()


def test_compare_shows_the_apps_own_strategy_beside_beer(app):
    app.write("FedYogi(eta=0.2, fraction_train=0.5)")
    values = settings({"task.use": f"flower:{app.path}", "fleet.nodes": 4})
    beer("compare", *values, "--out", app.path / "study")
    own, ours = json.loads((app.path / "study" / "results.json").read_text())["results"]
    assert (own["label"], ours["label"]) == ("FedYogi (the app's own)", "beer-mesh")
    assert ours["best"]["metrics"] == pytest.approx(own["best"]["metrics"], abs=0.01)
    assert own["best"]["bytes_sent"] > 0 < own["best"]["bytes_received"]


# Arrays

LOCAL_HEAD = """
    own = context.state.array_records.setdefault("own", to_record({"head": np.zeros(2)}))
    assert ("head" in arrays) == (round_ == 1)
    own["head"] = Array(own["head"].numpy() + node)
    arrays.pop("head", None)
"""


@EVERY_WAY
@pytest.mark.parametrize("topology", ["auto", "ring"])
def test_an_app_may_keep_its_head_to_itself(app, route, topology):
    app.write(before="initial['head'] = np.ones(2, np.float32)", train=LOCAL_HEAD)
    outcome = app.run(route, rounds=30, topology=topology)
    assert_same_model(outcome.model, app.run("flower", rounds=30).model, atol=0.02)
    assert list(outcome.saved or outcome.model) == ["w"]


def test_a_numpy_client_may_return_fewer_arrays(app):
    parameters = "ndarrays_to_parameters([np.ones((2, 2)), initial['w']])"
    app.write(end=LEGACY.format(f"FedAvg(fraction_fit=0.5, initial_parameters={parameters})"))
    saved = app.run("vector", nodes=8).saved
    assert list(saved) == ["1"] and saved["1"].all()


@EVERY_WAY
def test_a_mask_of_infinities_comes_through(app, route):
    app.write(before="initial['mask'] = np.triu(np.full((2, 2), -np.inf, np.float32), 1)")
    assert_same_model(app.run(route).model, app.run("flower").model)


def test_a_named_safetensors_file_is_put_in_order_or_refused(app):
    arrays = {"w": np.ones(4, np.float32), "a": np.ones(2, np.float32)}
    save_file(arrays, app.path / "start.safetensors")
    app.write(before="initial['a'] = np.zeros(2, np.float32)")
    task = app.task(initial="start.safetensors")
    assert list(task.initial_parameters()) == ["w", "a"] and task.initial_parameters()["a"].all()
    app.write(end=LEGACY.format("FedAvg()"))
    assert_refused(
        app,
        "vector",
        "keeps their names but not their order",
        options={"initial": "start.safetensors"},
    )
