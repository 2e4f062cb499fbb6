"""Which round is the best, from the nodes' reports."""

import math

import pytest

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.plan import make_plan
from beer_flwr.protocol.coordinator.attendance import Attendance
from beer_flwr.protocol.coordinator.ranking import rank
from beer_flwr.wire import beer_pb2 as pb


def ranked(nodes, *overrides, at=100, intervals=()):
    """Each node is a dict from rounds to metrics, and has gone on to the round `at`."""
    members = {}
    for index, rounds in enumerate(nodes):
        kept = [pb.Evaluation(round=round_, metrics=each) for round_, each in rounds.items()]
        report = pb.Report(round=at, kept=kept, evaluation=kept[-1] if kept else None)
        report.evaluation_interval = intervals[index] if intervals else 0
        members[str(index)] = Attendance(1, 0, 0, relays={"relay-0"}, report=report)
    membership = pb.Membership(recipe=pb.Recipe(rounds=100))
    rank(make_plan(load_fleet(None, overrides)), membership, members)
    return membership.evaluations


def accuracies(*values):
    return {10 * (index + 1): {"accuracy": value} for index, value in enumerate(values)}


@pytest.mark.parametrize("lie", [(0, 1e9), (0, 1), (-1e300, 1e300), (math.nan, math.inf)])
def test_one_node_does_not_decide(lie):
    standing = ranked([accuracies(0.9, 0.89), accuracies(0.5, 0.49), accuracies(*lie)])
    assert (standing.newest.round, standing.best.round) == (20, 10)
    assert 0.6 < standing.newest.metrics["accuracy"] < 0.8


def test_rounds_are_compared_on_the_nodes_that_evaluated_both():
    easy, hard = {10: {"accuracy": 0.99}}, accuracies(0.5, 0.6)
    assert ranked([easy, hard, hard]).best.round == 20


def test_a_round_waits_for_members_that_have_not_passed_it():
    nodes = [accuracies(0.5), accuracies(0.5), {}]
    assert not ranked(nodes, at=10).newest.round
    assert ranked(nodes, at=11).newest.nodes == 2


@pytest.mark.parametrize(
    ("names", "overrides", "metric", "best"),
    [
        (["loss", "val_acc", "train_acc"], [], "val_acc", 20),
        (["train/accuracy", "eval_loss"], [], "eval_loss", 10),
        (["regret", "train/loss"], [], "", 0),
        (["accuracy", "loss"], ["fleet.best-by=loss"], "loss", 10),
        (["accuracy", "regret"], ["fleet.best-by=min:regret"], "regret", 10),
        (["accuracy", "loss"], ["fleet.best-by=MAX:loss"], "loss", 20),
    ],
)
def test_the_metric_and_its_direction(names, overrides, metric, best):
    rising = {10: dict.fromkeys(names, 1), 20: dict.fromkeys(names, 2)}
    standing = ranked([rising], *overrides)
    assert (standing.best_by, standing.best.round) == (metric, best)


def test_a_name_that_says_no_direction_is_refused():
    with pytest.raises(ConfigError, match=r"fleet\.best-by.*'max:regret' or 'min:regret'"):
        load_fleet(None, ["fleet.best-by=regret"])


def test_the_interval_suits_all_but_an_odd_one_out():
    assert ranked([{}] * 4, intervals=[4, 4, 16, 2**40]).orders.interval == 16
