from collections import Counter

import pytest

from tests.protocol.schedules import FAULTS, run_schedule

COMPARED = ["flows compared", "mesh rounds", "mean"]


@pytest.mark.parametrize("first", [0, 150])
def test_fleets_come_through_random_faults(first):
    seen = sum(map(run_schedule, range(first, first + 150)), Counter())
    # The schedules are worth something only if they reach these states.
    for event in [*FAULTS, "gap", "duplicate", "dense model", "dense snapshot", *COMPARED]:
        assert seen[event], event


def test_a_seed_replays_its_schedule():
    assert run_schedule(1) == run_schedule(1)


def test_a_node_returns_to_the_live_epoch_after_a_lagging_relay_showed_it_a_dead_one():
    assert run_schedule(5526)["lost state"]
