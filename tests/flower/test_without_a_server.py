"""Over relays and on a graph, an app does what it does on its own strategy, or is refused."""

import json
import textwrap

import numpy as np
import pytest
from safetensors.numpy import save_file

from beer_flwr.errors import ConfigError, TaskError
from tests.flower import folder
from tests.flower.folder import LEGACY, WORKFLOW, assert_refused, assert_same_model
from tests.support.processes import beer, settings

BOTH_ROUTES = pytest.mark.parametrize("route", ["inside", "vector"])


# Sampling


@pytest.mark.parametrize("route", ["inside", "grid", "relay"])
def test_the_sample_trains_and_the_model_is_its_weighted_mean(app, route):
    app.write("FedAvg(fraction_train=0.5, fraction_evaluate=0.75)")
    model, expected = app.run(route, rounds=6).model, 0
    samples = [[e["node"] for e in app.events("train") if e["round"] == r] for r in range(1, 7)]
    for sample in samples:
        assert len(sample) == 2
        expected += 0.3 * (np.average(sample, weights=np.add(sample, 1)) - expected)
    assert len({frozenset(sample) for sample in samples}) > 1
    np.testing.assert_allclose(model["w"], expected, atol=2e-3)


def test_a_node_that_rests_still_owes_what_it_held_back(app):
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
    np.testing.assert_allclose(app.run("vector", rounds=60).model["w"], moves / 2, atol=0.01)


def test_a_node_outside_the_sample_evaluates_with_the_config_of_that_round(app):
    arguments = "fraction_evaluate=0.25, min_evaluate_clients=1, on_evaluate_config_fn=given"
    before = """
        given = lambda number: {"for": number}

        def evaluate_noting(self, parameters, config):
            note("evaluate", config=config["for"])
            return 0.0, 1, {}
    """
    app.write(
        before=before,
        end=LEGACY.format(f"FedAvg({arguments})") + "Client.evaluate = evaluate_noting",
    )
    task = app.task()
    for round_ in range(1, 5):
        task.end_round(round_, task.initial_parameters())
        task.evaluate(task.initial_parameters())
    assert [event["config"] for event in app.events("evaluate")] == [1, 2, 3, 4]


def test_a_large_fleet_that_samples_takes_the_mesh(app, tmp_path):
    app.write("FedAvg(fraction_train=0.1, fraction_evaluate=0)")
    assert app.run("vector", nodes=40, rounds=2).model["w"].all()
    assert len(app.events("train")) == 8
    (tmp_path / "fleet.toml").write_text('task.use = "flower:."\nfleet.nodes = 40')
    assert "beer-mesh" in beer("init", "fleet.toml", "--out", "bundles", cwd=tmp_path).stdout


@BOTH_ROUTES
@pytest.mark.parametrize(
    ("strategy", "message"),
    [("FedAvg(fraction_train=0.5)", "trains a sample"), ("FedAdam()", "optimizer of FedAdam")],
)
def test_a_graph_refuses_what_needs_one_model(app, route, strategy, message):
    app.write(strategy)
    assert_refused(app, route, f"{message}.*Leave the topology", topology="ring")


def test_what_a_client_without_data_returns_counts_for_nothing(app):
    empty = "if node == 3: arrays, metrics = {}, {'num-examples': 0, 'loss': float('nan')}"
    app.write("FedAvg(fraction_evaluate=0)", train=empty)
    np.testing.assert_allclose(app.run("vector", rounds=30).model["w"], 8 / 6, atol=2e-3)


# Aggregation


@pytest.mark.parametrize(
    "strategy",
    [
        "FedProx(proximal_mu=0.1)",
        "FedAvgM(server_learning_rate=0.7, server_momentum=0.6)",
        "FedAdam()",
        "FedYogi(eta=0.2)",
        "FedAdagrad()",
    ],
)
def test_server_optimizers_are_applied(app, strategy):
    app.write(strategy)
    assert_same_model(app.run("vector", rounds=8).model, app.run("flower", rounds=8).model)


def test_a_restarted_node_takes_the_server_optimizers_state(app):
    app.write("FedAdam()")
    outcome = app.run("relay", rounds=40, arguments=["--restart", "node-1@3"])
    assert outcome.summary["disagreement"] == 0
    assert_same_model(outcome.model, app.run("flower", rounds=40).model, atol=0.1)


@pytest.mark.parametrize("strategy", ["FedAdam(tau=0.01, ", "FedAvgM(server_momentum=0.5, "])
def test_the_older_strategies_do_what_the_newer_do(app, strategy):
    app.write(f"{strategy})")
    expected = app.run("flower").model["w"]
    app.write(
        end=LEGACY.format(f"{strategy}initial_parameters=ndarrays_to_parameters([initial['w']]))")
    )
    np.testing.assert_allclose(app.run("vector").saved["0"], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("route", "parts"),
    [
        ("inside", {"strategy": "Krum()"}),
        ("vector", {"strategy": "FedMedian()"}),
        ("vector", {"end": LEGACY.format("Krum()")}),
    ],
)
def test_what_needs_every_model_is_refused(app, route, parts):
    app.write(**parts)
    assert_refused(app, route, "needs each node's whole model", topology="ring")


@BOTH_ROUTES
def test_an_aggregation_of_the_apps_own_is_refused_until_it_is_vouched_for(app, route):
    app.write("Own()", before=folder.HALVING_THE_MODEL.format(1))
    assert_refused(app, route, "^Own.aggregate_train is the app's own.*trust-agg", topology="ring")
    trusted = app.run(route, rounds=30, trusted=True, topology="ring")
    assert_same_model(trusted.model, app.run("flower", rounds=30).model, atol=0.02)


def test_on_a_graph_a_wrong_word_for_an_aggregation_is_found_out(app):
    app.write("Own()", before=folder.HALVING_THE_MODEL.format(0.99))
    with pytest.raises(ConfigError, match="other arrays than the mean"):
        app.run("inside", trusted=True, topology="ring")


def test_beer_init_refuses_a_strategy_that_changes_the_model_in_a_helper(app, tmp_path):
    app.write("Own()", before=folder.HALVING_THE_MODEL.format(0.5))
    (tmp_path / "fleet.toml").write_text('task.use = "flower:."')
    refusal = beer("init", "fleet.toml", "--out", "bundles", cwd=tmp_path, status=2).stderr
    assert "Own.aggregate_train" in refusal and not (tmp_path / "bundles").exists()


SHIFTING = """
    class Own(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            {}
            return super().configure_train(server_round, arrays, config, grid)
"""
ADAPTING = """
    class Own(FedAvg):
        def aggregate_evaluate(self, server_round, replies):
            self.lr = super().aggregate_evaluate(server_round, replies)["distance"] / 100

        def configure_train(self, server_round, arrays, config, grid):
            config["lr"] = getattr(self, "lr", 0.3)
            return super().configure_train(server_round, arrays, config, grid)
"""
ASKING = """
    class Own(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            try:
                [reply] = grid.send_and_receive([Message(RecordDict(), 2, "query")])
                config["lr"] = reply.content["advice"]["lr"]
            except Exception:
                pass
            return super().configure_train(server_round, arrays, config, grid)
"""
HOLDER = """
    class Own(FedAvg):
        def __init__(self):
            super().__init__()
            self.inner = DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1, 1, 4)
"""
PRIVATE_LOOP = """
    private = DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1, 1, 4)
    grid.send_and_receive(private.configure_train(1, to_record(initial), ConfigRecord(), grid))
"""
ASSIGNED = """
    def Own():
        strategy = FedAvg()
        strategy.aggregate_train = FedMedian().aggregate_train
        return strategy
"""


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (SHIFTING.format("arrays['w'] = Array(arrays['w'].numpy() / 2)"), "other arrays than"),
        (SHIFTING.format("config['lr'] = float(arrays['w'].numpy().sum())"), "may depend on more"),
        (ADAPTING, "Own.aggregate_evaluate is the app's own"),
        (ASSIGNED, "FedAvg.aggregate_train is the app's own"),
        (folder.OWN_START.replace("Logging", "Own"), "Own.start is the app's own"),
    ],
    ids=["model", "config from model", "config from results", "assigned", "start"],
)
def test_what_only_a_server_could_decide_is_refused(app, code, message):
    app.write("Own()", before=code)
    assert_refused(app, "vector", message)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (
            {"end": WORKFLOW.format("workflow.SecAggPlusWorkflow(3, 2)")},
            "such as secure aggregation",
        ),
        (
            {"main": "grid.send_and_receive([Message(RecordDict(), 2, 'query')])"},
            "a 'query' message",
        ),
        ({"before": ASKING, "strategy": "Own()"}, "a 'query' message"),
        ({"before": folder.SHOULD_STOP, "main": folder.STOPPING}, "gives `should_stop`"),
        ({"before": HOLDER, "strategy": "Own()"}, "privacy guarantee would be lost"),
        ({"main": PRIVATE_LOOP}, "privacy guarantee would be lost"),
        ({"strategy": "FedAvg(min_available_nodes=5)"}, "min_available_nodes = 5, but the fleet"),
    ],
    ids=[
        "workflow",
        "query",
        "caught query",
        "should_stop",
        "privacy",
        "privacy in a loop",
        "nodes",
    ],
)
def test_what_needs_a_server_is_refused_even_if_vouched_for(app, parts, message):
    app.write(**parts)
    assert_refused(app, "vector", message, trusted=True)


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (folder.OWN_LOOP, "a loop of its own"),
        (folder.SAVING_SERVER.format("legacy.FedAvg()"), "Saving.fit is the app's own"),
    ],
    ids=["loop", "server"],
)
def test_a_loop_or_server_of_the_apps_own_trains_once_it_is_vouched_for(app, end, message):
    app.write()
    expected = app.run("flower").model["w"]
    app.write(end=end)
    assert_refused(app, "vector", f"{message}.*trust-aggregation")
    [model] = app.run("vector", trusted=True).model.values()
    np.testing.assert_allclose(model, expected, atol=2e-3)


def test_the_default_workflow_trains(app):
    app.write()
    expected = app.run("flower").model["w"]
    app.write(end=WORKFLOW.format(""))
    np.testing.assert_allclose(app.run("vector").model["0"], expected, atol=2e-3)


def test_leaving_the_server_app_out_needs_the_users_word(app):
    app.write("FedAdam()")
    options = {"initial": f"{app.module}:initial", "train-config": {"lr": 0.3}}
    assert_refused(app, "vector", "its strategy is not applied.*trust-aggregation", options=options)


@pytest.mark.parametrize("noise", [0, 1])
def test_updates_that_are_mostly_noise_are_told_from_others(app, noise):
    change = f"arrays['m'] += 0.1 + {noise} * np.random.default_rng(node).normal(size=(40, 50))"
    app.write(before="initial['m'] = np.zeros((40, 50), np.float32)", train=change)
    assert app.task().is_noisy == noise


# Configs and rounds

HALVING = """
    class Halving(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            if server_round == 3:
                config["lr"] *= 0.5
            return super().configure_train(server_round, arrays, config, grid)
"""


@BOTH_ROUTES
def test_a_config_that_changes_in_place_changes_once(app, route):
    app.write("Halving()", before=HALVING)
    app.run(route, nodes=2, rounds=5)
    rates = {(event["round"], event["lr"]) for event in app.events("train")}
    assert rates == {(1, 0.3), (2, 0.3), (3, 0.15), (4, 0.15), (5, 0.15)}


def test_a_device_that_joins_late_has_that_config_too_but_none_beyond_the_script(app):
    app.write("Halving()", before=HALVING)
    task = app.task()
    task.begin_round(4)
    task.gradient(task.initial_parameters())
    assert app.events("train")[-1]["lr"] == 0.15
    with pytest.raises(ConfigError, match=r"for 4 rounds, but the fleet takes 6. Copy it again"):
        task.prepare(app.recipe(rounds=6))


@pytest.mark.parametrize(
    ("key", "asked", "taken"),
    [("num-server-rounds", 6, 6), ("server.num-server-rounds", None, 4), ("epochs", None, 4)],
)
def test_the_fleet_and_the_app_agree_on_the_rounds(app, key, asked, taken):
    app.write(rounds_key=key)
    assert app.run("vector", rounds=asked).summary["rounds"] == taken
    assert {event["of"] for event in app.events("train")} == {taken}
    assert max(event["round"] for event in app.events("train")) == taken


def test_devices_run_no_server_code(app, deployment, tmp_path):
    main = """
        import random
        note("server")
        random.seed(1), np.random.seed(1)
        assert Path("results.json").read_text() == "last week's"
        Path("results.json").write_text("[]")
    """
    app.write(main=main, train="note('draw', value=np.random.rand())")
    (tmp_path / "results.json").write_text("last week's")
    deployment.init({"task.use": f"flower:{app.path}", "fleet.nodes": 2, "training.rounds": 6})
    deployment.relay()
    for client in deployment.clients():
        client.ends()
    assert [(e["round"], e["of"]) for e in app.events("train")][-1] == (6, 6)
    assert deployment.summary(0)["metrics"]["train/loss"] > 0
    assert len(app.events("server")) == 1 and not app.events("central")
    assert (tmp_path / "results.json").read_text() == "last week's"
    assert len({event["value"] for event in app.events("draw")}) == 12


def test_a_bundle_of_an_earlier_release_gets_its_script_from_beer_init(app, deployment):
    app.write()
    values = {"task.use": f"flower:{app.path}", "fleet.nodes": 2}
    deployment.init(values)
    for node in (deployment.bundles / "nodes").iterdir():  # as release 0.3.0 wrote them
        (node / "task" / "beer-script.safetensors").unlink()
        manifest = json.loads((node / "bundle.json").read_text())
        del manifest["node"]["files"]["task/beer-script.safetensors"], manifest["checksum"]
        (node / "bundle.json").write_text(json.dumps(manifest | {"format": 2}))
    node = deployment.bundles / "nodes" / "node-0"
    assert "Run `beer init` again" in beer("client", node, status=2).stderr
    (app.path / "fleet.toml").write_text("")
    told = beer("init", app.path / "fleet.toml", *settings(values), "--out", deployment.bundles)
    assert "goes on" in told.stdout and "to copy again: nodes/node-0" in told.stdout
    assert (node / "task" / "beer-script.safetensors").exists()


@pytest.mark.parametrize("route", ["grid", "vector"])
def test_each_node_can_have_a_config_of_its_own(app, route):
    app.write(train="note('data', node=node, file=context.node_config['data'])")
    options = {"node-config": {"data": "usual"}, "node-configs": {"node-1": {"data": "other"}}}
    app.run(route, nodes=3, rounds=1, options=options)
    assert sorted((e["node"], e["file"]) for e in app.events("data")) == [
        (0, "usual"),
        (1, "other"),
        (2, "usual"),
    ]
    assert_refused(app, route, "no node 'node-9'", options={"node-configs": {"node-9": {}}})


# Arrays

LOCAL_HEAD = """
    own = context.state.array_records.setdefault("own", to_record({"head": np.zeros(2)}))
    assert ("head" in arrays) == (round_ == 1)
    own["head"] = Array(own["head"].numpy() + node)
    arrays.pop("head", None)
"""


@BOTH_ROUTES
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


@BOTH_ROUTES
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


def test_integers_that_the_app_changes_are_refused_until_they_are_averaged(app):
    app.write(
        before="initial['counts'] = np.arange(3)",
        train="arrays['counts'] = arrays['counts'] + node",
    )
    with pytest.raises(TaskError, match=r"changed the integers in 'counts'.*`buffers`"):
        app.run("vector")
    assert_same_model(
        app.run("vector", options={"buffers": ["counts"]}).model, app.run("flower").model
    )
