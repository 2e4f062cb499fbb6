import math

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from beer_flwr.report.prometheus import MAX_LISTED_NODES, MAX_METRIC_NAMES, FleetMetrics
from beer_flwr.wire import beer_pb2 as pb


def fleet(*reports, relay="relay-0", **fields):
    recipe = pb.Recipe(rounds=100, lr=0.5, decay=True, closes=True)
    status = pb.StatusResponse(
        **{"run": "r", "relays": [relay], "coordinator": "relay-0", "recipe": recipe} | fields
    )
    for index, report in enumerate(reports):
        status.nodes.add(name=f"n{index}", member=True, relay=relay, report=pb.Report(**report))
    return status


def scrape(status, metrics=None):
    """Each series, by its name and its labels' values, after a trip through the text format."""
    families = (metrics or FleetMetrics()).read(status)
    registry = CollectorRegistry()
    registry.register(type("Fixed", (), {"collect": lambda _: families})())
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(generate_latest(registry).decode())
        for sample in family.samples
    }


def test_the_values_are_those_of_the_reports():
    at = {"has_round": True, "activity": pb.Report.ACTIVITY_COMPUTING}
    late = pb.Health(slow=True, rounds=10, work=4, epsilon=1.5)
    status = fleet(
        {**at, "round": 75, "loss": 1, "bytes_sent": 300, "health": late, "seconds": 9},
        {**at, "round": 76, "loss": 2, "evaluation": {"round": 70, "metrics": {"acc": 0.7}}},
        {**at, "round": 76, "loss": 1e30, "health": {"aside": True}},
        {"loss": -5, "health": {"epsilon": 2.5}},
        evaluation={"round": 70, "metrics": {"acc": 0.8}},
        best={"round": 50, "metrics": {"acc": 0.9}},
    )
    status.nodes[3].member, status.nodes[3].relay = False, ""
    expected = {
        "beer_run_state training": 1,
        "beer_run_state paused": 0,
        "beer_relay_coordinating": 1,
        "beer_round": 75,
        "beer_planned_rounds": 101,
        "beer_learning_rate": 0.25,
        "beer_members": 3,
        "beer_planned_nodes": 4,
        "beer_nodes computing": 3,
        "beer_nodes absent": 1,
        "beer_training_loss min": 1,
        "beer_training_loss median": 2,
        "beer_work_seconds max": 9,
        "beer_privacy_epsilon max": 2.5,
        "beer_evaluation acc": 0.8,
        "beer_evaluation_round": 70,
        "beer_best_evaluation acc": 0.9,
        "beer_best_evaluation_round": 50,
        "beer_flagged_nodes slow": 1,
        "beer_node_flag set_aside n2": 1,
        "beer_node_work_ratio n0": 0.4,
        "beer_node_sent_bytes_total n0": 300,
        "beer_node_evaluation acc n1": 0.7,
        "beer_node_member n3": 0,
    }
    series = scrape(status)
    assert {key: series.get(key) for key in expected} == expected
    assert "beer_node_training_loss n3" not in series


def test_only_the_coordinator_speaks_for_all_nodes():
    series = scrape(fleet({"loss": 1, "round": 3, "has_round": True}, relay="relay-1"))
    assert (series["beer_relay_coordinating"], series["beer_round"]) == (0, 3)
    assert "beer_node_training_loss n0" in series
    assert not {"beer_training_loss median", "beer_sent_bytes_total"} & series.keys()


def test_the_fleets_counters_rise_across_a_nodes_restart_and_an_absurd_count():
    metrics = FleetMetrics()
    counts = [(900, 500), (1000, 600), (30, 700), (2**64 - 1, 700), (2**64 - 1, 701)]
    totals = [
        scrape(fleet({"bytes_sent": a}, {"bytes_sent": b}), metrics)["beer_sent_bytes_total"]
        for a, b in counts
    ]
    assert totals[:3] == [0, 200, 330] and totals[4] == totals[3] + 1


def test_nodes_cannot_forge_or_multiply_series():
    metrics, seen = FleetMetrics(), {}
    quoted = '!"} 1 beer_members{a="\\'
    for attempt in range(30):
        names = {quoted: 1, "\nbeer_members 99": 1, "a" * 9999: 1, "!nan": math.nan}
        evaluation = {"metrics": names | {f"m{attempt}-{i}": 1 for i in range(200)}}
        report = {"evaluation": evaluation, "loss": math.inf, "seconds": math.nan}
        report["health"] = {"clipped_members": [f"ghost-{attempt}"], "rounds": 1, "work": math.nan}
        seen |= scrape(fleet(report, evaluation=evaluation), metrics)
    assert seen["beer_members"] == 1 and seen[f"beer_evaluation {quoted}"] == 1
    assert sum(key.startswith("beer_evaluation ") for key in seen) < MAX_METRIC_NAMES
    assert all(map(math.isfinite, seen.values())) and max(map(len, seen)) < 100
    assert not any("ghost" in key for key in seen)


def test_a_large_fleet_has_no_more_series_than_a_hundred_nodes():
    evaluation = {"metrics": {f"m{i}": 1 for i in range(30)}}
    health = {"slow": True, "clipped": True, "aside": True, "rejected": 1, "epsilon": 1}
    report = {"has_round": True, "loss": 1, "seconds": 1, "evaluation": evaluation}
    report["health"] = health | {"rounds": 1, "budget_spent": True}
    small, large = (
        scrape(fleet(*[report] * count, evaluation=evaluation, best=evaluation))
        for count in (MAX_LISTED_NODES, 3000)
    )
    assert (
        large.keys() == small.keys() and len(large) + 2 * MAX_LISTED_NODES < 2490
    )  # two more flags
    assert large["beer_flagged_nodes slow"] == 3000


def test_the_mesh_shows_its_aggregators_its_log_and_its_final_models():
    done = [{"round": 100, "digest": digest} for digest in (b"a", b"a", b"b", b"")]
    log = {"head": {"round": 100}, "snapshot": {"round": 64}}
    status = fleet(*done, recipe={"mesh": True, "rounds": 100}, leader="n1", log=log, log_bytes=900)
    status.nodes[0].aggregates = status.nodes[1].aggregates = True
    status.nodes[2].parent = status.nodes[3].parent = "n0"
    status.nodes[0].report.health.clipped_members.extend(["n3", "n1"])  # n1 is not its child
    expected = {
        "beer_aggregators": 2,
        "beer_node_role n1 leader": 1,
        "beer_node_role n0 aggregator": 1,
        "beer_log_round": 100,
        "beer_log_snapshot_round": 64,
        "beer_log_bytes": 900,
        "beer_final_models": 2,
        "beer_flagged_nodes clipped": 1,
        "beer_node_flag clipped n3": 1,
    }
    series = scrape(status)
    assert {key: series.get(key) for key in expected} == expected
    assert "beer_log_round" not in scrape(fleet({}))
