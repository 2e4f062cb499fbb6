from rich.console import Console

from beer_flwr.cli.status import _describe, _render
from beer_flwr.wire import beer_pb2 as pb


def test_a_large_fleets_table_is_short_and_begins_with_its_troubles():
    status = pb.StatusResponse(run="r", relays=["relay-0"], coordinator="relay-0")
    for index in range(1000):
        report = pb.Report(activity=pb.Report.ACTIVITY_COMPUTING)
        status.nodes.add(name=f"n{index}", member=True, relay="relay-0", report=report)
        status.nodes[-1].holding_up = index >= 500
    status.nodes[998].report.health.slow, status.nodes[999].relay = True, ""
    console = Console(width=200, record=True)
    console.print(_render(_describe(status) | {"unapplied_plan": False}))
    lines = console.export_text().splitlines()
    names = [line.split()[0] for line in lines if line.rstrip().endswith(("never", "slow"))]
    assert names[:3] == ["n998", "n999", "n500"] and len(names) == 100 and len(lines) < 110
    assert any(line.startswith("1,000 nodes: 999 computing, 1 disconnected.") for line in lines)


def test_a_node_that_has_passed_those_who_waited_does_not_hold_them_up():
    status = pb.StatusResponse(run="r", relays=["relay-0"], coordinator="relay-0")
    for name, round_ in (("behind", 22), ("level", 23), ("ahead", 24)):
        status.nodes.add(name=name, holding_up=True, report=pb.Report(round=round_))
    report = pb.Report(round=23, waiting_for=["behind", "level", "ahead"])
    status.nodes.add(name="waiter", member=True, relay="relay-0", report=report)
    assert _describe(status)["holding_up"] == ["behind", "level"]


def test_the_mesh_names_its_aggregators_its_log_and_a_second_final_model():
    log = pb.Tip(head={"round": 1200}, snapshot={"round": 1024})
    status = pb.StatusResponse(run="r", relays=["relay-0"], coordinator="relay-0", leader="b")
    status.MergeFrom(pb.StatusResponse(log=log, log_bytes=35_000))
    for name, digest in zip("abc", (b"1", b"2", b"2"), strict=True):
        report = pb.Report(digest=digest)
        status.nodes.add(name=name, member=True, aggregates=name != "c", report=report)
    console = Console(width=200, record=True)
    console.print(_render(_describe(status) | {"unapplied_plan": False}))
    assert console.export_text().splitlines()[1:4] == [
        "b sums the updates, with the help of a, and writes the log.",
        "relay-0 has the log up to round 1,200, and a snapshot of round 1,024: 35.0 kB.",
        "The fleet has 2 final models: a finished with another model than the rest. "
        "Check the client that runs there.",
    ]
