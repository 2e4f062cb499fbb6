"""A fleet of one node, at a constant rate, must train exactly as torch does by itself."""

from copy import deepcopy
from itertools import cycle, islice

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

from beer_flwr.errors import ConfigError, DivergedError
from tests.torch.support import (
    ALONE,
    FUSED,
    Point,
    Zoo,
    assert_same,
    half_square,
    pull_to,
    seeded,
    token_batches,
    train,
)

pytestmark = pytest.mark.filterwarnings("error:.*lr_scheduler.step")

ROUNDS = 6


def dense_zoo():
    model = seeded(Zoo)
    model.embedding.sparse = False
    return model


def adam(model):
    return optim.Adam(model.parameters(), lr=0.01)


def groups(model):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    rest = [p for p in model.parameters() if p.ndim <= 1]
    return [{"params": matrices, "weight_decay": 0.5}, {"params": rest, "lr": 0.1}]


def plain_loop(model, optimizer, batches):
    for tokens, target in batches:
        optimizer.zero_grad()
        cross_entropy(model(tokens), target).backward()
        optimizer.step()


def compare(fleet, make_optimizer=adam, loop=plain_loop, batches=ROUNDS, **options):
    expected, model = dense_zoo(), dense_zoo()
    loader = token_batches(0)
    loop(expected, make_optimizer(expected), islice(cycle(loader), batches))
    fleet.start(1, ROUNDS, ALONE)
    with fleet.join(0, model, make_optimizer(model), **options) as optimizer:
        loop(model, optimizer, optimizer.batches(loader))
    expected.norm.num_batches_tracked.fill_(ROUNDS)
    assert_same(model, expected)
    assert not torch.equal(model.head.weight, dense_zoo().head.weight)


@pytest.mark.parametrize(
    "make",
    [
        lambda m: optim.SGD(m.parameters(), lr=0.1),
        lambda m: optim.SGD(m.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        adam,
        lambda m: optim.AdamW(groups(m), lr=0.01),
        lambda m: optim.AdamW(m.parameters(), lr=torch.tensor(0.01), fused=FUSED),
        lambda m: optim.Adagrad(m.parameters(), lr=0.1),
        lambda m: optim.RMSprop(m.head.parameters(), lr=0.01, foreach=True),
    ],
    ids=["sgd", "nesterov", "adam", "adamw-groups", "fused", "adagrad", "head-only"],
)
def test_optimizers(fleet, make):
    compare(fleet, make)


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.StepLR(o, 2),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=ROUNDS + 1),
        lambda o: lr_scheduler.CosineAnnealingLR(getattr(o, "wrapped", o), ROUNDS),
    ],
    ids=["step", "one-cycle", "on-the-wrapped-optimizer"],
)
def test_schedulers(fleet, make):
    def loop(model, optimizer, batches):
        scheduler = make(optimizer)
        for batch in batches:
            plain_loop(model, optimizer, [batch])
            scheduler.step()

    compare(fleet, loop=loop)


def test_gradient_accumulation(fleet):
    def loop(model, optimizer, batches):
        for count, (tokens, target) in enumerate(batches, 1):
            (cross_entropy(model(tokens), target) / 3).backward()
            if count % 3 == 0:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)

    compare(fleet, loop=loop, batches=3 * ROUNDS)


@pytest.mark.parametrize("fused", sorted({False, FUSED}))
def test_a_step_that_grad_scaler_skips_is_no_round(fleet, fused):
    def loop(model, optimizer, batches):
        scaler = torch.amp.GradScaler("cpu")
        for count, (tokens, target) in enumerate(batches):
            optimizer.zero_grad()
            scaler.scale(cross_entropy(model(tokens), target)).backward()
            if count == 2:
                model.head.bias.grad[0] = torch.inf
            scaler.step(optimizer)
            scaler.update()

    compare(fleet, lambda m: optim.SGD(m.parameters(), 0.1, fused=fused), loop, ROUNDS + 1)


def test_closures_hooks_and_edits_to_the_weights(fleet):
    def loop(model, optimizer, batches):
        calls = []
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        for tokens, target in batches:

            def closure(tokens=tokens, target=target):
                optimizer.zero_grad()
                loss = cross_entropy(model(tokens), target)
                loss.backward()
                return loss

            model.head.weight.data.clamp_(-0.2, 0.2)
            assert optimizer.step(closure) > 0
        assert len(calls) == ROUNDS

    compare(fleet, loop=loop)


def test_a_layer_that_is_frozen_after_joining_can_be_trained_later(fleet):
    def loop(model, optimizer, batches):
        model.conv.requires_grad_(False)
        for count, batch in enumerate(batches):
            plain_loop(model, optimizer, [batch])
            model.conv.requires_grad_(count >= 2)

    compare(fleet, loop=loop)


def test_sparse_adam(fleet):
    expected = seeded(lambda: nn.Embedding(5, 3, sparse=True))
    model, loader = deepcopy(expected), [(torch.tensor([i]), torch.ones(1, 3)) for i in range(3)]
    plain = optim.SparseAdam(expected.parameters(), lr=0.1)
    for tokens, target in loader * 2:
        plain.zero_grad()
        half_square(expected(tokens), target).backward()
        plain.step()
    fleet.start(1, ROUNDS, ALONE)
    with fleet.join(0, model, optim.SparseAdam(model.parameters(), lr=0.1)) as optimizer:
        train(optimizer, model, loader, half_square)
    assert_same(model, expected)


def test_the_fleets_schedule_scales_the_rate_without_changing_it(fleet):
    model = Point(1)
    fleet.start(1, 4, {"training.lr": 5.0, "training.algorithm": "beer"})
    with fleet.join(0, model, optim.SGD(model.parameters(), lr=0.5)) as optimizer:
        for _ in optimizer.batches([None]):
            model.x.grad = torch.ones(1)
            optimizer.step()
            assert optimizer.param_groups[0]["lr"] == 0.5
            assert model.x.grad == 1
    assert model.x.item() == -0.5 * (1 + 1 + 1 + 0.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("local_steps", [1, 5])
def test_updates_too_small_for_the_dtype_add_up(fleet, dtype, local_steps):
    model = Point(start=1.0).to(dtype)
    assert torch.tensor(1.0, dtype=dtype) + 2e-4 == 1
    inner = optim.Adam(model.parameters(), lr=2e-4)
    fleet.start(1, 100 // local_steps, ALONE | {"training.local-steps": local_steps})
    with fleet.join(0, model, inner) as optimizer:
        train(optimizer, model, pull_to(100, dtype=dtype), nn.functional.l1_loss)
        optimizer.load_state_dict(optimizer.state_dict())
        assert optimizer.state[model.x]["exp_avg_sq"].dtype == torch.float32
    assert fleet.deployment.model(0)["x"] == pytest.approx(1.02, abs=1e-4)
    assert torch.equal(model.x, torch.full((8,), 1.02, dtype=dtype))
    inner.step()  # by itself again, in the module's dtype
    assert inner.state[model.x]["exp_avg"].dtype == dtype


def test_a_loop_without_batches_may_outlast_the_run(fleet, caplog):
    expected, model = dense_zoo(), dense_zoo()
    plain_loop(expected, adam(expected), token_batches(0, ROUNDS))
    fleet.start(1, ROUNDS, ALONE)
    with fleet.join(0, model, adam(model)) as optimizer:
        plain_loop(model, optimizer, token_batches(0, ROUNDS) * 2)
        assert optimizer.finished and optimizer.round == optimizer.rounds == ROUNDS
    assert_same(model, expected)
    assert caplog.text.count("no longer changes the model") == 1
    with pytest.raises(ConfigError, match="has left the fleet"):
        optimizer.step()


@pytest.mark.parametrize("local_steps", [1, 2])
def test_divergence_names_the_node_the_round_and_the_rate(fleet, local_steps):
    model = Point()
    fleet.start(1, 100, {"training.local-steps": local_steps})
    with (
        pytest.raises(DivergedError, match=r"node-0 diverged in round \d+.*lr \(now 1e\+09\)"),
        fleet.join(0, model, optim.SGD(model.parameters(), lr=1e9)) as optimizer,
    ):
        train(optimizer, model, pull_to(1))
    assert not (fleet.deployment.out(0) / "model.safetensors").exists()


def test_changes_that_the_fleet_would_never_hear_of_are_errors(fleet):
    model, loader = dense_zoo(), token_batches(0)
    fleet.start(1, ROUNDS)
    with fleet.join(
        0, model, optim.SGD([*model.head.parameters(), model.frozen.bias])
    ) as optimizer:
        model.frozen.bias.requires_grad_()
        with pytest.raises(ConfigError, match=r"trained=\['frozen\.bias'\]"):
            train(optimizer, model, loader, cross_entropy)
        model.frozen.bias.requires_grad_(False)
        cross_entropy(model(loader[0][0]), loader[0][1]).backward()
        optim.SGD([model.first.bias]).step()
        with pytest.raises(ConfigError, match=r"'first\.bias' has changed"):
            train(optimizer, model, loader, cross_entropy)


def test_a_loop_that_takes_no_rounds_is_told_so(fleet, caplog):
    model = Point()
    fleet.start(1, ROUNDS)
    with fleet.join(0, model, adam(model)) as optimizer:
        assert len(list(islice(optimizer.batches([None]), 2500))) == 2500
    assert caplog.text.count("1000 batches have passed without a step") == 1


@pytest.mark.parametrize(
    ("loader", "message"), [([], "gives no batch"), (iter(pull_to(1)), "has run out")]
)
def test_a_loader_that_cannot_go_on_is_an_error(fleet, loader, message):
    model = Point()
    fleet.start(1, ROUNDS)
    with fleet.join(0, model, adam(model)) as optimizer, pytest.raises(ConfigError, match=message):
        train(optimizer, model, loader)
