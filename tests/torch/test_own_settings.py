"""A script trains with its own schedule and clipping, and the nodes of a mesh all step alike."""

import inspect
import threading

import pytest
import torch
from torch import optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler

from beer_flwr.errors import ConfigError
from beer_flwr.torch.clipping import ClipWatch
from beer_flwr.torch.detours import detour
from tests.support.processes import PATIENCE, eventually
from tests.torch.support import EXACT, Point, assert_same, half_square, pull_to, train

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


def two_groups(model, first):
    others = [p for p in model.parameters() if p is not first]
    return optim.Adam([{"params": [first], "lr": 0.01}, {"params": others}])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda m: optim.SGD(m.parameters()), {}, "optimizer is SGD, and the fleet's is Adam"),
        (lambda m: optim.Adam(m.parameters(), 0.002), {}, "lr is 0.002, and the fleet's is 0.001"),
        (lambda m: optim.Adam(m.parameters(), betas=(0.9, 0.99)), {}, "betas is 0.9, 0.99, and"),
        (lambda m: two_groups(m, m.bias), {}, "this node's grouping is"),
        (lambda m: optim.Adam(m.parameters(), maximize=True), {}, "variant is maximize, and"),
        (lambda m: optim.Adam(m.parameters()), {"max_grad_norm": 1}, "max_grad_norm is 1, and"),
        (lambda m: optim.Adam(m.parameters(), torch.tensor(0.001), foreach=False), {}, None),
    ],
    ids=["kind", "lr", "betas", "groups", "switch", "clipping", "the-same"],
)
def test_nodes_that_start_together_with_equal_models_are_compared(fleet, make, options, message):
    def node(index):
        model = torch.nn.Linear(1, 8)
        for p in model.parameters():
            p.data.zero_()
        inner = make(model) if index else optim.Adam(model.parameters())
        try:
            with fleet.join(index, model, inner, **options if index else {}) as optimizer:
                train(optimizer, model, pull_to(1))
        except ConfigError as error:
            return str(error)

    fleet.start(2, 3, {"fleet.min-nodes": 1})
    first, second = fleet.run(node)
    assert first is None and (message in second if message else second is None)


def test_nodes_whose_schedulers_differ_take_the_median_rate_and_say_so(fleet, caplog):
    def node(index):
        model = Point()
        inner, rates = watched(model)
        with fleet.join(index, model, inner) as optimizer:
            scheduler = lr_scheduler.ExponentialLR(optimizer, [0.9, 2, 0.8][index])
            for _ in steps(optimizer, model, index):
                scheduler.step()
        return rates

    fleet.start(3, ROUNDS)
    assert fleet.run(node) == [pytest.approx([0.1 * 0.9**n for n in range(ROUNDS)])] * 3
    assert caplog.text.count("takes the fleet's") == 2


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


def cosine(optimizer, length):
    return lr_scheduler.CosineAnnealingLR(optimizer, length)


def warm_then_cosine(optimizer, length):
    parts = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), cosine(optimizer, length - 3)
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def hugging_face(optimizer, length):
    optimization = pytest.importorskip("transformers.optimization")
    return optimization.get_linear_schedule_with_warmup(optimizer, 3, length)


def planned_rates(make, length, count):
    inner, rates = watched(Point())
    scheduler = make(inner, length)
    for _ in range(count):
        inner.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    "make",
    [
        warm_then_cosine,
        lambda o, n: lr_scheduler.OneCycleLR(o, 0.1, total_steps=n + 1, three_phase=True),
        lambda o, n: lr_scheduler.PolynomialLR(o, n),
        lambda o, n: lr_scheduler.StepLR(o, ROUNDS),
        hugging_face,
    ],
    ids=["sequential", "one-cycle", "polynomial", "no-length", "hugging-face"],
)
def test_a_scheduler_with_the_runs_old_length_gets_the_new_one(fleet, make):
    fleet.start(1, ROUNDS)
    for rounds in (ROUNDS, 30):
        if rounds != ROUNDS:
            fleet.deployment.init({"training.rounds": rounds})
            fleet.deployment.apply()
        model = Point()
        inner, rates = watched(model)
        with fleet.join(0, model, inner) as optimizer:
            scheduler = make(inner, ROUNDS)
            for _ in steps(optimizer, model):
                scheduler.step()
    assert rates == pytest.approx(planned_rates(make, 30, 30)[ROUNDS:])


@pytest.mark.parametrize("route", ROUTES, ids=["mesh", "ring", "local-steps"])
def test_a_scheduler_follows_the_extension_of_a_live_run(fleet, route):
    per_round, waiting = route.get("training.local-steps", 1), threading.Event()

    def extend():
        assert waiting.wait(PATIENCE)
        fleet.deployment.init({"training.rounds": 30})
        fleet.deployment.apply()

    def node(index):
        model = Point()
        inner, rates = watched(model)
        with fleet.join(index, model, inner) as optimizer:
            scheduler = cosine(optimizer, optimizer.rounds * per_round)
            for done in steps(optimizer, model, index):
                scheduler.step()
                if done == 4:
                    waiting.set()
                    eventually(lambda: optimizer.rounds == 30)
        return rates[7 * per_round :]

    fleet.start(2, ROUNDS, route)
    admin = threading.Thread(target=extend)
    admin.start()
    expected = planned_rates(cosine, 30 * per_round, 30 * per_round)[7 * per_round :]
    assert fleet.run(node) == [pytest.approx(expected)] * 2
    admin.join()


CLIPS = {
    "norm": lambda m: clip_grad_norm_(m.parameters(), 1.0),
    "both": lambda m: (clip_grad_value_([m.x], 0.9), clip_grad_norm_(m.x, 3.0, norm_type=1)),
}
if hasattr(torch.nn.utils, "clip_grads_with_norm_"):
    CLIPS["two calls"] = lambda m: torch.nn.utils.clip_grads_with_norm_(
        m.parameters(), 1.0, torch.nn.utils.get_total_norm([m.x.grad])
    )


@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
def test_clipping_in_the_loop_clips_the_mean_gradient_as_under_ddp(fleet, clip):
    targets, expected = [0, 0, 9], Point()
    plain = optim.SGD(expected.parameters(), 0.5)
    for _ in range(ROUNDS):
        plain.zero_grad()
        sum(half_square(expected.x, target) / 3 for target in targets).backward()
        clip(expected)
        plain.step()

    def node(index):
        model = Point()
        with fleet.join(index, model, optim.SGD(model.parameters(), 0.5)) as optimizer:
            list(steps(optimizer, model, targets[index], lambda: clip(model)))
        return model

    fleet.start(3, ROUNDS, EXACT | {"training.guard": 0})
    for model in fleet.run(node):
        assert_same(model, expected, tolerance=1e-5)


@pytest.mark.parametrize("topology", ["complete", "ring"])
def test_clipping_in_the_loop_leaves_the_optimum_where_it_is(fleet, topology):
    def node(index):
        model = Point()
        with fleet.join(index, model, optim.SGD(model.parameters(), 0.2)) as optimizer:
            list(steps(optimizer, model, [0, 1, 5][index], lambda: CLIPS["norm"](model)))
        return model.x.tolist()

    fleet.start(3, 150, {"fleet.topology": topology})
    assert fleet.run(node) == [pytest.approx([2] * 8, abs=0.02)] * 3


def test_a_gradient_that_gets_noise_after_its_clipping_is_sent_as_it_is(fleet):
    def clip_and_add(model):
        CLIPS["norm"](model)
        model.x.grad.data += torch.arange(8) / 100

    def node(index):
        model = Point()
        with fleet.join(index, model, optim.SGD(model.parameters(), 1)) as optimizer:
            list(steps(optimizer, model, 9 * index, lambda: clip_and_add(model)))
        return model.x.detach()

    fleet.start(2, 1, EXACT)
    torch.testing.assert_close(fleet.run(node)[0], 8**-0.5 / 2 - torch.arange(8) / 100)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an old torch cannot compile its own clip")
def test_clipping_can_still_be_compiled_whole_after_a_watch():
    model = Point()
    with ClipWatch([model.x]).watching():
        model.x.grad = torch.ones(8)
    torch.compile(lambda: clip_grad_norm_([model.x], 1.0), backend="eager", fullgraph=True)()
    assert model.x.grad.norm() == pytest.approx(1, abs=1e-5)


def test_a_detour_needs_no_decorator_and_keeps_the_signature():
    def scaled(value, factor=2, *, offset=1):
        return value * factor + offset

    signature = inspect.signature(scaled)
    detour(scaled, lambda original, *args, **kwargs: -original(*args, **kwargs))
    assert (scaled(3), scaled(3, factor=4, offset=0)) == (-7, -12)
    assert inspect.signature(scaled) == signature
