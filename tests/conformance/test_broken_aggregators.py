"""Each fault of broken_aggregator.py is caught by the case meant for it."""

from tests.conformance import broken_aggregator
from tests.conformance.support import assert_all_caught

CAUGHT_BY = {
    "drops_its_backlog": ("backlog", "in the sum of round 2"),
    "forgets_the_weight_of_a_late_child": ("late-and-slow-children", "of the weight"),
    "loses_an_unlogged_sum": ("takes-back-a-lost-entry", "of the q of round"),
    "clips_nothing": ("guard", "of the sum of round 3"),
    "sorts_names_by_locale": ("decides-the-round", "seen:     Proposal(changes={'lr': 0.5}"),
    "waits_only_for_half": ("waits-for-every-child", "rule I3"),
    "sums_a_duplicate": ("syncs-and-duplicates", "a Receipt for a serial=1"),
}


def test_each_broken_aggregator_is_caught():
    assert CAUGHT_BY.keys() == broken_aggregator.replaces.faults.keys()
    assert_all_caught(
        {
            fault: ([broken_aggregator.__file__, fault], f"aggregator/{case}", symptom)
            for fault, (case, symptom) in CAUGHT_BY.items()
        }
    )
