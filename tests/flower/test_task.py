"""Flower apps as tasks, for `use = "flower:DIR"`."""

import sys
import textwrap
from itertools import count

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from beer_flwr.errors import ConfigError, DivergedError, TaskError
from beer_flwr.factories import load_factory
from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.plan import make_plan
from beer_flwr.flower import wrap
from beer_flwr.tasks.objective import LocalSteps, Objective
from tests.flower import folder as written
from tests.flower import toy
from tests.flower.grid import MESH, RING, FaultyGrid, train
from tests.support.processes import ROOT, beer, settings, simulate

IMPORTS = f"""
import sys
sys.path.append({str(ROOT)!r})
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, strategy as legacy
from flwr.serverapp import ServerApp, strategy
from beer_flwr.flower import BeerStrategy, wrap
from tests.flower import toy

seen = []
def spy(message, context, call_next):
    seen.append(dict(next(iter(message.content.config_records.values()))))
    return call_next(message, context)
"""
PYPROJECT = """
[tool.flwr.app.components]
clientapp = "{module}:client"
{server}
[tool.flwr.app.config]
lr = 0.2
model = {{ width = 3 }}
"""
_modules = (f"flower_app_{number}" for number in count())


def main(body):
    lines = textwrap.indent(textwrap.dedent(body), "    ")
    return f"server = ServerApp()\n@server.main()\ndef main(grid, context):\n{lines}"


def starting(strategy="strategy.FedAvg()", arrays="toy.initial()"):
    return main(f"""
        config = ConfigRecord({{"lr": context.run_config["lr"]}})
        {strategy}.start(grid, ArrayRecord({arrays}), train_config=config)
    """)


def legacy(arguments):
    components = f"ServerAppComponents(strategy=legacy.FedAvg({arguments}))"
    return f"server = ServerApp(server_fn=lambda context: {components})"


@pytest.fixture
def app(tmp_path, monkeypatch):
    """Writes an app's folder."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(server=None, client="toy.message_app([spy])", more=""):
        write.module = module = next(_modules)
        code = f"{IMPORTS}\n{textwrap.dedent(more)}\nclient = {client}\n{server or ''}"
        (tmp_path / f"{module}.py").write_text(code)
        line = f'serverapp = "{module}:server"' if server else ""
        (tmp_path / "pyproject.toml").write_text(PYPROJECT.format(module=module, server=line))
        return tmp_path

    write.seen = lambda: sys.modules[write.module].seen
    return write


def task_of(folder, index=1, **options):
    return written.task_of(folder, index, 3, rounds=9, **options)


def gradient_in(task, round_, parameters=None):
    task.begin_round(round_)
    return task.gradient(parameters or task.initial_parameters())


@pytest.mark.parametrize("client", ["toy.message_app()", "toy.numpy_app()"])
def test_on_a_graph_both_routes_compute_the_same_model(app, tmp_path, client):
    values = {"fleet.nodes": 3, "training.rounds": 12, "fleet.topology": "ring"}
    summary = simulate(tmp_path / "out", values | {"task.use": f"flower:{app(starting(), client)}"})
    inside = train(FaultyGrid(wrap(toy.message_app()), 3), 12, **RING)
    model = load_file(tmp_path / "out" / "model.safetensors")
    np.testing.assert_allclose(
        toy.flat([model["0"], model["1"]]), toy.flat(inside.arrays), atol=0.02
    )
    assert summary["metrics"]["round"] == 12
    assert summary["metrics"].get("calls", 12) == 12
    assert summary["metrics"]["loss"] == pytest.approx(
        inside.evaluate_metrics_clientapp[12]["loss"], rel=0.01
    )


@pytest.mark.parametrize(("pace", "patient"), [("auto", True), ("typical", False)])
def test_a_fleet_waits_for_an_apps_slowest_node_unless_told_not_to(app, pace, patient):
    fleet = load_fleet(None, [f"task.use=flower:{app()}", f"fleet.pace={pace}"])
    assert make_plan(fleet).patient == patient
    assert not make_plan(load_fleet(None, [f"fleet.pace={pace}"])).patient


def test_the_vector_engine_tells_the_round_too(app, tmp_path):
    values = {"task.use": f"flower:{app(starting())}", "fleet.nodes": 3, "training.rounds": 5}
    metrics = simulate(tmp_path / "out", values, "--engine", "vector")["metrics"]
    assert (metrics["round"], metrics["calls"]) == (5, 5)


def test_devices_run_the_app_from_their_bundles(app, deployment):
    folder = app(starting())
    values = {"fleet.nodes": 2, "training.rounds": 30, "training.compressor": MESH["compressor"]}
    deployment.init(values | {"task.use": f"flower:{folder}"})
    (folder / f"{app.module}.py").unlink()
    deployment.relay()
    for client in deployment.clients("--set", "task.options.run-config.lr=0.25"):
        client.ends()
    model = deployment.model(1)
    assert toy.error([model["0"], model["1"]], range(2)) < 0.03


@pytest.mark.parametrize(
    ("server", "client"),
    [
        (starting(), "toy.message_app([spy])"),
        (starting("BeerStrategy()"), "wrap(toy.message_app([spy]))"),
        (starting(), "toy.numpy_app([spy])"),
        (legacy("on_fit_config_fn=lambda _: {'lr': 0.2}"), "toy.numpy_app([spy])"),
        (
            legacy(
                "on_fit_config_fn=lambda _: {'lr': 0.2}, "
                "initial_parameters=ndarrays_to_parameters(toy.initial())"
            ),
            "toy.numpy_app([spy])",
        ),
        (
            main("""
                model, config = ArrayRecord(toy.initial()), ConfigRecord({"lr": 0.2})
                content = RecordDict({"arrays": model, "config": config})
                messages = [Message(content, node, "train") for node in grid.get_node_ids()]
                try:
                    grid.send_and_receive(messages)
                except Exception:
                    pass
            """),
            "toy.message_app([spy])",
        ),
    ],
    ids=["fedavg", "beer", "mixed", "get_parameters", "server_fn", "own loop"],
)
def test_the_model_and_the_config_are_found_in_the_app(app, server, client):
    task = task_of(app(server, client), **{"trust-aggregation": "node_ids" in server})
    loss, gradient = gradient_in(task, 7)
    assert app.seen()[-1] == {"lr": 0.2, "server-round": 7}
    assert task.num_examples == 20
    assert loss == toy.distance(toy.initial(), 1)
    expected = 0.2 * (toy.flat(toy.initial()) - toy.flat(toy.target(1)))
    np.testing.assert_allclose(toy.flat(gradient.values()), expected, atol=1e-6)
    assert task.evaluate(task.initial_parameters())["loss"] == loss


def test_a_strategy_still_configures_each_round(app):
    more = """
        class Halving(strategy.FedProx):
            def configure_train(self, server_round, arrays, config, grid):
                config["lr"] = 0.5**server_round
                return super().configure_train(server_round, arrays, config, grid)
    """
    gradient_in(task_of(app(starting("Halving(proximal_mu=0.1)"), more=more)), 3)
    assert app.seen()[-1] == {"lr": 0.125, "proximal-mu": 0.1, "server-round": 3}


def test_options_override_the_apps_settings(app):
    options = {
        "run-config": {"lr": 0.5, "model": {"width": 4}},
        "train_config": {"epochs": 2},
        "evaluate-config": {"split": "test"},
        "node-config": {"partition-id": 4},
    }
    task = task_of(app(starting()), **options)
    task.evaluate(task.initial_parameters())
    assert app.seen() == [
        {"lr": 0.5, "epochs": 2, "server-round": 1},
        {"split": "test", "server-round": 1},
    ]
    assert task.num_examples == 50


def test_the_call_that_tells_the_count_is_round_one(app):
    task = task_of(app(starting()))
    gradient_in(task, 1)
    gradient_in(task, 2)
    assert [config["server-round"] for config in app.seen()] == [1, 2]


@pytest.mark.parametrize(("round_", "shift"), [(9, 0), (1, 1)])
def test_a_node_that_starts_elsewhere_drops_that_call_and_its_state(app, round_, shift):
    task = task_of(app(starting()))
    parameters = {name: array + shift for name, array in task.initial_parameters().items()}
    loss, _ = gradient_in(task, round_, parameters)
    assert loss == toy.distance([*parameters.values()], 1)
    assert task.evaluate(parameters)["calls"] == 1


def test_nodes_draw_one_initial_model_but_keep_their_own_randomness(app):
    folder = app(starting(arrays="[np.random.rand(*shape) for shape in toy.SHAPES]"))
    models, draws = [], []
    for index in range(2):
        models.append(toy.flat(task_of(folder, index).initial_parameters().values()))
        draws.append(np.random.rand())
    np.testing.assert_array_equal(*models)
    assert draws[0] != draws[1]


@pytest.mark.parametrize(
    "source", ["{}:as_list", "{}:as_record", "{}.py:as_dict", "start.npz", "START.safetensors"]
)
def test_the_option_initial_needs_no_server_app(app, source):
    more = """
        as_list = lambda: [array + 1 for array in toy.initial()]
        as_record = lambda context: ArrayRecord(as_list() * (context.run_config["lr"] == 0.2))
        as_dict = dict(zip("01", as_list()))
    """
    folder, arrays = app(more=more), [array + 1 for array in toy.initial()]
    np.savez(folder / "start.npz", *arrays)
    save_file(dict(zip("01", arrays, strict=True)), folder / "START.safetensors")
    task = task_of(folder, initial=source.format(app.module))
    assert (toy.flat(task.initial_parameters().values()) == 1.5).all()


def test_a_server_app_that_cannot_run_here_can_be_left_out(app):
    folder = app(main("open('central-test-set')"))
    with pytest.raises(TaskError, match=r"(?s)central-test-set.*give task.options.initial"):
        task_of(folder)
    options = {"initial": "tests.flower.toy:initial", "train-config": {}, "trust-aggregation": True}
    assert task_of(folder, **options).num_examples == 20


def test_unchanged_arrays_are_pointed_out_and_can_be_frozen(app, caplog):
    client = "toy.app_of(lambda arrays, _: arrays | {'1': arrays['1'] / 2})"
    folder = app(starting(), client)
    assert Objective(task_of(folder), "node-1").layout.size() == 647
    assert "left 99% of the model unchanged (0)" in caplog.text
    objective = Objective(task_of(folder, frozen=["0"]), "node-1")
    assert objective.layout.size() == 7
    loss, gradient = objective.gradient(objective.initial, LocalSteps(1))
    assert np.isnan(loss) and np.linalg.norm(gradient) == pytest.approx(0.25 * 7**0.5)
    assert objective.evaluate(objective.initial) == {}
    assert list(objective.export(objective.initial)) == ["0", "1"]


def test_the_roles_that_a_beer_strategy_gives_hold_over_relays_too(app):
    folder = app(starting("BeerStrategy(buffers=['1'])"))
    assert task_of(folder).roles == {"1": "buffer"}
    assert task_of(folder, buffers=[]).roles == {}


def test_a_client_may_lack_evaluate_but_its_own_failure_is_told(app):
    more = """
        from flwr.client import NumPyClient
        from flwr.clientapp import ClientApp

        class OnlyFits(NumPyClient):
            def fit(self, parameters, config):
                return parameters, 1, {}

        def full_disk(message, context, call_next):
            reply = call_next(message, context)
            if message.content.get("fitins.config", {}).get("server-round") == 2:
                reply.content["fitres.status"].update(code=3, message="the disk is full")
            return reply
    """
    client = "ClientApp(lambda context: OnlyFits().to_client(), [full_disk])"
    task = task_of(app(starting(), client, more))
    assert task.evaluate(task.initial_parameters()) == {}
    with pytest.raises(RuntimeError, match="replied with an error: the disk is full"):
        gradient_in(task, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "does not tell its initial model. Name a function"),
        ({"intial": "x"}, "no option 'intial'. Did you mean 'initial'?"),
        ({"run-config": {"lrr": 1}}, "the app has no key 'lrr'. Did you mean 'lr'?"),
        ({"run-config": 3}, "run-config: must be a table"),
        ({"run-config": {"lr": [1]}}, "must be text, numbers or booleans"),
        ({"train-config": {"a": {"b": 1}}}, "train-config: values must be"),
        ({"initial": "Net"}, "must be 'module:function', or a .npz"),
        ({"initial": "nowhere:Net"}, "needs the module 'nowhere'"),
        ({"initial": "tests.flower.toy:nothing"}, "Unable to load attribute nothing"),
        ({"initial": "builtins:object"}, "must give a model"),
        ({"initial": "missing.npz"}, "cannot read"),
        ({"initial": "tests.flower.toy:initial", "frozen": ["w*"]}, "'w*' matches no array"),
        ({"initial": "tests.flower.toy:initial", "frozen": "0"}, "must be a list"),
        ({"initial": "tests.flower.toy:initial", "frozen": ["*"]}, "no floats to train"),
    ],
)
def test_a_wrong_option_is_named(app, options, message):
    with pytest.raises(ConfigError) as error:
        task_of(app(), **options)
    assert message in str(error.value)


def test_a_pyproject_is_read_as_editors_save_it_and_its_faults_are_named(app):
    path = app(starting()) / "pyproject.toml"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert task_of(path.parent).num_examples == 20
    for text, message in [
        ("[project", "not valid TOML"),
        ("[project]", "names no clientapp"),
        ("tool.flwr.app.components.clientapp = 'os:sep'", "must name a ClientApp"),
    ]:
        path.write_text(text)
        with pytest.raises(ConfigError, match=message):
            task_of(path.parent)


def test_an_app_that_diverges_at_once_is_told_so(app):
    client = "toy.message_app([toy.changing(lambda w, _: [w[0] * np.inf, w[1]])])"
    with pytest.raises(DivergedError, match=r"node-1 diverged in round 1.*app's learning rate"):
        task_of(app(starting(), client))


def test_an_exception_in_the_app_shows_the_users_line(app, tmp_path):
    folder = app(starting(), "toy.app_of(lambda arrays, _: arrays['no such key'])")
    values = settings({"task.use": f"flower:{folder}", "fleet.nodes": 2})
    output = beer(
        "simulate", "--engine", "relay", "--out", tmp_path / "out", *values, status=1
    ).stderr
    assert "the task failed on node-" in output
    assert "KeyError: 'no such key'" in output
    assert app.module in output


def test_a_client_app_in_place_of_a_task_names_the_way(tmp_path):
    (tmp_path / "an_app.py").write_text("from flwr.clientapp import ClientApp\napp = ClientApp()\n")
    fleet = load_fleet(None, [f"task.use={tmp_path / 'an_app.py'}:app"])
    with pytest.raises(ConfigError, match="flower:DIR"):
        load_factory(fleet.task)
