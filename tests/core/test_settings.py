"""What each `auto` becomes."""

from dataclasses import fields, replace
from itertools import product

import pytest

from beer_flwr.core.layout import Layout
from beer_flwr.core.spectrum import Spectrum
from beer_flwr.core.step.settings import (
    Preferences,
    Training,
    choose_route,
    default_lowrank,
    resolve,
)
from beer_flwr.errors import ConfigError

LAYOUT = Layout.flat(100_000)


def recipe(gap=1.0, preferences=None, **settings):
    training = Training(**{"algorithm": "beer"} | settings)
    return resolve(training, preferences or Preferences(), 5, Spectrum(gap, 1), LAYOUT)


@pytest.mark.parametrize(
    ("settings", "topology", "route"),
    [
        ({}, "auto", ("beer-mesh", "complete")),
        ({}, "complete", ("beer-mesh", "complete")),
        ({}, "ring", ("beer", "ring")),
        ({}, None, ("beer", None)),
        ({"gamma": 0.5}, "auto", ("beer", "regular:4")),
        ({"damping": 0}, "complete", ("beer", "complete")),
        ({"tracker_interval": 2}, "auto", ("beer", "regular:4")),
        ({"algorithm": "choco"}, "auto", ("choco", "regular:4")),
        ({"algorithm": "beer-mesh"}, "auto", ("beer-mesh", "complete")),
        ({"compressor": "lowrank:20%"}, "auto", ("beer-mesh", "complete")),
    ],
)
def test_the_route(settings, topology, route):
    assert choose_route(Training(**settings), topology) == route


@pytest.mark.parametrize(
    ("settings", "advice"),
    [({"algorithm": "beer-mesh"}, "has no graph"), ({"compressor": "lowrank"}, "Use 'sign'")],
)
def test_what_only_the_mesh_can_do_is_refused_on_a_ring(settings, advice):
    with pytest.raises(ConfigError, match=advice):
        choose_route(Training(**settings), "ring")


def test_writing_down_what_an_auto_became_changes_nothing():
    keys = {field.name for field in fields(Training)}
    tasks = [Preferences(), Preferences(0.1, 0.5), Preferences(1, app=True)]
    tasks.append(Preferences(0.1, own_optimizer=True, own_momentum=True))
    for algorithm, steps, preferences in product(["beer", "beer-mesh", "choco"], [1, 50], tasks):
        asked = {"algorithm": algorithm, "local_steps": steps, "preferences": preferences}
        automatic = recipe(0.3, **asked)
        for key, value in automatic.settings().items():
            if key in keys:
                assert recipe(0.3, **asked | {key: value}) == automatic, key


@pytest.mark.parametrize("algorithm", ["beer", "beer-mesh"])
@pytest.mark.parametrize("steps", [1, 50])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_a_tasks_momentum_is_as_good_as_the_files(algorithm, steps, momentum):
    settings = {"algorithm": algorithm, "local_steps": steps}
    preferred = recipe(preferences=Preferences(momentum=momentum), **settings)
    assert preferred == recipe(momentum=momentum, **settings)


def test_an_app_keeps_its_own_schedule_and_weights():
    app = recipe(preferences=Preferences(1, app=True), rounds=10)
    assert (app.decay, app.momentum, app.outer_lr) == (False, 0, 1)
    assert app.mix_after and app.weigh_examples


@pytest.mark.parametrize(
    ("settings", "damping"),
    [
        ({}, 1.4),
        ({"gap": 0.25}, 1),
        ({"gap": 0.01}, 0.7),
        ({"momentum": 0}, 0),
        ({"local_steps": 5}, 0),
        ({"compressor": "topk:3"}, 0),
        ({"momentum": 0, "damping": 1}, 1),
        ({"algorithm": "choco", "damping": 1}, 0),
    ],
)
def test_damping(settings, damping):
    assert recipe(**settings).damping == damping


def test_the_fleet_takes_the_most_common_preferences():
    odd, usual = Preferences(0.5, own_optimizer=True), Preferences(0.1, 0.9)
    assert Preferences.of_fleet([odd, usual, usual]) == replace(usual, own_optimizer=True)
    assert Preferences.of_fleet([odd, usual]) == odd


def test_decay_is_constant_for_half_the_run_and_then_linear():
    assert [recipe(rounds=8).lr_factor(t) for t in range(1, 9)] == [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_an_app_that_samples_or_adds_noise_holds_back_less():
    def of_app(**more):
        return recipe(algorithm="beer-mesh", preferences=Preferences(app=True, **more))

    usual, noisy, resting = of_app(), of_app(noisy=True), of_app(rests=True)
    assert (usual.compressor, noisy.compressor) == ("lowrank:15-30%", "lowrank:70-90%")
    assert (resting.compressor, resting.beta, resting.ahead) == ("lowrank:97%", 0, 0)


@pytest.mark.parametrize(
    ("values", "rounds", "long_rounds", "compressor"),
    [
        (10**6, 20, True, "lowrank:15-30%"),
        (10**6, 5, True, "lowrank:60-90%"),
        (10**6, 3, True, "lowrank:97%"),
        (10**4, 20, True, "lowrank:59-90%"),
        (2048, 20, True, "lowrank:100%"),
        (10**6, 600, False, "lowrank:30%"),
        (10**6, 50, False, "lowrank:60%"),
        (1000, 600, False, "lowrank:59%"),
    ],
)
def test_short_runs_and_small_models_hold_back_less(values, rounds, long_rounds, compressor):
    assert default_lowrank(values, rounds, long_rounds=long_rounds) == compressor


@pytest.mark.parametrize(
    ("compressor", "local_steps", "beta"),
    [
        ("lowrank:90%", 5, 0.1),
        ("lowrank:30%", 5, 0.1),
        ("lowrank:10%", 5, 0.1),
        ("lowrank:4%", 5, 0.04),
        ("lowrank:4%", 1, 0.01),
        ("topk:4%", 5, 0.01),
    ],
)
def test_the_estimate_follows_a_low_share_faster_in_long_rounds(compressor, local_steps, beta):
    chosen = recipe(algorithm="beer-mesh", compressor=compressor, local_steps=local_steps)
    assert chosen.beta == pytest.approx(beta)


@pytest.mark.parametrize(
    ("compressor", "of_sums", "kappa"),
    [
        ("lowrank:15-30%", "lowrank:15-95%", 0.45),
        ("lowrank:60-90%", "lowrank:90-95%", 0.9),
        ("lowrank:50%", "lowrank:82%", 0.82),
        ("lowrank:90-99.5%", "lowrank:97-99.5%", 0.97),
        ("topk:5%", "topk:5%", 1),
    ],
)
def test_a_sum_gets_more_bits_than_a_delta(compressor, of_sums, kappa):
    chosen = recipe(algorithm="beer-mesh", compressor=compressor)
    assert (chosen.sum_compressor, chosen.sum_kappa) == (of_sums, kappa)


def test_ahead_is_as_given_and_changes_nothing_else():
    usual, given = (recipe(algorithm="beer-mesh", local_steps=5, ahead=a) for a in (None, 0.3))
    assert usual.ahead == 0.9 and given == replace(usual, ahead=0.3)


def test_only_a_decay_that_nobody_asked_for_gives_way_to_a_loops_schedule():
    loop = Preferences.of_fleet([Preferences(), Preferences(), Preferences(loop=True)])
    # A run that release 0.2.0 began has preferences without `loop`.
    cases = [(loop, None, 1), (loop, "decay", 0.2), (Preferences(own_optimizer=True), None, 0.2)]
    for preferences, schedule, factor in cases:
        short, long = (recipe(1, preferences, rounds=n, schedule=schedule) for n in (5, 10))
        for run in (long, short.rescheduled(long, 2, stop=False)):
            assert (run.lr_factor(10), run.lr_factor(10, own_schedule=True)) == (0.2, factor)
            assert run.settings()["schedule"] == ("auto" if factor == 1 else "decay")
