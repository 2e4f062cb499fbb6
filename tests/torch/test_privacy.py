"""Fleets with [privacy], through `join`, `beer client` and `beer simulate`."""

import importlib
import json
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy

from beer_flwr.errors import ConfigError
from beer_flwr.net.client.client import Client
from beer_flwr.net.client.uplink import Uplink
from tests.support.manual import Page, follow
from tests.support.processes import ROOT, beer, eventually, settings, summary
from tests.torch import private_task
from tests.torch.scripts import Script, start_forked
from tests.torch.support import assert_same, seeded, train
from tests.torch.test_dpsgd import by_opacus, one_count  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order", "ignore:Secure RNG")

PRIVATE = {"privacy.epsilon": 3, "task.use": f"{private_task.__file__}:make"}
MAIN = ROOT / "beer_flwr" / "__main__.py"


def accuracy(model):
    points, labels = private_task.data(0, 1).tensors
    return (model(points).argmax(1) == labels).float().mean()


def sgd(model):
    return optim.SGD(model.parameters(), 0.5)


@pytest.fixture
def sent(monkeypatch):
    """Every report and goodbye that a node sends."""
    told, send, leave = [], Uplink.send, Uplink.leave

    def sending(uplink, frame):
        told.extend([frame.report] * frame.HasField("report"))
        send(uplink, frame)

    monkeypatch.setattr(Uplink, "send", sending)
    monkeypatch.setattr(Uplink, "leave", lambda up, why: told.append(why) or leave(up, why))
    return told


@pytest.mark.parametrize(
    "values",
    [
        {"training.weighting": "examples"},
        {"training.algorithm": "beer", "training.rounds": 10, "training.local-steps": 2},
    ],
)
def test_an_ordinary_loop_learns_and_tells_nothing_without_noise(fleet, sent, values):
    models = [seeded(private_task.model, seed) for seed in range(2)]
    fleet.start(2, 20, PRIVATE | values)

    def node(index):
        model, loader = models[index], private_task.loader(index)
        loader.dataset.tensors[0][::50] = torch.nan
        with fleet.join(index, model, sgd(model), examples=private_task.EXAMPLES) as optimizer:
            scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.99)
            for inputs, labels in optimizer.batches(loader):
                optimizer.zero_grad()
                (loss := cross_entropy(model(inputs), labels)).backward()
                optimizer.metrics["loss"] = 1.0
                optimizer.step(loss=loss)
                scheduler.step()
        return scheduler.last_epoch

    assert fleet.run(node) == [20, 20]
    assert_same(*models)
    assert accuracy(models[0]) > 0.9
    reports = [each for each in sent if not isinstance(each, str)]
    assert not any(r.HasField("loss") or r.HasField("evaluation") or r.kept for r in reports)
    assert {r.examples for r in reports} == {1, 1000}
    assert not any(r.health.skipped_batches for r in reports)
    [own] = fleet.deployment.summary(0)["nodes"]
    assert own["health"]["epsilon"] == pytest.approx(by_opacus(own["privacy_history"]), rel=1e-12)
    assert 2.99 < own["health"]["epsilon"] <= 3 and not own["health"]["budget_spent"]
    assert fleet.deployment.status()["nodes"][0]["epsilon"] == own["health"]["epsilon"]


@pytest.mark.parametrize("algorithm", ["beer-mesh", "beer"])
def test_at_its_budget_a_node_only_follows_and_gets_the_model(fleet, monkeypatch, algorithm):
    given, submit = {"node-0": [], "node-1": []}, Client.submit

    def submitting(client, work):
        submit(client, work)
        given[client.name].append(client.ledger.used_up)

    monkeypatch.setattr(Client, "submit", submitting)
    models = [private_task.model() for _ in range(2)]
    fleet.start(2, 20, PRIVATE | {"training.algorithm": algorithm})

    def node(index):
        model, loader = models[index], private_task.loader(0, 1)
        with fleet.join(index, model, sgd(model)) as optimizer:
            train(optimizer, model, loader, cross_entropy, until=1)
            for _ in range(12 * index):  # a batch that is drawn and dropped is paid for
                next(optimizer.batches(loader))
            train(optimizer, model, loader, cross_entropy)

    fleet.run(node)
    assert given == {"node-0": [False] * 20, "node-1": [False] * 8 + [True] * 12}
    assert_same(*models)
    assert accuracy(models[1]) > 0.9
    assert "ran out before the last round on node-1" in str(fleet.deployment.summary(1)["verdict"])

    # More rounds get no gradient from either, and a new run is refused.
    fleet.deployment.init({"training.rounds": 30})
    fleet.deployment.apply()
    eventually(lambda: fleet.deployment.status()["state"] != "ended")
    given["node-0"].clear()
    fleet.run(lambda index: loop_of(fleet, index, models[index]))
    assert set(given["node-0"]) == {True} and accuracy(models[0]) > 0.9
    assert [n["epsilon"] <= 3 for n in fleet.deployment.status()["nodes"]] == [True, True]
    fleet.start(1, 20)
    with pytest.raises(ConfigError, match="earlier runs have spent"):
        loop_of(fleet, 0, private_task.model())
    fleet.start(1, 20, {"training.seed": 1})
    loop_of(fleet, 0, private_task.model())


def loop_of(fleet, index, model):
    with fleet.join(index, model, sgd(model)) as optimizer:
        train(optimizer, model, private_task.loader(0, 1), cross_entropy)


def backward(model, batch):
    cross_entropy(model(batch[0]), batch[1]).backward()


def own_batches(model, optimizer, loader):
    backward(model, next(iter(loader)))
    optimizer.step()


def accumulating(model, optimizer, loader):
    for batch in optimizer.batches(loader):
        backward(model, batch)


def twice(model, optimizer, loader):
    for batch in optimizer.batches(loader):
        for _ in range(2):
            backward(model, batch)
            optimizer.step()


def other_data(model, optimizer, loader):
    for _, batch in zip(optimizer.batches(loader), loader, strict=False):
        backward(model, batch)
        optimizer.step()


def scaled(model, optimizer, loader):
    scaler = torch.amp.GradScaler("cpu")
    for inputs, labels in optimizer.batches(loader):
        scaler.scale(cross_entropy(model(inputs), labels)).backward()
        scaler.step(optimizer)


def on_plateau(model, optimizer, loader):
    optimizer.plateau = optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    train(optimizer, model, loader, cross_entropy)


def test_a_loop_that_cannot_give_the_guarantee_is_refused_before_a_round(fleet, sent):
    fleet.start(1, 20, PRIVATE)
    for loop, message in {
        own_batches: r"Take the batches from optimizer.batches\(loader\)",
        accumulating: "has passed over one",
        twice: "a new random sample for each step",
        other_data: "must get the whole batch",
        scaled: "a GradScaler skips steps",
        on_plateau: "ReduceLROnPlateau follows a metric",
    }.items():
        model = private_task.model()
        with pytest.raises(ConfigError, match=message), fleet.join(0, model, sgd(model)) as ours:
            loop(model, ours, private_task.loader(0))
        assert ours.round == 0 and not model._forward_hooks
    assert {each for each in sent if isinstance(each, str)} == {"it has left; see its log"}


def test_an_optimizer_that_has_trained_or_adds_its_own_noise_is_refused(fleet):
    from opacus import PrivacyEngine

    fleet.start(1, 20, PRIVATE)
    model, loader = private_task.model(), private_task.loader(0)
    adam = optim.Adam(model.parameters())
    backward(model, next(iter(loader)))
    adam.step()
    adam.zero_grad()
    with pytest.raises(ConfigError, match="has trained already"), fleet.join(0, model, adam):
        pass
    noise = {"noise_multiplier": 1, "max_grad_norm": 1, "data_loader": loader}
    *theirs, _ = PrivacyEngine().make_private(module=model, optimizer=sgd(model), **noise)
    with pytest.raises(ConfigError, match="Leave make_private out"), fleet.join(0, *theirs):
        pass


def test_what_the_loop_writes_into_the_model_stays_out_and_local_layers_get_noise(fleet):
    fleet.start(1, 20, PRIVATE | {"training.algorithm": "beer"})
    model = nn.Sequential(private_task.model(), nn.Linear(2, 2))
    model.unused = nn.Identity()
    model.unused.weight = nn.Parameter(torch.zeros(2))
    with fleet.join(0, model, sgd(model), local=["1.*", "unused.*"]) as optimizer:
        for batch in optimizer.batches(private_task.loader(0, num_workers=1)):
            backward(model, batch)
            model[0].bias.data += 1000 * (optimizer.round > 0)
            optimizer.step()
    assert abs(fleet.deployment.model(0)["0.bias"]).max() < 10
    assert model.unused.weight.all()


def test_a_layer_that_is_frozen_before_the_first_step_gets_no_noise(fleet):
    fleet.start(1, 20, PRIVATE)
    model = nn.Sequential(nn.Linear(4, 4), private_task.model())
    with fleet.join(0, model, optim.AdamW(model.parameters(), 0.05)) as optimizer:
        frozen = model[0].requires_grad_(False).weight.clone()
        train(optimizer, model, private_task.loader(0, 1), cross_entropy)
    assert torch.equal(model[0].weight, frozen)


def test_a_rate_that_follows_the_loss_does_not_travel(fleet, deltas):
    def node(index):
        model, loader = seeded(private_task.model), private_task.loader(index)
        with fleet.join(index, model, sgd(model)) as optimizer:
            for points, labels in optimizer.batches(loader):
                optimizer.zero_grad()
                (loss := cross_entropy(model(points), labels)).backward()
                optimizer.step()
                optimizer.param_groups[0]["lr"] = loss.item() / 10

    fleet.start(2, 5, PRIVATE)
    fleet.run(node)
    assert len(deltas) >= 10 and not any(delta.proposal.changes for delta in deltas)


def test_a_killed_client_is_never_undercounted(fleet):
    deployment = fleet.deployment
    fleet.start(1, 20, PRIVATE | {"fleet.grace": 1, "fleet.checkpoint-rounds": 5})
    folders = "--state", deployment.state("node-0"), "--out", deployment.out(0)

    def client(*options):
        command = MAIN, "client", deployment.node_bundle(0), *folders, *options
        return Script(deployment, deployment.folder, *command)

    def shares():
        [path] = deployment.state("node-0").glob("privacy/*.json")
        return json.loads(path.read_text())["shares"]

    client("--set", "task.options.killed-in=9").ends(-signal.SIGKILL)
    [before] = shares()
    assert before["charged"] == 9
    assert "has spent its privacy budget" in client().ends()  # it has repeated rounds 6 to 9
    assert shares() == [before | {"charged": 20}]
    assert deployment.summary(0)["nodes"][0]["health"]["epsilon"] <= 3
    status = deployment.status()
    assert "accuracy" in deployment.summary(0)["metrics"] and "accuracy" not in json.dumps(status)
    assert status["nodes"][0]["loss"] is None
    table = beer("status", deployment.bundles / "admin").stdout
    assert "epsilon" in table and "privacy budget is spent: node-0" in table


def test_the_manual(fleet, tmp_path, monkeypatch):
    page = Page("docs/privacy.md")
    page.write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    follow(fleet.deployment, page.sample("sh", "beer simulate"), tmp_path, start=start_forked)
    result = summary(tmp_path / "run")
    assert result["metrics"]["accuracy"] > 0.9 and result["settings"]["epsilon"] == 3
    line = page.sample("text").strip()[-40:]
    assert line in result["verdict"]["findings"][-2]
    assert all(each in Path("run/report.html").read_text() for each in (line, ">epsilon<"))
    assert runpy.run_path("check.py")["epsilon"] == pytest.approx(
        result["nodes"][0]["health"]["epsilon"], rel=1e-12
    )
    fleet.start(1, 20, PRIVATE)
    monkeypatch.setattr(sys, "argv", ["train.py", str(fleet.deployment.node_bundle(0))])
    assert runpy.run_path("train.py")["optimizer"].finished


def test_compare_gives_every_algorithm_the_noise(deployment, tmp_path):
    values = settings(PRIVATE | {"fleet.nodes": 2, "training.rounds": 20})
    command = "compare", "--algorithms", "beer-mesh,beer,ef21,fedavg", "--out", "all", *values
    Script(deployment, tmp_path, MAIN, *command).ends()
    runs = [*map(summary, (tmp_path / "all" / "runs").iterdir())]
    assert len(runs) == 4 and all(run["metrics"]["accuracy"] > 0.9 for run in runs)
    assert all(2.99 < node["health"]["epsilon"] <= 3 for run in runs for node in run["nodes"])


def test_without_opacus_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "opacus", None)
    with pytest.raises(ConfigError, match=r"pip install 'beer-flwr\[privacy\]'"):
        importlib.reload(sys.modules["beer_flwr.torch.privacy"])
