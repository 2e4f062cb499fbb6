import json
import logging
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.nn.functional import cross_entropy

from beer_flwr.errors import ConfigError, RefusedError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.torch import join, node_info
from tests.support.processes import PATIENCE, beer, eventually
from tests.torch.support import (
    EXACT,
    Point,
    Zoo,
    assert_same,
    half_square,
    needs_cuda,
    pull_to,
    seeded,
    token_batches,
    train,
)


@pytest.mark.parametrize(
    ("device", "dtype", "topology"),
    [
        ("cpu", torch.float32, "ring"),
        ("cpu", torch.bfloat16, "ring"),
        ("cpu", torch.float16, "complete"),
        ("cpu", torch.float64, "complete"),
        pytest.param("cuda", torch.float32, "complete", marks=needs_cuda),
        pytest.param("cuda", torch.bfloat16, "ring", marks=needs_cuda),
    ],
)
def test_nodes_seeded_apart_learn_one_model(fleet, device, dtype, topology):
    models = [seeded(Zoo, seed).to(device, dtype) for seed in range(3)]
    first = {key: value.cpu().clone() for key, value in models[0].state_dict().items()}
    scratch = models[1].scratch.clone()
    models[1].norm.num_batches_tracked += 1000
    fleet.start(3, 60, {"fleet.topology": topology})

    def node(index):
        model, loader = models[index], token_batches(index, count=2 + index, device=device)
        with fleet.join(index, model, optim.Adam(model.parameters(), lr=0.03)) as optimizer:
            assert torch.equal(model.head.weight.cpu(), first["head.weight"])
            train(optimizer, model, loader, lambda scores, y: cross_entropy(scores.float(), y))

    fleet.run(node)
    saved = [load_file(fleet.deployment.out(index) / "model.safetensors") for index in range(3)]
    assert saved[1]["norm.num_batches_tracked"] == 60
    assert torch.equal(models[1].scratch, scratch)
    for model, tensors in zip(models, saved, strict=True):
        fresh = Zoo().to(device, dtype)
        fresh.load_state_dict(tensors, strict=True)
        assert_same(fresh, model)
        assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)
        assert model.second.weight is model.first.weight
        torch.testing.assert_close(tensors, saved[0], rtol=0, atol=0)
        for key in ("frozen.weight", "unused.weight"):
            assert torch.equal(tensors[key].to(dtype), first[key])
        unseen = (each["embedding.weight"][4:].to(dtype) for each in (tensors, first))
        # A graph's closing round drops the low bits of a tensor that has been trained.
        torch.testing.assert_close(*unseen, rtol=2**-8 * (topology == "ring"), atol=0)
        assert tensors["level"] > 0.5 and tensors["norm.running_mean"].any()
        [(tokens, target)] = token_batches(9, 1, device)
        assert (model.eval()(tokens).argmax(1) == target).float().mean() > 0.9


@pytest.mark.parametrize(
    ("weighting", "optimum", "kind"),
    [("uniform", 2.0, optim.SGD), ("examples", 2.5, optim.SGD), ("examples", 2.5, optim.Adam)],
)
def test_nodes_with_different_data_reach_the_optimum(fleet, weighting, optimum, kind):
    fleet.start(3, 100 if kind is optim.SGD else 150, {"training.weighting": weighting})

    def node(index):
        model, examples = Point(), [10, 10, 40][index]
        with fleet.join(
            index,
            model,
            kind(model.parameters(), lr=0.05 + 0.05 * (kind is optim.SGD)),
            examples=examples,
        ) as optimizer:
            train(optimizer, model, pull_to(index + 1), half_square)
        return model.x.detach().numpy()

    assert np.array(fleet.run(node)) == pytest.approx(optimum, abs=0.02)


def test_a_parameter_learns_from_the_nodes_that_have_its_gradient(fleet):
    fleet.start(2, 90)

    def node(index):
        model = nn.ModuleList([Point(), Point()])
        with fleet.join(index, model, optim.SGD(model.parameters(), lr=0.2)) as optimizer:
            train(optimizer, model[index], pull_to(index + 1), half_square)
        return [part.x.mean().item() for part in model]

    assert np.array(fleet.run(node)) == pytest.approx(np.array([[1, 2], [1, 2]]), abs=0.01)


def test_max_grad_norm_bounds_steps_and_keeps_the_optimum(fleet):
    """Clipping each node's own gradient would stop at the median, 0."""
    fleet.start(3, 120, EXACT)

    def node(index):
        model = Point(1)
        inner = optim.SGD(model.parameters(), lr=0.1)
        inner.register_step_pre_hook(lambda *_: handed.append(model.x.grad.abs().item()))
        with fleet.join(index, model, inner, max_grad_norm=1.0) as optimizer:
            train(optimizer, model, pull_to([0, 0, 9][index], 1), half_square)
        return model.x.item()

    handed = []
    assert fleet.run(node) == pytest.approx([3, 3, 3], abs=0.01)
    assert max(handed) == pytest.approx(1)


@pytest.mark.parametrize(
    ("make", "setting", "momentum"),
    [
        (optim.SGD, "auto", 0.9),
        (optim.Adam, "auto", 0.5),
        (lambda p: optim.SGD(p, momentum=0.9), "auto", 0.5),
        (optim.Adam, 0.25, 0.25),
    ],
)
def test_momentum_makes_room_for_the_optimizers_own(fleet, make, setting, momentum):
    fleet.start(2, 2, {"training.momentum": setting, "training.damping": 0})

    def node(index):
        model, handed = Point(1), []
        inner = make(model.parameters())
        inner.register_step_pre_hook(lambda *_: handed.append(model.x.grad.item()))
        with fleet.join(index, model, inner) as optimizer:
            for gradient in (1.0, 0.0):
                model.x.grad = torch.tensor([gradient])
                optimizer.step()
        return handed

    assert fleet.run(node) == [pytest.approx([1, momentum])] * 2


def test_a_model_of_another_shape_is_refused_by_the_tensors_name(fleet):
    fleet.start(3, 5)

    def node(index):
        model = Point(9 if index == 0 else 8)
        try:
            with fleet.join(index, model, optim.SGD(model.parameters())) as optimizer:
                train(optimizer, model, pull_to(1))
        except RefusedError as error:
            return str(error)

    refusal, *others = fleet.run(node)
    assert "'x'" in refusal and "(9,)" in refusal and "(8,)" in refusal
    assert others == [None, None]


def test_frozen_parameters_and_constant_buffers_cost_no_bytes(fleet, caplog):
    def node(index):
        model = Point()
        model.table = nn.Parameter(torch.ones(50_000), requires_grad=False)
        model.register_buffer("positions", torch.ones(2_000))
        with fleet.join(index, model, optim.SGD(model.parameters()), **options) as optimizer:
            train(optimizer, model, pull_to(index))
            optimizer.metrics |= {"size": torch.tensor(3), "note": "no number"}
        summary = fleet.deployment.summary(index)
        assert summary["metrics"] == {"size": 3} and summary["parameters"] == 8
        assert summary["nodes"][0]["bytes_sent"] == optimizer.bytes_sent
        assert optimizer.bytes_received > 0
        return optimizer.bytes_sent

    fleet.start(2, 10)
    options = {"constant": ["pos*"]}
    member, leader = sorted(fleet.run(node))
    assert member < 4_000 and leader < 4 * 52_000 + 8_000  # it leaves them at the relay, once
    fleet.start(2, 10, {"fleet.deposit": False})
    assert max(fleet.run(node)) < 6_000
    assert "did not change" not in caplog.text
    fleet.start(2, 10)
    options = {}
    assert max(fleet.run(node)) > 80_000
    assert "'positions' did not change, yet cost 8,000 bytes a round" in caplog.text


def test_the_fleet_goes_on_without_a_node_that_leaves_and_takes_it_back(fleet, caplog):
    fleet.start(3, 120)
    passed, back = threading.Event(), threading.Event()

    def node(index):
        model, loader = Point(), pull_to(index + 1)
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        if index == 2:
            with fleet.join(index, model, optimizer) as optimizer:
                train(optimizer, model, loader, half_square, until=10)
            assert passed.wait(PATIENCE)
        with fleet.join(index, model, optimizer) as optimizer:
            if index == 2:
                assert 28 <= optimizer.round <= 31
                back.set()
            else:
                train(optimizer, model, loader, half_square, until=30)
                passed.set()
                assert back.wait(PATIENCE)
            train(optimizer, model, loader, half_square)
        return model.x.detach().numpy()

    assert np.array(fleet.run(node)) == pytest.approx(2, abs=0.01)
    assert "node-2 leaves the fleet after round 10 of 120" in caplog.text
    assert "the loop has ended before the run" in caplog.text


@pytest.mark.parametrize(
    ("until", "error", "outcome"),
    [
        (None, None, "finished"),
        (None, OSError, "finished"),
        (2, None, "interrupted"),
        (2, KeyboardInterrupt, "interrupted"),
        (2, OSError, "failed"),
    ],
)
def test_the_metrics_say_how_the_block_was_left(fleet, until, error, outcome):
    model = Point()
    fleet.start(1, 4)
    with (
        pytest.raises(error) if error else nullcontext(),
        fleet.join(0, model, optim.SGD(model.parameters())) as optimizer,
    ):
        train(optimizer, model, pull_to(1), until=until)
        if error:
            raise error
    last = json.loads((fleet.deployment.out(0) / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["kind"], last["round"], last["outcome"]) == ("end", until or 4, outcome)


def test_pull_gets_a_loadable_model_in_mid_run(fleet, tmp_path):
    model = seeded(Zoo).to(torch.bfloat16)
    fleet.start(1, 10)
    with fleet.join(0, model, optim.SGD(model.parameters(), lr=0.1)) as optimizer:
        train(optimizer, model, token_batches(0), cross_entropy, until=4)
        beer("pull", fleet.deployment.bundles / "admin", "--out", tmp_path / "pulled")
    pulled = Zoo().to(torch.bfloat16)
    pulled.load_state_dict(load_file(tmp_path / "pulled" / "model.safetensors"), strict=True)
    assert_same(pulled, model)


def test_results_go_to_the_users_state_folder_by_default(fleet):
    fleet.start(1, 2, {"task.options.colour": "red", "training.seed": 7})
    model, bundle = Point(), fleet.deployment.node_bundle(0)
    with join(str(bundle), torch.compile(model), optim.SGD(model.parameters())) as optimizer:
        train(optimizer, model, pull_to(1))
    [path] = Bundle.load(bundle, "node").default_state().glob("*/model.safetensors")
    assert torch.equal(load_file(path)["x"], model.x)
    info = node_info(bundle)
    assert (info.name, info.count, info.seed, info.options) == ("node-0", 1, 7, {"colour": "red"})


def test_fleet_settings_that_cannot_hold_are_named(fleet, caplog):
    model = Point()
    fleet.start(1, 2, {"training.weighting": "examples", "training.lr": 0.3})
    with (
        pytest.raises(ConfigError, match="`examples=`"),
        fleet.join(0, model, optim.SGD([model.x])),
    ):
        pass
    with fleet.join(0, model, optim.SGD([model.x]), examples=np.int64(3)):
        pass
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert any("the run's lr is 0.3" in warning for warning in warnings)


def aliased():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = nn.Parameter(model[0].weight.t())
    return model


@pytest.mark.parametrize(
    ("model", "make_optimizer", "options", "message"),
    [
        (Point(), optim.LBFGS, {}, "LBFGS"),
        (Point(), lambda _: optim.SGD(Point().parameters()), {}, "that the model lacks"),
        (Point(), lambda _: optim.SGD, {}, "must be a torch.optim.Optimizer"),
        (Point().requires_grad_(False), optim.SGD, {}, "nothing to train"),
        (Point(start=torch.nan), optim.SGD, {}, "'x' is not finite"),
        (Point().to("meta"), optim.SGD, {}, "'x' is on the meta device"),
        (nn.LazyLinear(2), optim.SGD, {}, "'weight' has no shape yet"),
        (aliased(), optim.SGD, {}, "'0.weight' and '1.weight' are two parameters"),
        (Point(), optim.SGD, {"examples": 0}, "examples must be"),
        (Point(), optim.SGD, {"max_grad_norm": -1}, "max_grad_norm must be"),
        (Zoo(), optim.SGD, {"constant": "levle"}, "Did you mean 'level'"),
    ],
)
def test_bad_arguments_are_refused_before_dialling(
    deployment, model, make_optimizer, options, message
):
    deployment.init({"fleet.nodes": 1})
    optimizer = make_optimizer(model.parameters())
    with (
        pytest.raises(ConfigError, match=message),
        join(deployment.node_bundle(0), model, optimizer, **options),
    ):
        pass


def test_a_node_does_not_say_that_it_waits_for_itself(fleet, caplog):
    fleet.start(2, 1, {"fleet.min-nodes": 1, "fleet.grace": 1})
    eventually(lambda: "node-0" in str(fleet.deployment.status()))
    with fleet.join(0, model := Point(), optim.SGD(model.parameters())) as optimizer:
        train(optimizer, model, pull_to(1))
    told = [line for line in caplog.messages if line.startswith("the fleet is paused")]
    assert "node-1" in told[-1] and not any("node-0" in line for line in told)


def test_a_node_ends_and_says_why_when_the_other_loops_have_ended(fleet):
    def node(index):
        with fleet.join(index, model := Point(), optim.SGD(model.parameters())) as optimizer:
            train(optimizer, model, pull_to(1), until=None if index else 5)

    fleet.start(2, 50, {"fleet.grace": 3})
    with pytest.raises(RefusedError, match="the training loop has ended early on node-0"):
        fleet.run(node)
    assert list(fleet.deployment.state("node-1").glob("*/unfinished.safetensors"))


def test_a_device_names_its_own_key(fleet, tmp_path):
    fleet.start(1, 2)
    key = (fleet.deployment.node_bundle(0) / "key.pem").rename(tmp_path / "own.key")
    model = nn.Linear(2, 1)
    with fleet.join(0, model, torch.optim.SGD(model.parameters(), lr=0.1), key=key) as optimizer:
        while not optimizer.finished:
            optimizer.zero_grad()
            model(torch.ones(2)).square().sum().backward()
            optimizer.step()
    assert set(fleet.deployment.model(0)) == {"weight", "bias"}
