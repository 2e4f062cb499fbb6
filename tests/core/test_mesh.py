"""The mesh's members and their aggregator, whoever comes and goes, and whatever a member sends."""

from dataclasses import replace

import numpy as np
import pytest

from beer_flwr.core.compressors.lowrank.budgets import budgets_of
from beer_flwr.core.layout import Layout, Model, Role, Tensor
from beer_flwr.core.random import node_seed
from beer_flwr.core.step.aggregation import Aggregator
from beer_flwr.core.step.decision import Proposal
from beer_flwr.core.step.mesh import FADE_ROUNDS
from beer_flwr.core.step.settings import MESH, Training
from beer_flwr.core.step.stages import sgd
from beer_flwr.core.step.state import Delta
from beer_flwr.core.topology import named_topology
from beer_flwr.errors import PayloadError
from tests.support.lockstep import NOTHING, Mesh, recipe_for
from tests.support.quadratic import point

LAYOUT = Layout.of([Tensor("x", (32, 24))])
POINTS = np.array([point(index, LAYOUT.size()) for index in range(6)])
in_short_and_long_rounds = pytest.mark.parametrize("app", [False, True], ids=["short", "long"])


def mesh_of(nodes, app=False, layout=LAYOUT, **training):
    """With the shares of a large model."""
    compressor = "lowrank:15-30%" if app else "lowrank:30%"
    settings = {"compressor": compressor, "lr": 0.9 if app else 0.3, "schedule": "constant"}
    training = Training(MESH, **settings | training)
    recipe = recipe_for(training, named_topology("complete", nodes), layout, app=app)
    buffers = np.ones(layout.size(Role.BUFFER), np.float32)
    return Mesh(recipe, layout, Model(np.zeros(layout.size(), np.float32), buffers, {}), nodes)


def pull(index, x):
    return x - POINTS[index]


def distance(x, nodes):
    optimum = POINTS[:nodes].mean(axis=0)
    return np.linalg.norm(x - optimum) / np.linalg.norm(optimum)


def all_deltas(mesh, gradient=pull):
    return {index: mesh.publish(index, gradient) for index in range(len(mesh.members))}


def decoded(mesh, *payloads):
    total = np.empty_like(mesh.common.G)
    mesh.common.codec.sum_all(total, payloads, [1] * len(payloads))
    return total


def assert_estimates_add_up(mesh):
    backlog = 0 if mesh.aggregator.E is None else mesh.aggregator.E
    estimates = sum(member.g for member in mesh.members) - mesh.common.recipe.beta * backlog
    np.testing.assert_allclose(mesh.common.G, estimates, atol=1e-4)


@in_short_and_long_rounds
def test_with_a_fifth_away_at_any_time_all_reach_everyones_optimum(app):
    mesh = mesh_of(5, app, rounds=280)
    assert distance(mesh.run(pull, lambda index, round_: round_ // 8 % 5 == index), 5) < 1e-2
    assert not mesh.common.fades
    assert_estimates_add_up(mesh)


def test_with_one_class_a_member_and_a_fifth_away_the_accuracy_is_as_undisturbed():
    rng = np.random.default_rng(0)
    examples = rng.normal(size=(5, 400, 160)) + 0.17 * rng.normal(size=(5, 1, 160))

    def gradient(index, x):
        odds = np.exp(examples[index] @ x.reshape(5, -1).T)
        errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(5)[index]
        return (errors.T @ examples[index]).ravel() / 400

    def accuracy(is_away):
        x = mesh_of(5, layout=Layout.of([Tensor("x", (5, 160))]), rounds=100).run(gradient, is_away)
        return np.mean(np.arange(5) == (examples @ x.reshape(5, -1).T).argmax(axis=2).T)

    undisturbed = accuracy(lambda index, round_: False)
    assert accuracy(lambda index, round_: round_ // 8 % 5 == index) > undisturbed - 0.015 > 0.8


@in_short_and_long_rounds
def test_a_member_that_is_ten_times_slower_gets_its_full_say(app):
    assert distance(mesh_of(4, app, rounds=400).run(pull, slowness={3: 10}), 4) < 1e-2


@in_short_and_long_rounds
def test_a_member_that_leaves_for_good_fades_out(app):
    mesh = mesh_of(4, app, rounds=400)
    x = mesh.run(pull, lambda index, round_: index == 3 and round_ > 50)
    assert distance(x, 3) < 1e-2
    assert mesh.common.fades == FADE_ROUNDS + 1
    assert_estimates_add_up(mesh)


@in_short_and_long_rounds
def test_two_short_shifts_that_never_meet_reach_everyones_optimum(app):
    mesh = mesh_of(4, app, rounds=500)
    assert distance(mesh.run(pull, lambda index, n: n // 10 % 2 == index % 2), 4) < 1e-2


def test_two_long_shifts_stay_between_their_own_optima():
    """A shift that outlasts `1 / beta` by far cancels the other's estimates with its own."""
    mesh, optimum = mesh_of(4, rounds=300), POINTS[:4].mean(axis=0)
    x = mesh.run(pull, lambda index, n: n // 50 % 2 == index % 2)
    assert np.linalg.norm(x - optimum) < np.linalg.norm(POINTS[:4:2].mean(axis=0) - optimum)


def test_a_member_that_stops_counting_fades_out_without_the_coordinator():
    mesh = mesh_of(4, rounds=300)
    for round_ in range(300):
        mesh.take({i: mesh.publish(i, pull, i < 3 or round_ < 50) for i in range(4)})
    assert distance(mesh.common.model.x, 3) < 1e-2
    assert mesh.common.fades == FADE_ROUNDS


def test_the_estimate_of_a_giant_that_leaves_does_not_throw_the_others_off():
    mesh = mesh_of(4, app=True, compressor="none")
    for _ in range(5):
        deltas = {i: mesh.publish(i, lambda *_: POINTS[0], 1 if i else 500) for i in range(4)}
        mesh.take(deltas)
    before = mesh.common.model.x.copy()
    mesh.take({i: mesh.publish(i, lambda *_: POINTS[0]) for i in (1, 2, 3)})
    assert np.linalg.norm(mesh.common.model.x - before) < 2 * np.linalg.norm(POINTS[0])


def test_the_estimates_still_add_up_when_a_sum_is_lost_with_its_aggregators_role():
    mesh = mesh_of(5)
    for _ in range(10):
        mesh.take(all_deltas(mesh))
    lost, _ = mesh.aggregator.sum(11, all_deltas(mesh), 0)
    mesh.aggregator.take_back(lost)
    assert_estimates_add_up(mesh)
    mesh.members[0].take_over(mesh.aggregator.E)
    mesh.aggregator = Aggregator(mesh.common.recipe, LAYOUT, node_seed(0, 1))
    assert_estimates_add_up(mesh)


@pytest.mark.parametrize(("nodes", "payloads"), [(1, 1), (2, 2), (6, 1)])
def test_the_payloads_of_one_or_two_members_are_not_compressed_again(nodes, payloads):
    mesh = mesh_of(nodes)
    deltas = all_deltas(mesh)
    total, _ = mesh.take(deltas)
    assert len(total.payloads) == payloads and (mesh.aggregator.E is None) == (nodes < 3)
    assert sum(each.size for each in total.payloads) <= sum(d.q.size for d in deltas.values())


def test_a_run_that_release_0_3_0_began_sums_as_a_new_one_does():
    new, old = mesh_of(5, rounds=5), mesh_of(5, rounds=5)
    recipe = replace(old.common.recipe, sum_compressor="", sum_kappa=0)
    old.aggregator = Aggregator(recipe, LAYOUT, node_seed(recipe.seed, 0))
    np.testing.assert_array_equal(old.run(pull), new.run(pull))


def test_without_compression_an_aggregator_holds_nothing_back():
    mesh = mesh_of(3, compressor="none")
    total, _ = mesh.take(all_deltas(mesh))
    np.testing.assert_allclose(decoded(mesh, *total.payloads), -POINTS[:3].sum(axis=0), atol=1e-6)
    assert len(total.payloads) == 1 and mesh.aggregator.E is None


@pytest.mark.parametrize("pruned", [POINTS[0] > 0, np.arange(768) // 24 % 2 > 0])
def test_pruned_weights_stay_zero_through_the_second_compression(pruned):
    mesh = mesh_of(5, rounds=10)
    x = mesh.run(lambda index, x: pull(index, x) * ~pruned)
    assert mesh.aggregator.E is not None and x[~pruned].any() and not x[pruned].any()


def test_statistics_stay_exact_through_the_second_compression():
    layout = Layout.of([Tensor("weights", (32, 24)), Tensor("variances", (32, 24))])
    mesh, variances = mesh_of(5, True, layout, lr=1), POINTS**4
    mesh.common.model.x[768:] = 1
    mesh.take(all_deltas(mesh, lambda i, x: x - np.concatenate([POINTS[i], variances[i]])))
    assert mesh.aggregator.E[:768].any()
    np.testing.assert_allclose(mesh.common.model.x[768:], variances[:5].mean(axis=0), atol=1e-5)


def test_a_lower_aggregators_sum_is_taken_whole_however_long_it_is():
    mesh = mesh_of(6)
    deltas = all_deltas(mesh, lambda index, x: pull(index, x) * (100 if index < 3 else 1))
    lower = Aggregator(mesh.common.recipe, LAYOUT, node_seed(0, 1))
    below, _ = lower.sum(1, {index: deltas.pop(index) for index in range(3)}, 0)
    total, kept = mesh.aggregator.sum(1, deltas | {0: below}, absent_weight=2)
    assert set(kept.values()) == {1} and total.weight == 8


@pytest.mark.parametrize("declared", [{}, {"size": 0}, {"size": 2.0**100}])
@pytest.mark.parametrize("weight", [1e-30, 1, 1e30])
@pytest.mark.parametrize("scale", [30, 1e6, 1e30])
def test_a_modified_client_moves_the_model_no_further_than_the_guard_allows(
    scale, weight, declared
):
    mesh = mesh_of(3, app=True, compressor="none")
    common, recipe = mesh.common, mesh.common.recipe
    honest = {index: mesh.publish(index, pull) for index in (0, 1)}
    q = common.codec.compress(np.float32(scale) * POINTS[2], node_seed(0, 2), {})
    forged = replace(Delta(1, q, None, NOTHING, weight, honest[0].size), **declared)
    total, _ = mesh.aggregator.sum(1, honest | {2: forged}, 0)
    common.apply(total, sgd(1))
    its_part = common.model.x - POINTS[:2].sum(axis=0) / total.weight
    allowance = 10 if weight > 1 else 1
    assert total.weight <= 1002
    assert np.linalg.norm(its_part) <= recipe.guard * allowance * np.linalg.norm(POINTS[0])


def test_a_modified_client_that_goes_on_is_struck_out_and_forgotten():
    mesh, rng = mesh_of(4, rounds=300), np.random.default_rng(0)
    for round_ in range(1, 301):
        deltas = {index: mesh.publish(index, pull) for index in range(3)}
        q = mesh.common.codec.compress(rng.normal(0, 9, 768).astype("f4"), node_seed(0, 3), {})
        mesh.take(deltas | {3: Delta(round_, q, None, NOTHING)})
    assert distance(mesh.common.model.x, 3) < 1e-2


def test_one_member_cannot_set_the_learning_rate_of_the_others():
    mesh = mesh_of(3)
    deltas = all_deltas(mesh)
    mesh.take(deltas | {0: replace(deltas[0], proposal=Proposal({"lr": 1e9}))})
    assert mesh.common.decision.settings == {}


def test_wild_buffers_are_left_out_of_the_mean():
    mesh = mesh_of(4, layout=Layout.of([Tensor("x", (768,)), Tensor("b", (1,), Role.BUFFER)]))
    deltas, buffers = all_deltas(mesh), np.float32([[1], [2], [3], [255**2]])
    mesh.take({index: replace(delta, buffers=buffers[index]) for index, delta in deltas.items()})
    assert mesh.common.model.buffers.tolist() == [2]


@pytest.mark.parametrize("guard", [0, 3])
def test_a_payload_that_does_not_decode_is_named_and_changes_nothing(guard):
    mesh, twin = mesh_of(5, guard=guard), mesh_of(5, guard=guard)
    deltas = {5: Delta.passing(1)} | all_deltas(mesh)
    invalid = np.full(LAYOUT.size(), np.nan, np.float32).view(np.uint8)
    with pytest.raises(PayloadError) as caught:
        mesh.aggregator.sum(1, deltas | {2: replace(deltas[2], q=invalid)}, 0)
    assert caught.value.index == 3
    ours, theirs = (each.aggregator.sum(1, deltas, 0)[0] for each in (mesh, twin))
    np.testing.assert_equal(ours.payloads, theirs.payloads)


@pytest.mark.parametrize(("weights", "is_budgeted"), [(1000, True), (1, False)])
def test_only_the_fine_tuning_of_a_large_model_has_a_budget(weights, is_budgeted, monkeypatch):
    monkeypatch.setattr("beer_flwr.core.compressors.lowrank.budgets._CHEAP_BITS", 0)
    layout, rng = Layout.of([Tensor("x", (400, 400))]), np.random.default_rng(0)
    mesh = mesh_of(4, app=True, layout=layout, rounds=3, compressor="lowrank:60-90%")
    mesh.common.model.x += weights
    budget = budgets_of(layout)["x"] / 8
    for _ in range(3):  # The last is the flush.
        deltas = all_deltas(mesh, lambda _, x: rng.standard_normal(x.size, np.float32))
        total, _ = mesh.take(deltas)
        assert all((each.q.size < 1.3 * budget) == is_budgeted for each in deltas.values())
        assert (sum(each.size for each in total.payloads) < 2.4 * budget) == is_budgeted
