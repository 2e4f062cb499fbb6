"""An app's folder, written from parts, and run on its own strategy or on BEER by any route."""

import json
import textwrap
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from safetensors.numpy import load_file

from beer_flwr.core.layout import Layout
from beer_flwr.core.step.settings import Preferences, resolve
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.flower_script import with_its_script
from beer_flwr.flower import wrap
from beer_flwr.flower.project import Project
from beer_flwr.flower.script import OPTION
from beer_flwr.flower.task import FlowerTask
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.flower_app import rehearse
from beer_flwr.simulate.grid.engine import run_on_a_grid
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.vector.engine import run_with_vectors
from beer_flwr.tasks import NodeInfo
from tests.flower.grid import FaultyGrid
from tests.support.processes import settings, simulate, summary

_serials = count()

PYPROJECT = """
[tool.flwr.app.components]
clientapp = "{module}:client"
serverapp = "{module}:server"

[tool.flwr.app.config]
{rounds_key} = 4
beer = ""
"""
# Node i has i + 1 examples, and pulls w towards i.
APP = """
import json
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig, workflow
from flwr.server import strategy as legacy
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import *

from beer_flwr.flower import BeerStrategy
from beer_flwr.flower.arrays import from_record, to_record

client, server = ClientApp(), ServerApp()
initial = {{"w": np.zeros(4, np.float32)}}

def note(what, **values):
    with open({events!r}, "a") as file:
        file.write(json.dumps({{"what": what, **values}}) + "\\n")

def pulled(w, node, config, of=None):
    note("train", node=node, round=config.get("server-round"), lr=config.get("lr"), of=of)
    return w + config.get("lr", 0.3) * (node - w)

{before}

@client.train()
def train(message, context):
    node, config = context.node_config["partition-id"], message.content["config"]
    arrays, round_ = from_record(message.content["arrays"]), config.get("server-round")
    metrics = {{"num-examples": node + 1, "loss": float(np.mean((arrays["w"] - node) ** 2))}}
    arrays["w"] = pulled(arrays["w"], node, config, context.run_config[{rounds_key!r}])
{train}
    content = {{"arrays": to_record(arrays), "metrics": MetricRecord(metrics)}}
    return Message(RecordDict(content), reply_to=message)

@client.evaluate()
def evaluate(message, context):
    node, w = context.node_config["partition-id"], message.content["arrays"]["w"].numpy()
    note("evaluate", node=node, round=message.content["config"]["server-round"])
    metrics = {{"num-examples": 4 - node % 4, "distance": float(abs(w[0] - node))}}
    metrics["recall"] = [node, 1]
    return Message(RecordDict({{"metrics": MetricRecord(metrics)}}), reply_to=message)

class Client(NumPyClient):
    def __init__(self, context):
        self.node = context.node_config["partition-id"]

    def get_parameters(self, config):
        return [initial["w"]]

    def fit(self, parameters, config):
        w = pulled(parameters[-1], self.node, config)
        return [w], self.node + 1, {{"site": f"site {{self.node}}"}}

    def evaluate(self, parameters, config):
        return float(abs(parameters[-1][0] - self.node)), 1, {{"node": self.node}}

def central(number, arrays):
    note("central", round=number, w=float(arrays["w"].numpy()[0]))
    return MetricRecord({{"w": float(arrays["w"].numpy()[0])}})

def finish(result):
    model = {{name: array.tolist() for name, array in from_record(result.arrays).items()}}
    evaluated = [{{}}, *result.evaluate_metrics_clientapp.values()][-1]
    note("finished", model=model, evaluated=dict(evaluated))

@server.main()
def main(grid, context):
{main}
    strategy, rounds = {strategy}, context.run_config[{rounds_key!r}]
    if context.run_config["beer"]:
        strategy = BeerStrategy(strategy, **json.loads(context.run_config["beer"]))
    config, arrays = ConfigRecord({{"lr": 0.3}}), to_record(initial)
    finish(strategy.start(grid, arrays, rounds, train_config=config, evaluate_fn=central))

{end}
"""


LEGACY = """
def server_fn(context):
    strategy = legacy.{}
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=4))

server = ServerApp(server_fn=server_fn)
client = ClientApp(lambda context: Client(context).to_client())
"""
WORKFLOW = """
server, client = ServerApp(), ClientApp(lambda context: Client(context).to_client())

@server.main()
def run_workflow(grid, context):
    context = LegacyContext(context, ServerConfig(num_rounds=4), legacy.FedAvg())
    workflow.DefaultWorkflow({})(grid, context)
    [w] = context.state["parameters"].to_numpy_ndarrays()
    note("finished", w=w.tolist(), losses=context.history.losses_distributed)
"""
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
HALVING_THE_MODEL = """
    class Own(FedAvg):
        def halve(self, arrays):
            for key in list(arrays):
                arrays[key] = Array(arrays[key].numpy() * {})

        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            self.halve(arrays)
            return arrays, metrics
"""
# As Flower 1.43 has it, for releases that do not.
SHOULD_STOP = """
    def start(self, grid, initial_arrays, num_rounds=3, timeout=3600, train_config=None,
              evaluate_config=None, evaluate_fn=None, should_stop=None):
        result = Result(arrays=initial_arrays)
        for number in range(1, num_rounds + 1):
            asked = self.configure_train(number, result.arrays, train_config, grid)
            result.arrays, _ = self.aggregate_train(number, grid.send_and_receive(asked))
            if should_stop(number, result):
                break
        return result

    Later = type("FedAvg", (FedAvg,), {"start": start, "__module__": "flwr.serverapp.strategy"})
"""
STOPPING = """
    arrays, config = to_record(initial), ConfigRecord()
    return finish(Later().start(grid, arrays, 4, 9, config, should_stop=lambda n, _: n == 2))
"""
SAVING_SERVER = """
from flwr.server import Server, SimpleClientManager

class Saving(Server):
    def fit(self, num_rounds, timeout):
        history, elapsed = super().fit(num_rounds, timeout)
        note("history", losses=history.losses_distributed)
        return history, elapsed

def server_fn(context):
    own = Saving(client_manager=SimpleClientManager(), strategy={})
    return ServerAppComponents(server=own, config=ServerConfig(num_rounds=4))

server = ServerApp(server_fn=server_fn)
client = ClientApp(lambda context: Client(context).to_client())
"""


def task_of(folder, index, nodes, rounds=None, **options):
    """A node's task as on a device, after `beer init` with these options."""
    values = {"task.use": f"flower:{folder}", "fleet.nodes": nodes}
    fleet = load_fleet(
        None, settings(values | ({"training.rounds": rounds} if rounds else {}))[1::2]
    )
    fleet.file.task.options.update(options)
    (path := folder / f"script-{next(_serials)}").write_bytes(with_its_script(fleet)[1])
    node = NodeInfo(f"node-{index}", index, nodes, options=options | {OPTION: str(path)})
    return FlowerTask(folder, node)


@dataclass
class Outcome:
    model: dict = field(default_factory=dict)  # as the ServerApp got it, or else as it was saved
    evaluated: dict = field(default_factory=dict)
    saved: dict = field(default_factory=dict)  # by `beer simulate`
    summary: dict = field(default_factory=dict)


class Folder:
    def __init__(self, path):
        self.path, self._events = path, path / "events.jsonl"

    def write(self, strategy="FedAvg()", rounds_key="num-server-rounds", **parts):
        """The parts are code: `before` and `end` in the module, `train` and `main` in those."""
        if hasattr(self, "module"):
            (self.path / f"{self.module}.py").unlink()
        self.module, self._rounds_key = f"written_app_{next(_serials)}", rounds_key
        code = {
            part: textwrap.indent(textwrap.dedent(parts.get(part, "")), indent)
            for part, indent in {"before": "", "end": "", "train": "    ", "main": "    "}.items()
        }
        source = APP.format(
            events=str(self._events), strategy=strategy, rounds_key=rounds_key, **code
        )
        (self.path / f"{self.module}.py").write_text(source)
        project = PYPROJECT.format(module=self.module, rounds_key=rounds_key)
        (self.path / "pyproject.toml").write_text(project)

    def events(self, what):
        """Of the last run."""
        lines = self._events.read_text().splitlines() if self._events.exists() else []
        return [event for event in map(json.loads, lines) if event["what"] == what]

    def task(self, **options):
        return task_of(self.path, 1, 4, **options)

    def recipe(self, rounds):
        fleet = load_fleet(None, [f"training.rounds={rounds}"])
        return resolve(
            fleet.training, Preferences(1, app=True), 8, fleet.topology.spectrum, Layout.flat(4)
        )

    def run(
        self, route, nodes=4, rounds=4, topology="auto", trusted=False, options=(), arguments=()
    ):
        """`route` is "flower" for the app's own strategy, "inside", or an engine's name."""
        self._events.unlink(missing_ok=True)
        outcome = Outcome()
        if route in ("flower", "inside"):
            beer = json.dumps({"topology": topology, "trust_aggregation": trusted})
            self._in_one_process(nodes, rounds, beer if route == "inside" else "")
        else:
            values = {"task.use": f"flower:{self.path}", "fleet.nodes": nodes}
            values |= {"fleet.topology": topology, "task.options.trust-aggregation": trusted}
            values |= {"training.rounds": rounds} if rounds else {}
            self._simulate(route, values, dict(options), arguments)
            saved, outcome.summary = self.out / "model.safetensors", summary(self.out)
            outcome.model = outcome.saved = load_file(saved) if saved.exists() else {}
        for finished in self.events("finished"):
            outcome.model = {name: np.array(a) for name, a in finished.get("model", {}).items()}
            outcome.evaluated = finished.get("evaluated")
        return outcome

    def _in_one_process(self, nodes, rounds, beer):
        project = Project(self.path, {"run-config": {self._rounds_key: rounds, "beer": beer}})
        grid = FaultyGrid(wrap(project.load("clientapp", ClientApp)), nodes, project.run_config)
        project.load("serverapp", ServerApp)(
            grid, Context(1, 1, {}, RecordDict(), project.run_config)
        )

    def _simulate(self, route, values, options, arguments):
        self.out = self.path / f"out-{next(_serials)}"
        if route == "relay":
            simulate(self.out, values, "--engine", "relay", "--processes", 1, *arguments)
            return
        fleet = load_fleet(None, settings(values)[1::2])
        fleet.file.task.options.update(options)
        folder = RunFolder.create(self.out)
        if route == "grid":
            run_on_a_grid(fleet, folder, Observer())
        else:
            rehearse(fleet, folder, partial(run_with_vectors, folder=folder, observer=Observer()))


def assert_same_model(first, second, atol=2e-3):
    assert sorted(first) == sorted(second)
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=atol)


def assert_refused(app, route, message, **values):
    with pytest.raises(ConfigError, match=message):
        app.run(route, **values)
    assert not app.events("train")
