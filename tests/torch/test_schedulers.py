"""A node that restarts, or enters a mesh, steps at the fleet's rate."""

import threading

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

from beer_flwr.errors import ConfigError
from tests.support.processes import PATIENCE, eventually
from tests.torch.support import ALONE, Point, assert_same, half_square, pull_to, train

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")

ROUNDS = 12


def warm_then_cosine(optimizer):
    parts = lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 9)
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def chained(optimizer):
    parts = [lr_scheduler.StepLR(optimizer, 2, 0.5), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    return lr_scheduler.ChainedScheduler(parts)


def loop(optimizer, model, batches, after):
    for count, (x, y) in enumerate(batches, 1):
        optimizer.zero_grad()
        half_square(model(x), y).backward()
        optimizer.step()
        after(count)


@pytest.mark.parametrize(
    ("make", "advance"),
    [
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=13), lambda s, _: s.step()),
        (warm_then_cosine, lambda s, _: s.step()),
        (chained, lambda s, _: s.step()),
        (lambda o: lr_scheduler.ExponentialLR(o, 0.5), lambda s, n: n % 5 == 3 and s.step()),
        (lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1), lambda s, n: n < 4 and s.step(1)),
        (
            lambda o: (lr_scheduler.LinearLR(o, 0.1, 1, 3), lr_scheduler.ReduceLROnPlateau(o)),
            lambda both, _: both[0].step(),
        ),
    ],
    ids=["one-cycle", "sequential", "chained", "by-epoch", "plateau", "warm-up-and-plateau"],
)
def test_a_scheduler_goes_on_after_a_restart(fleet, make, advance):
    expected = Point()
    plain = optim.Adam(expected.parameters(), 0.1)
    scheduler = make(plain)
    loop(plain, expected, pull_to(1) * ROUNDS, lambda count: advance(scheduler, count))
    fleet.start(1, ROUNDS, ALONE)
    for steps in (5, ROUNDS - 5):
        model = Point()
        with fleet.join(0, model, optim.Adam(model.parameters(), 0.1)) as optimizer:
            scheduler = make(optimizer)
            after = lambda _: advance(scheduler, optimizer.round)  # noqa: B023, E731
            loop(optimizer, model, pull_to(1) * steps, after)
    assert_same(model, expected, tolerance=1e-6)


def test_a_schedule_may_read_the_fleets_round(fleet):
    def run(index, optimizer, model):
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda _: 1 / (optimizer.round + 1))
        loop(optimizer, model, optimizer.batches(pull_to(1)), lambda _: scheduler.step())

    assert on_a_mesh(fleet, run) == [pytest.approx([0.1 / (n + 1) for n in range(ROUNDS)])] * 2


def test_a_grad_scaler_goes_on_after_a_restart(fleet):
    fleet.start(1, 8, {"fleet.checkpoint-rounds": 100})
    for steps in (5, 3):
        model, scaler = Point(), torch.amp.GradScaler("cpu", 2.0, growth_interval=2)
        with fleet.join(0, model, optim.SGD(model.parameters())) as optimizer:
            for x, y in pull_to(1) * steps:
                scaler.scale(half_square(model(x), y)).backward()
                scaler.step(optimizer)
                scaler.update()
    assert scaler.get_scale() == 2.0 * 2**4


def test_what_a_checkpoint_cannot_hold_is_refused_at_once(fleet):
    model = Point()
    fleet.start(1, 8)
    with (
        fleet.join(0, model, optim.SGD(model.parameters())) as optimizer,
        pytest.raises(ConfigError, match="cannot hold notes"),
    ):
        optimizer.keep(notes=object())


def on_a_mesh(fleet, run):
    """`run(index, optimizer, model)` on two nodes. Gives the rates that each one stepped with."""

    def node(index):
        model, rates = Point(), []
        inner = optim.SGD(model.parameters(), 0.1)
        inner.register_step_pre_hook(lambda *_: rates.append(inner.param_groups[0]["lr"]))
        try:
            with fleet.join(index, model, inner) as optimizer:
                run(index, optimizer, model)
        except ConfigError as error:
            return str(error)
        return rates

    fleet.start(2, ROUNDS, {"training.schedule": "constant"})
    return fleet.run(node)


def test_steps_that_grad_scaler_skips_on_one_node_do_not_move_its_scheduler(fleet):
    def run(index, optimizer, model):
        scheduler, scaler = warm_then_cosine(optimizer), torch.amp.GradScaler("cpu")
        for count, (x, y) in enumerate(optimizer.batches(pull_to(1))):
            optimizer.zero_grad()
            overflow = torch.inf if index and count in (0, 1, 4, 9) else 1
            scaler.scale(half_square(model(x), y) * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()

    steady, skipping = on_a_mesh(fleet, run)
    assert skipping == steady and len(set(steady)) == ROUNDS


def test_a_schedule_ends_with_the_run_although_grad_scaler_skips_steps(fleet):
    def run(index, optimizer, model):
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=ROUNDS + 1)
        scaler = torch.amp.GradScaler("cpu")
        for count, (x, y) in enumerate(optimizer.batches(pull_to(1))):
            optimizer.zero_grad()
            scaler.scale(
                half_square(model(x), y) * (torch.inf if count in (0, 1, 7) else 1)
            ).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        assert scheduler.last_epoch == ROUNDS

    first, second = on_a_mesh(fleet, run)
    assert first == second and len(first) == ROUNDS


@pytest.mark.parametrize(
    ("make", "advance"),
    [
        (lambda o: lr_scheduler.StepLR(o, 1, 0.5), lambda scheduler: scheduler.step()),
        (
            lambda o: lr_scheduler.ReduceLROnPlateau(o, "max", 0.5, patience=0),
            lambda scheduler: scheduler.step(-torch.inf),
        ),
    ],
    ids=["by-epoch", "plateau"],
)
def test_of_schedulers_that_differ_between_nodes_the_first_nodes_holds(fleet, make, advance):
    def run(index, optimizer, model):
        scheduler, epoch = make(optimizer), [4, 3][index]
        batches = optimizer.batches(pull_to(1))
        loop(optimizer, model, batches, lambda count: count % epoch or advance(scheduler))

    assert on_a_mesh(fleet, run) == [[0.1] * 4 + [0.05] * 4 + [0.025] * 4] * 2


@pytest.mark.parametrize(
    ("dtype", "make"),
    [
        (torch.bfloat16, lambda o: lr_scheduler.ExponentialLR(o, 0.97)),
        (torch.float32, lambda o: lr_scheduler.LambdaLR(o, lambda _: 0.97**o.round)),
    ],
    ids=["bf16", "reads-the-round"],
)
def test_a_late_node_takes_the_rounds_it_missed_at_their_own_rates(fleet, dtype, make):
    reached = [0, 0, 0]

    def node(index):
        model, held = Point().to(dtype), {}
        with fleet.join(index, model, optim.Adam(model.parameters(), 0.02)) as optimizer:
            scheduler = make(optimizer)
            for x, y in optimizer.batches(pull_to(index + 1, dtype=dtype)):
                held[optimizer.round], reached[index] = model.x.tolist(), optimizer.round
                if index == 0 and optimizer.round >= 20 and max(reached) < 30:
                    eventually(lambda: max(reached) >= 30)
                loop(optimizer, model, [(x, y)], lambda _: scheduler.step())
        return held

    fleet.start(3, 80, {"fleet.pace": "typical"})
    late, steady, _ = fleet.run(node)
    assert len(late) < 75
    assert all(late[round_] == steady[round_] for round_ in late.keys() & steady.keys())


def halving(optimizer, steps):
    optimizer.param_groups[0]["lr"] = 0.1 / 2**steps


@pytest.mark.parametrize(
    ("kind", "lr", "rule", "message"),
    [
        (optim.Adam, 0.1, lambda o, _: halving(o, o.round), None),
        (optim.Adam, 0.2, lambda *_: None, None),
        (optim.SGD, 0.1, lambda *_: None, "optimizer is SGD, and the fleet's is Adam"),
    ],
    ids=["by-the-fleets-round", "another-rate", "another-optimizer"],
)
def test_a_joiner_without_a_scheduler_is_checked(fleet, kind, lr, rule, message):
    ahead, over = threading.Event(), threading.Event()

    def steps(optimizer, model, count):
        rule(optimizer, 0)
        loop(optimizer, model, pull_to(1) * count, lambda done: rule(optimizer, done))

    def node(index):
        model = Point()
        with fleet.join(index, model, optim.Adam(model.parameters(), 0.1)) as optimizer:
            if not index:
                steps(optimizer, model, 4)
                ahead.set()
                assert over.wait(PATIENCE)
                return train(optimizer, model, pull_to(1))
        assert ahead.wait(PATIENCE)
        try:
            with fleet.join(index, model, kind(model.parameters(), lr)) as optimizer:
                over.set()
                steps(optimizer, model, ROUNDS - 4)
        except ConfigError as error:
            over.set()
            return str(error)

    fleet.start(2, ROUNDS, {"fleet.min-nodes": 1})
    refusal = fleet.run(node)[1]
    assert message in refusal if message else refusal is None


def test_nodes_that_set_different_rates_after_joining_take_one_and_are_told_so(fleet, caplog):
    def run(index, optimizer, model):
        optimizer.param_groups[0]["lr"] *= 2 + index
        train(optimizer, model, pull_to(1))

    assert on_a_mesh(fleet, run) == [[0.2] * ROUNDS] * 2
    assert "lr is 0.3, and it steps with the fleet's 0.2" in caplog.text


def test_a_scheduler_that_is_made_in_mid_run_replaces_the_default_decay_too(fleet):
    fleet.start(1, ROUNDS)
    model, schedulers = Point(1), []
    with fleet.join(0, model, optim.SGD(model.parameters(), 1)) as optimizer:
        for _ in optimizer.batches([None]):
            before, model.x.grad = model.x.item(), torch.ones(1)
            optimizer.step()
            if optimizer.round == 2:
                schedulers.append(lr_scheduler.ConstantLR(optimizer, 0.5, 100))
    assert before - model.x.item() == pytest.approx(0.5, abs=0.01)
