"""BeerStrategy on a graph, while replies get lost and nodes fail, restart and arrive."""

import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord

from beer_flwr.errors import DivergedError, TaskError
from beer_flwr.flower import BeerStrategy, wrap
from beer_flwr.flower.graph.messages import OWN
from beer_flwr.flower.wrapping import STATE
from tests.flower import toy
from tests.flower.grid import RING, FaultyGrid, train


def fleet(nodes=4, meddle=None, **app):
    return FaultyGrid(wrap(toy.message_app(**app)), nodes, meddle=meddle)


def at_step(round_, partition, act):
    """Calls `act(call, deliver)` in place of the first delivery of that step."""
    done = []

    def meddle(call, deliver):
        if call.is_step(round_, partition) and not done:
            done.append(True)
            return act(call, deliver)
        return deliver(call)

    return meddle


def error(result, partitions):
    return toy.error(result.arrays, partitions)


def neighbours(positions):
    """Whom each of these positions should hear."""
    return {
        position: {positions[i - 1], positions[(i + 1) % len(positions)]}
        for i, position in enumerate(positions)
    }


def joins(grid):
    return [call.partition for call in grid.calls if call.order.model]


@pytest.mark.parametrize("fault", ["request lost", "reply lost", "delivered twice", "overtaken"])
def test_a_lost_or_late_message_changes_no_bit(fault):
    asked, late = set(), {}

    def meddle(call, deliver):
        if call.order.kind == "evaluate":
            return deliver(call)
        first = (call.node, repr(call.order)) not in asked
        asked.add((call.node, repr(call.order)))
        if fault == "overtaken" and not first:
            reply = deliver(call)
            for old in late.get(call.node, []):
                deliver(old)
            return reply
        if fault == "delivered twice":
            deliver(call)
            return deliver(call)
        if not first:
            return deliver(call)
        late.setdefault(call.node, []).append(call)
        if fault == "reply lost":
            deliver(call)
        return None

    calm, troubled = (
        train(fleet(3, noise=0.1), 5, **RING),
        train(fleet(3, meddle, noise=0.1), 5, **RING),
    )
    np.testing.assert_array_equal(toy.flat(troubled.arrays), toy.flat(calm.arrays))
    assert troubled.train_metrics_clientapp[5]["calls"] == pytest.approx(5)


def test_an_exception_in_the_app_is_tried_again_and_changes_no_bit():
    failed = set()

    def flaky(message, context, call_next):
        key = context.node_id, message.content["config"]["server-round"]
        if key not in failed:
            failed.add(key)
            raise OSError("the disk was busy")
        return call_next(message, context)

    calm, troubled = train(fleet(3), 4, **RING), train(fleet(3, mods=[flaky]), 4, **RING)
    np.testing.assert_array_equal(toy.flat(troubled.arrays), toy.flat(calm.arrays))


def test_a_timed_out_call_that_overwrites_newer_state_makes_its_node_rejoin():
    """In a simulation both calls start from one state, and the later to end is kept."""

    def race(call, deliver):
        before = grid.contexts[call.node]
        reply = deliver(call)
        before.state["toy"]["calls"] += 100  # so that the slow call draws other noise
        grid.contexts[call.node] = before
        deliver(call)
        return reply

    grid = fleet(meddle=at_step(3, 1, race), noise=10.0)
    result = train(grid, 40, fraction_evaluate=0, **RING)
    assert joins(grid) == [0, 1, 2, 3, 1]
    assert error(result, range(4)) < 0.03


def test_a_dead_node_is_left_behind_and_its_gap_is_bridged(caplog):
    grid = fleet(5, at_step(4, 2, lambda call, deliver: grid.kill(2) or deliver(call)))
    result = train(grid, 40, fraction_evaluate=0, **RING)
    assert grid.heard(5) == neighbours([0, 1, 3, 4])
    assert error(result, [0, 1, 3, 4]) < 0.03
    assert "(partition 2): Node Unavailable" in caplog.text


@pytest.mark.parametrize("same_id", [False, True])
def test_a_restarted_node_rejoins_in_its_old_place(same_id):
    def restart(call, deliver):
        grid.kill(2)
        grid.connect(2, call.node if same_id else None)
        return deliver(call)

    grid = fleet(5, at_step(4, 2, restart))
    result = train(grid, 40, fraction_evaluate=0, **RING)
    assert grid.heard(5) == grid.heard(3)
    assert error(result, range(5)) < 0.03
    assert result.train_metrics_clientapp[5]["round"] == pytest.approx(5)


def test_a_node_that_restarts_before_it_is_missed_still_gets_its_place():
    ghosts = []

    def meddle(call, deliver):
        if call.node in ghosts:
            grid.contexts.pop(call.node, None)
        reply = deliver(call)
        if call.is_step(3, 2):
            ghosts.append(call.node)
            grid.connect(2)
        return reply

    grid = fleet(5, meddle)
    train(grid, 6, fraction_evaluate=0, **RING)
    assert grid.heard(6) == grid.heard(3)


@pytest.mark.parametrize("new_id", [2, 99_999])
def test_a_dead_node_that_flower_still_lists_gets_neither_a_place_nor_a_model(new_id):
    ghosts = []

    def meddle(call, deliver):
        if call.is_step(3, 2) and not ghosts:
            ghosts.append(call.node)
            grid.connect(2, new_id)
        return None if call.node in ghosts else deliver(call)

    grid = fleet(5, meddle)
    train(grid, 7, fraction_evaluate=0, **RING)
    assert grid.heard(4) == grid.heard(7) == grid.heard(2)
    assert joins(grid) == [0, 1, 2, 3, 4, 2]


def test_when_every_node_restarts_at_once_the_model_is_not_lost():
    def power_cut(call, deliver):
        for partition in range(4):
            grid.kill(partition)
            grid.connect(partition)
        return deliver(call)

    grid = fleet(meddle=at_step(25, 0, power_cut))
    result = train(grid, 26, fraction_evaluate=0, **RING)
    assert list(result.train_metrics_clientapp) == list(range(1, 27))
    assert error(result, range(4)) < 0.1


def test_a_newcomer_widens_the_fleet():
    grid = fleet(3, at_step(4, 0, lambda call, deliver: grid.connect(3) and deliver(call)))
    result = train(grid, 40, fraction_evaluate=0, **RING)
    assert grid.heard(5) == neighbours(range(4))
    assert error(result, range(4)) < 0.03


def test_a_fleet_grows_from_one_node_to_two():
    grid = fleet(1, at_step(4, 0, lambda call, deliver: grid.connect(1) and deliver(call)))
    result = train(grid, 40, min_available_nodes=1, **RING)
    assert joins(grid) == [0, 1]
    assert grid.heard(5) == {0: {1}, 1: {0}}
    assert error(result, range(2)) < 0.03


@pytest.mark.parametrize("comes", [True, False])
def test_the_start_waits_for_promised_nodes_but_not_for_ever(comes):
    def meddle(call, deliver):
        if comes and call.order.kind == "hello" and len(grid.contexts) == 3:
            grid.connect(3)
        return deliver(call)

    grid = fleet(4, meddle)
    grid.kill(3)
    train(grid, 1, grace=100 if comes else 0.01, **RING)
    assert grid.heard(1) == neighbours(range(4 if comes else 3))


def test_nodes_without_a_partition_id_are_placed_anyhow_but_not_on_an_edge_list():
    def without_ids():
        def halve(message, context, call_next):
            return call_next(message, replace(context, node_config={"partition-id": 0}))

        grid = FaultyGrid(wrap(toy.message_app([halve])), 0)
        for _ in range(3):
            grid.connect(None)
        return grid

    assert error(train(without_ids(), 40, fraction_evaluate=0, **RING), [0]) < 0.03
    with pytest.raises(TaskError, match="each node needs a partition-id of its own"):
        train(without_ids(), 3, topology=[[0, 1], [1, 2]])


def test_an_edge_list_is_never_bridged():
    def meddle(call, deliver):
        if call.is_step(2, 1):
            grid.kill(1)
        if call.is_step(4, 2):
            grid.connect(1)
        return deliver(call)

    grid = fleet(meddle=meddle)
    train(grid, 6, topology=[[0, 1], [1, 2], [2, 3]])
    assert grid.heard(3) == grid.heard(4) == {2: {3}, 3: {2}}
    assert grid.heard(5) == grid.heard(1) == {0: {1}, 1: {0, 2}, 2: {1, 3}, 3: {2}}


def test_a_node_that_always_fails_is_tried_ever_more_rarely():
    def broken(message, context, call_next):
        assert context.node_config["partition-id"] != 1, "no data here"
        return call_next(message, context)

    grid = fleet(mods=[broken])
    result = train(grid, 40, retries=0, fraction_evaluate=0, **RING)
    assert joins(grid).count(1) == 6
    assert error(result, [0, 2, 3]) < 0.03


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"\xff" * 20, lambda _: b""]
)
def test_a_damaged_delta_never_reaches_a_neighbour(damage, caplog):
    def spoil(call, deliver):
        reply = deliver(call)
        parcels = reply.content["beer.arrays"]
        parcels[OWN] = Array("uint8", (1,), "beer.parcel", damage(parcels[OWN].data))
        return reply

    grid = fleet(meddle=at_step(3, 1, spoil))
    train(grid, 5, **RING)
    assert "(partition 1): it sent " in caplog.text
    assert joins(grid) == [0, 1, 2, 3, 1]


def test_a_node_that_fails_at_the_collection_costs_only_precision():
    def meddle(call, deliver):
        return None if call.order.kind == "collect" and call.partition == 0 else deliver(call)

    assert error(train(fleet(meddle=meddle), 40, fraction_evaluate=0, **RING), range(4)) < 0.03


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda w, _: [w[0] * np.nan, w[1]], DivergedError, "Lower the app's learning rate"),
        (lambda w, _: [w[0].T, w[1]], TaskError, r"'0' with shape \(32, 20\), but was given"),
        (lambda w, _: [*w, w[1]], TaskError, "has the unknown array '2'"),
        (lambda w, _: [], TaskError, "has no arrays"),
        (lambda w, _: 1 / 0, TaskError, "no node could train in round 1.*ZeroDivisionError"),
    ],
)
def test_when_no_node_can_train_the_run_fails_with_the_cause(change, kind, message):
    with pytest.raises(kind, match=message):
        train(fleet(2, mods=[toy.changing(change)]), 3, **RING)


def test_a_reply_without_a_count_is_named():
    with pytest.raises(TaskError, match="must have a count under 'samples'"):
        BeerStrategy(weighted_by_key="samples", **RING).start(fleet(2), ArrayRecord(toy.initial()))


def after_random_faults(rng, **settings):
    """The result of 20 rounds, of which 9 are troubled, and what each node then remembers."""

    def meddle(call, deliver):
        if call.order.kind != "step" or call.round > 9:
            return deliver(call)
        luck = rng.random()
        if luck < 0.1 and call.node in grid.contexts:
            grid.kill(call.partition)
            grid.connect(call.partition, rng.choice([None, call.node]))
        reply = deliver(call) if luck < 0.85 else None
        return reply if luck < 0.7 else None

    grid = fleet(6, meddle, noise=0.1)
    result = train(grid, 20, **settings)
    assert len(joins(grid)) > 6
    assert len(grid.heard(20)) == 6
    return result, [pickle.loads(each.state[STATE]["pickle"]) for each in grid.contexts.values()]


@pytest.mark.parametrize("seed", range(4))
def test_after_any_faults_the_flows_sum_to_zero(seed):
    """This is what makes the nodes of a graph track the mean gradient."""
    rng = random.Random(seed)
    _, memories = after_random_faults(rng, topology=rng.choice(["ring", "star", "regular:3"]))
    flows = np.array([link.flow for node in memories for link in node._neighbours.values()])
    assert np.abs(flows).max() > 0.01
    assert not flows.sum(axis=0, dtype=np.float64).round(9).any()
