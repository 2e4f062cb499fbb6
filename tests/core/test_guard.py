"""The guard, at the sender and at the receivers."""

import tracemalloc
from itertools import count

import numpy as np
import pytest

from beer_flwr.core.layout import Layout
from beer_flwr.core.step import guard as guards
from beer_flwr.core.step.guard import Guard, Standing, size_of
from beer_flwr.core.step.settings import MESH, Training
from beer_flwr.fleet.config import load_fleet
from beer_flwr.wire.parcels import decode_size, encode_size
from tests.support.lockstep import recipe_for, run_in_lockstep
from tests.support.quadratic import point

SIZE = 600
POINTS = np.array([point(index, SIZE) for index in range(8)])
on_both = pytest.mark.parametrize("topology", ["auto", "regular:4"])


def train(topology, gradient, **training):
    values = {"fleet.nodes": 8, "fleet.topology": topology}
    values |= {f"training.{key}": value for key, value in training.items()}
    fleet = load_fleet(None, [f"{key}={value}" for key, value in values.items()])
    return run_in_lockstep(fleet.topology, fleet.training, np.zeros(SIZE), gradient)[1]


def distance(x, optimum):
    return np.linalg.norm(x - optimum) / np.linalg.norm(optimum)


def guarded(nodes=8, layout=None, **training):
    topology = load_fleet(None, [f"fleet.nodes={nodes}"]).topology
    return recipe_for(Training(algorithm=MESH, **training), topology, layout or Layout.flat(SIZE))


@on_both
def test_it_changes_no_bit_among_nodes_that_are_alike(topology):
    on, off = (train(topology, lambda i, x: x - POINTS[i], rounds=30, guard=g) for g in (3, 0))
    assert on.tobytes() == off.tobytes()


@on_both
@pytest.mark.parametrize("far", [10, 1000])
def test_it_does_not_move_the_optimum_however_far_one_node_lies(topology, far):
    points = POINTS * np.array([far] + [1] * 7, np.float32)[:, None]
    x = train(topology, lambda i, x: x - points[i], rounds=400)
    assert distance(x, points.mean(axis=0)) < 1e-3


@on_both
def test_a_noisy_node_ruins_the_model_only_without_it(topology):
    rng = np.random.default_rng(0)

    def gradient(index, x):
        return x - POINTS[index] if index else 255 * rng.standard_normal(SIZE)

    others = POINTS[1:].mean(axis=0)
    assert distance(train(topology, gradient, rounds=150), others) < 0.05
    assert distance(train(topology, gradient, rounds=150, guard=0), others) > 3


@on_both
def test_nobody_is_set_aside_when_all_updates_grow_at_once(topology):
    """As after a warm restart of the learning rate."""
    rng, calls = np.random.default_rng(0), count()

    def gradient(index, x):
        scale = 1e-4 if next(calls) < 8 * 5 else 1
        return scale * (x - POINTS[index] + rng.standard_normal(SIZE))

    x = train(topology, gradient, rounds=40, local_steps=2)
    assert distance(x, POINTS.mean(axis=0)) < 0.5


def test_the_leaves_of_a_star_are_not_judged_by_a_hub_with_a_small_gradient_alone():
    rng = np.random.default_rng(0)

    def gradient(index, x):
        return (x - POINTS[index] + rng.standard_normal(SIZE)) * (1 if index else 1e-3)

    assert distance(train("star", gradient, rounds=200), POINTS[1:].mean(axis=0)) < 0.3


def test_a_node_is_set_aside_only_if_it_lasts_and_is_back_once_it_is_mended():
    guard, rng, standings = Guard(guarded()), np.random.default_rng(0), []
    for round_, scale in enumerate([1] * 3 + [100] * 5 + [1] * 10 + [100] * 30 + [1] * 10, 1):
        gradient = scale * rng.standard_normal(SIZE, np.float32)
        guard(gradient, np.array([SIZE**0.5]), round_)
        assert size_of(gradient) < 7 * SIZE**0.5
        standings.append(guard.standings.get(0, Standing.NORMAL))
    normal, clipped, aside = ([standing] for standing in Standing)
    assert standings == normal * 3 + clipped * 5 + normal * 10 + clipped * 19 + aside * 20 + normal


def test_two_nodes_have_no_guard():
    assert (guarded(2).guard, guarded(3).guard) == (0, 3)


def test_a_size_survives_the_wire():
    for value in (0, 1e-20, 0.3, 1, 255, 3e38):
        size = size_of(np.float32([value]))
        assert decode_size(encode_size(size)) == size <= 1.13 * value


@pytest.mark.parametrize("value", [2.7e-23, 1e-24, 1e-35])
def test_the_size_of_a_vector_whose_squares_underflow_is_its_norm(value):
    assert 10 * value <= size_of(np.full(100, value, np.float32)) <= 1.125 * 10 * value


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("size", [1, 1000, 200_001])
def test_a_distance_is_the_size_of_the_difference(size, scale):
    first, second = np.random.default_rng(size).normal(0, scale, (2, size)).astype(np.float32)
    assert guards.distance(first, second) == size_of(first - second)


def test_clipping_takes_no_memory_beyond_the_two_gradients_that_it_remembers():
    size, guard = 1 << 20, Guard(guarded())
    gradients = np.ones((6, size), np.float32) * np.arange(10, 16, dtype=np.float32)[:, None]
    tracemalloc.start()
    for round_, gradient in enumerate(gradients, 1):
        guard(gradient, np.array([size**0.5]), round_)
        assert guard.watches
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 4 * size < peak < 2.2 * 4 * size
