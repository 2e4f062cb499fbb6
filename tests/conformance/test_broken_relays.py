"""Each fault of broken_relay.py is caught by the case meant for it."""

from tests.conformance import broken_relay
from tests.conformance.support import assert_all_caught

CAUGHT_BY = {
    "trusts_a_claimed_name": ("claimed-name", "seen:     a Welcome"),
    "ignores_fingerprints": ("certificate-off-the-roster", "seen:     a Welcome"),
    "takes_a_node_for_the_admin": ("status", "Status to end with PERMISSION_DENIED"),
    "lets_a_second_process_take_over": ("duplicate-process", "the stream of a to stay open"),
    "speaks_any_version": ("versions", "seen:     a Welcome"),
    "forwards_to_a_non_neighbour": ("non-neighbour", "no chunk for c"),
    "delivers_twice": ("forwards-along-links", "seen:     links:"),
    "forwards_any_size": ("parcels-that-do-not-fit-the-model", "no chunk for z"),
    "forwards_a_gap": ("chunks-that-break-their-parcel", "no chunk for z"),
    "rounds_weights": ("forwards-along-links", "the weight 0.25"),
    "takes_a_late_report_for_a_stall": ("late-report-is-no-stall", "the View of a to keep"),
    "batches_for_everyone": ("batches", "rule S13"),
    "ignores_the_era_of_a_report": ("ends-when-all-have-finished", "ended=false"),
    "leaves_a_member_out_of_the_tree": ("eras-and-the-tree", "rule K18"),
    "takes_the_first_nodes_preferences": ("preferences-elect-the-recipe", "a Recipe with lr=0.25"),
    "passes_on_a_missing_serial": ("fills-in-links-and-serial", "rule R2"),
    "sends_large_frames_to_everyone": ("small-frames", "rule S1"),
    "turns_an_early_certificate_away": ("certificate-of-a-later-plan", "CODE_IDENTITY"),
    "takes_any_credentials": ("credentials", "expected: a Refusal with CODE_IDENTITY for a"),
    "introduces_only_under_the_first_plan": ("introductions", "rule U3"),
    "sends_only_the_first_plan": ("introductions", "rule U1"),
    "adopts_an_older_plan": ("newer-plan-from-a-node", "rule U4"),
    "checks_no_signature_of_a_plan": ("unsigned-plans", "has not signed"),
    "goes_on_under_a_lost_plan": ("charter-of-a-lost-plan", "paused=true"),
    "reschedules_on_any_report": ("schedule-changes", "paused=true"),
    "reopens_a_run_for_any_change": ("more-rounds-after-the-end", "ended=true"),
    "obeys_a_former_coordinator": ("promotion", "seen: "),
    "keeps_the_epoch_when_promoted": ("promotion", "step:     expect-view a b c revision=6"),
    "lets_any_node_write": ("log-takes-only-the-leaders-entries", "entries for d"),
    "checks_no_signature_of_an_entry": ("log-takes-only-the-leaders-entries", "a Refusal"),
    "forgets_its_log": ("log-survives-a-power-cut", "advice=SNAPSHOT ticket=8"),
    "admits_a_node_that_is_behind": ("mesh-admits-those-that-have-caught-up", "member=true"),
    "lets_any_node_aggregate": ("mesh-who-may-aggregate", "leads=true"),
}


def test_each_broken_relay_is_caught():
    assert CAUGHT_BY.keys() == broken_relay.replaces.faults.keys()
    assert_all_caught(
        {
            fault: ([broken_relay.__file__, fault], f"relay/{case}", symptom)
            for fault, (case, symptom) in CAUGHT_BY.items()
        }
    )
