"""A script trains with its own schedule and clipping, and the nodes of a mesh all step alike."""

import threading

import pytest
import torch
from torch import optim
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler

from beer_flwr.errors import ConfigError
from tests.support.processes import PATIENCE, eventually
from tests.torch.support import EXACT, Point, half_square, pull_to, train

ROUNDS = 12
ROUTES = [{}, {"fleet.topology": "ring"}, {"training.local-steps": 2}]


def watched(model, kind=optim.SGD, lr=0.1):
    """An optimizer, and the rates that it has stepped with."""
    inner, rates = kind(model.parameters(), lr), []
    inner.register_step_pre_hook(lambda *_: rates.append(float(inner.param_groups[0]["lr"])))
    return inner, rates


def steps(optimizer, model, target=1, before_step=lambda: None):
    for x, y in optimizer.batches(pull_to(target)):
        optimizer.zero_grad()
        half_square(model(x), y).backward()
        before_step()
        optimizer.step()
        yield optimizer.round


def set_lr(optimizer, lr):
    optimizer.param_groups[0]["lr"] = lr


@pytest.mark.parametrize(("route", "made"), [({}, "before"), *((r, "inside") for r in ROUTES)])
def test_the_default_decay_gives_way_to_a_scheduler(fleet, route, made):
    def node(index):
        model = Point()
        inner, rates = watched(model)
        scheduler = made == "before" and lr_scheduler.ExponentialLR(inner, 0.9)
        with fleet.join(index, model, inner) as optimizer:
            scheduler = scheduler or lr_scheduler.ExponentialLR(optimizer, 0.9)
            for _ in steps(optimizer, model, index):
                scheduler.step()
        return rates

    fleet.start(2, ROUNDS, route)
    count = ROUNDS * route.get("training.local-steps", 1)
    assert fleet.run(node) == [pytest.approx([0.1 * 0.9**n for n in range(count)])] * 2


@pytest.mark.parametrize(
    ("route", "schedule", "by_hand", "last_rates"),
    [
        *((route, "auto", True, [0.1, 0.1, 0.01]) for route in ROUTES[:2]),
        ({}, "auto", False, [0.1 / 2, 0.1 / 3, 0.1 / 6]),
        ({}, "decay", True, [0.1 / 2, 0.1 / 3, 0.01 / 6]),
    ],
)
def test_and_to_a_loop_that_sets_the_rate_unless_it_was_asked_for(
    fleet, route, schedule, by_hand, last_rates
):
    def node(index):
        model = Point()
        inner, rates = watched(model)
        with fleet.join(index, model, inner) as optimizer:
            for done in steps(optimizer, model, index):
                if by_hand:
                    set_lr(optimizer, 0.1 if done < ROUNDS - 1 else 0.01)
        return rates[-3:]

    fleet.start(2, ROUNDS, route | {"training.schedule": schedule})
    assert fleet.run(node) == [pytest.approx(last_rates)] * 2


def test_local_steps_under_a_scheduler_still_reach_the_optimum(fleet):
    def node(index):
        model, steepness = Point(), [0.2, 2][index]
        with fleet.join(index, model, optim.SGD(model.parameters(), 0.1)) as optimizer:
            scheduler = lr_scheduler.LinearLR(optimizer, 0.1)
            for _ in steps(optimizer, model, 11 * index, lambda: model.x.grad.mul_(steepness)):
                scheduler.step()
        return model.x.tolist()

    fleet.start(2, 50, {"training.local-steps": 5})
    assert fleet.run(node) == [pytest.approx([10] * 8, abs=0.02)] * 2


def two_groups(model):
    return optim.Adam([{"params": [model.bias], "lr": 0.01}, {"params": [model.weight]}])


def beside(fleet, first, second, **options):
    """What two nodes with those optimizers held in their last round, or why they were refused."""

    def node(index):
        model = torch.nn.Linear(1, 8)
        inner = (second if index else first)(model)
        try:
            with fleet.join(index, model, inner, **options if index else {}) as optimizer:
                train(optimizer, model, pull_to(9), until=3)
                held = model.weight.tolist(), model.bias.tolist()
                train(optimizer, model, pull_to(9))
        except ConfigError as error:
            return str(error)
        return held

    fleet.start(2, 4, {"fleet.min-nodes": 1})
    return fleet.run(node)


def adam(*args, **kwargs):
    return lambda model: optim.Adam(model.parameters(), *args, **kwargs)


@pytest.mark.parametrize(
    ("second", "options", "told"),
    [
        (adam(0.002), {}, "this node's lr is 0.002, and it steps with the fleet's 0.001"),
        (adam(betas=(0.5, 0.9), weight_decay=1), {}, "this node's betas.0 is 0.5"),
        (two_groups, {}, "this node's lr is 0.01"),
        (adam(), {"max_grad_norm": 1e-9}, ""),
        (adam(torch.tensor(2.0**-10), foreach=False), {}, ""),
    ],
    ids=["lr", "betas", "finer-groups", "clipping", "tensor"],
)
def test_the_first_nodes_settings_hold_for_all(fleet, caplog, second, options, told):
    first, second = beside(fleet, adam(), second, **options)
    torch.testing.assert_close(first, second, rtol=0, atol=1e-7)
    assert told in caplog.text and caplog.text.count("steps with the fleet's") == bool(told)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (adam(), lambda m: optim.SGD(m.parameters()), "optimizer is SGD, and the fleet's is Adam"),
        (adam(), adam(maximize=True), "optimizer is Adam maximize, and the fleet's is Adam."),
        (two_groups, adam(), "all nodes need the same parameter groups"),
    ],
    ids=["kind", "switch", "coarser-groups"],
)
def test_a_node_that_cannot_take_the_fleets_step_is_refused(fleet, first, second, message):
    held, refusal = beside(fleet, first, second)
    assert not isinstance(held, str) and message in refusal


def test_very_many_groups_fit_unless_their_settings_all_differ(fleet):
    def run(rate):
        model = torch.nn.ModuleList(Point(1) for _ in range(600))
        groups = [{"params": [part.x], "lr": rate(n)} for n, part in enumerate(model)]
        fleet.start(1, 1, EXACT)
        with fleet.join(0, model, optim.AdamW(groups)) as optimizer:
            train(optimizer, model[1], pull_to(1, 1))
        return model[1].x.item()

    assert run(lambda n: 0.1 * (1 + n % 2)) == pytest.approx(0.2)
    with pytest.raises(ConfigError, match="Use fewer groups"):
        run(lambda n: 1 / (1 + n))


def test_settings_travel_only_when_they_change(fleet, deltas):
    def node(index):
        model = Point()
        with fleet.join(index, model, optim.AdamW(model.parameters(), 0.1)) as optimizer:
            for done in steps(optimizer, model, index):
                set_lr(optimizer, 0.1 if done < 6 else 0.05)

    fleet.start(2, ROUNDS)
    fleet.run(node)
    later = [(d.round, d.proposal.changes) for d in deltas if d.proposal.changes and d.round > 1]
    assert later == [(2, {"own_schedule": 1})] * 2 + [(7, {"0.lr": 0.05})] * 2
    assert not any(delta.proposal.idle or delta.proposal.behind for delta in deltas)


def test_a_late_node_keeps_the_fleets_model_when_the_loop_changes_settings(fleet):
    reached = [0, 0, 0]

    def node(index):
        model, held = Point(), {}
        with fleet.join(index, model, optim.AdamW(model.parameters(), 0.02)) as optimizer:
            for count, done in enumerate(steps(optimizer, model, index + 1), 1):
                held[done], reached[index] = model.x.tolist(), done
                if index == 0 and done >= 20 and max(reached) < 30:
                    eventually(lambda: max(reached) >= 30)
                fading = 0.97**count
                optimizer.param_groups[0].update(lr=0.02 * 0.97**done, weight_decay=fading)
        return held

    fleet.start(3, 60, {"fleet.pace": "typical"})
    late, steady, _ = fleet.run(node)
    assert len(late) < 55
    assert all(late[round_] == steady[round_] for round_ in late.keys() & steady.keys())


def test_a_node_that_restarts_with_its_counter_at_zero_takes_the_fleets_rate(fleet):
    def node(index):
        taken = []
        for until in (5, None) if index == 0 else (None,):
            model = Point()
            inner, rates = watched(model)
            with fleet.join(index, model, inner) as optimizer:
                for count, done in enumerate(steps(optimizer, model, index), 1):
                    set_lr(optimizer, 0.1 / 2**count)
                    if done == until:
                        break
            taken += rates
        return taken

    fleet.start(2, ROUNDS, {"fleet.min-nodes": 2})
    assert fleet.run(node) == [[0.1 / 2**n for n in range(ROUNDS)]] * 2


@pytest.mark.parametrize(("lr_at_restart", "rate"), [(0.1, 0.05), (0.3, 0.3)])
def test_a_rate_that_the_loop_has_lowered_outlasts_a_restart_of_the_same_script(
    fleet, lr_at_restart, rate
):
    fleet.start(1, ROUNDS, {"fleet.topology": "ring"})
    for lr, until in ((0.1, 8), (lr_at_restart, None)):
        model = Point()
        inner, rates = watched(model, lr=lr)
        with fleet.join(0, model, inner) as optimizer:
            for done in steps(optimizer, model):
                if done == 3:
                    optimizer.param_groups[0]["lr"] /= 2
                if done == until:
                    break
    assert rates == [rate] * (ROUNDS - 8)


def extend(fleet, rounds):
    fleet.deployment.init({"training.rounds": rounds})
    fleet.deployment.apply()


def test_a_restart_with_a_longer_schedule_goes_on_at_the_fleets_step(fleet):
    fleet.start(1, ROUNDS)
    for rounds in (ROUNDS, 30):
        if rounds != ROUNDS:
            extend(fleet, rounds)
        model = Point()
        inner, rates = watched(model)
        with fleet.join(0, model, inner) as optimizer:
            scheduler = lr_scheduler.PolynomialLR(inner, optimizer.rounds)
            for _ in steps(optimizer, model):
                scheduler.step()
    assert rates == pytest.approx([0.1 * (1 - n / 30) for n in range(ROUNDS, 30)])


@pytest.mark.parametrize("route", ROUTES[:2], ids=["mesh", "ring"])
def test_a_schedule_that_reads_the_rounds_follows_an_extension(fleet, caplog, route):
    waiting = threading.Event()

    def node(index):
        model = Point()
        inner, rates = watched(model)
        with fleet.join(index, model, inner) as optimizer:
            scheduler = lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / optimizer.rounds)
            for done in steps(optimizer, model, index):
                scheduler.step()
                if done == 4:
                    waiting.set()
                    eventually(lambda: optimizer.rounds == 30)
        return rates[7:]

    fleet.start(2, ROUNDS, route)
    admin = threading.Thread(target=lambda: waiting.wait(PATIENCE) and extend(fleet, 30))
    admin.start()
    assert fleet.run(node) == [pytest.approx([0.1 * (1 - n / 30) for n in range(7, 30)])] * 2
    admin.join()
    assert "the run now has 30 rounds in place of 12" in caplog.text


def test_a_clip_in_the_loop_clips_the_nodes_own_gradient(fleet):
    def node(index):
        model = Point()
        with fleet.join(index, model, optim.SGD(model.parameters(), 1)) as optimizer:
            list(steps(optimizer, model, 9 * index, lambda: clip_grad_norm_(model.x, 1.0)))
        return model.x.tolist()

    fleet.start(2, 1, EXACT)
    assert fleet.run(node) == [pytest.approx([8**-0.5 / 2] * 8)] * 2
