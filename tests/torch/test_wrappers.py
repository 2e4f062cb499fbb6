"""Optimizers that wrap another, several on one model, and copies of one."""

import pickle
from copy import deepcopy

import pytest
import torch
from torch import nn, optim

from beer_flwr.errors import ConfigError
from tests.torch.support import ALONE, assert_same, line, seeded, slope, train


class Lookahead(optim.Optimizer):
    """Like most wrappers, it leaves out Optimizer.__init__."""

    def __init__(self, base):
        self.base, self.count = base, 0
        self.param_groups, self.state, self.defaults = base.param_groups, base.state, base.defaults
        self.anchors = {}

    def zero_grad(self):
        self.base.zero_grad()

    def step(self):
        for p in self.param_groups[0]["params"]:
            self.anchors.setdefault(p, p.detach().clone())
        self.base.step()
        self.count += 1
        for p, anchor in self.anchors.items() if self.count % 4 == 0 else ():
            p.data.copy_(anchor.add_(p.data).div_(2))


class Signs:
    """It changes the gradient first, and is no Optimizer."""

    def __init__(self, base):
        self.optimizers, self.zero_grad = [base], base.zero_grad

    def step(self):
        for p in self.optimizers[0].param_groups[0]["params"]:
            p.grad.sign_()
        self.optimizers[0].step()


class Counting(optim.Optimizer):
    """It keeps its state in its group, as Prodigy does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5, "k": 0})

    def step(self):
        [group] = self.param_groups
        group["k"] += 1
        for p in group["params"]:
            p.data -= group["lr"] / group["k"] * p.grad


class Split(optim.Optimizer):
    """It leaves the biases to another optimizer, and moves the rest itself."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.rest = optim.SGD([part.bias for part in model], 0.05)

    def step(self):
        self.rest.step()
        for p in self.param_groups[0]["params"][::2]:
            p.data -= self.param_groups[0]["lr"] * p.grad


def network():
    return nn.Sequential(nn.Linear(1, 3), nn.Linear(3, 1))


def two(model):
    matrices, biases = ([getattr(part, name) for part in model] for name in ("weight", "bias"))
    return [getattr(optim, "Muon", optim.RMSprop)(matrices, 0.03), optim.AdamW(biases, 0.03)]


def loop(model, optimizers, batches):
    for x, y in batches:
        for optimizer in optimizers:
            optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()


def listed(optimizers):
    return optimizers if isinstance(optimizers, list) else [optimizers]


@pytest.mark.parametrize(
    ("make", "restart"),
    [
        (lambda m: Lookahead(optim.Adam(m.parameters(), 0.1)), None),
        (lambda m: Signs(optim.SGD(m.parameters(), 0.01, momentum=0.9)), 3),
        (lambda m: Counting(m.parameters()), 3),
        (Split, 3),
        (two, 3),
    ],
    ids=["lookahead", "signs", "state-in-groups", "split", "two"],
)
@pytest.mark.parametrize("stepped", ["the fleet's", "its own"])
def test_alone_it_trains_as_in_a_plain_loop(fleet, make, restart, stepped):
    expected = seeded(network)
    loop(expected, listed(make(expected)), line(1) * 10)
    fleet.start(1, 10, ALONE)
    for steps in (restart, 10 - restart) if restart else (10,):
        model = seeded(network)
        own = make(model)
        with fleet.join(0, model, own) as optimizer:
            loop(model, listed(own) if stepped == "its own" else [optimizer], line(1) * steps)
    assert optimizer.finished
    assert_same(model, expected)
    loop(model, listed(own), line(1))  # by itself again
    assert not torch.equal(model[0].bias, expected[0].bias)


@pytest.mark.parametrize("make", [lambda m: Lookahead(optim.SGD(m.parameters(), 0.2)), two])
def test_two_nodes_end_with_one_model(fleet, make):
    models = [seeded(network, seed) for seed in range(2)]
    fleet.start(2, 120)

    def node(index):
        with fleet.join(index, models[index], make(models[index])) as optimizer:
            train(optimizer, models[index], line(index))

    fleet.run(node)
    assert_same(*models)
    assert slope(models[0]) == pytest.approx(2, abs=0.1)


def test_a_wrapper_keeps_hold_of_the_groups_and_the_state_across_a_restart(fleet):
    fleet.start(1, 6)
    for until in (2, None):
        model = network()
        wrapper = Lookahead(optim.Adam(model.parameters()))
        with fleet.join(0, model, wrapper) as optimizer:
            train(optimizer, model, line(0), until=until)
    assert wrapper.param_groups[0] is wrapper.base.param_groups[0]
    assert wrapper.state[model[0].weight]["step"] == 6
    optimizer.count = 0
    assert wrapper.count == 0 and optimizer.anchors is wrapper.anchors


def test_an_optimizer_that_steps_again_ends_the_round_without_the_other(fleet):
    model = network()
    weight, bias = model[0].weight.clone(), model[0].bias.clone()
    fleet.start(1, 6)
    with fleet.join(0, model, optimizers := two(model)) as optimizer:
        loop(model, optimizers[1:], line(0))
        assert optimizer.round == 0 and torch.equal(model[0].bias, bias)
        loop(model, optimizers[1:], line(0))
        assert optimizer.round == 1 and not torch.equal(model[0].bias, bias)
        assert torch.equal(model[0].weight, weight)


def test_several_optimizers_need_parameters_of_their_own(fleet):
    model = network()
    fleet.start(1, 6)
    with (
        pytest.raises(ConfigError, match="two optimizers have the same parameter"),
        fleet.join(0, model, [*two(model), optim.SGD(model.parameters())]),
    ):
        pass


@pytest.mark.parametrize("copy", [deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_is_a_plain_optimizer_and_disturbs_no_fleet(fleet, copy):
    for _ in range(2):
        model, steps = network(), []
        fleet.start(1, 4)
        with fleet.join(0, model, optim.Adam(model.parameters())) as optimizer:
            optimizer.register_step_post_hook(lambda *_, steps=steps: steps.append(1))
            train(optimizer, model, line(0), until=2)
            twin, twins_optimizer = copy((model, optimizer))
            loop(twin, [twins_optimizer], line(0))
            assert type(twins_optimizer) is optim.Adam and optimizer.round == 2
            assert twins_optimizer.state[twin[0].bias]["step"] == 3
            train(optimizer, model, line(0))
        assert len(steps) == 4
