import math

import numpy as np
import pytest

from beer_flwr.report import verdict
from beer_flwr.report.verdict import APP_STEPS, agreement, judge, learning, own_agreement, traffic


def test_bytes_stand_beside_those_of_fedavg():
    moved = traffic(1200, 24_000, rounds=3, values=1000)
    result = judge(moved, agreement(), learning([2, 1, 0.5]))
    assert (result.bytes_sent, result.bytes_received, result.fedavg_bytes) == (1200, 24_000, 12_000)
    assert result.lines[0] == (
        "In all, a node sent 1.2 kB (10 times less than FedAvg) and received 24.0 kB "
        "(2.0 times as much as FedAvg). FedAvg moves 12.0 kB each way in 3 rounds."
    )
    assert (result.agreed, result.learned, result.warnings) == (True, True, [])
    assert "sent nothing" in traffic(0, 0, rounds=1, values=1).text


def test_warnings_come_last():
    result = judge(traffic(1, 1, rounds=1, values=1), agreement([0.5]), learning([2, 1]))
    assert result.lines[-1].startswith("Warning: The nodes disagreed before closing")
    assert "fleet.topology" in result.lines[-1] and "learned" in result.lines[-2]


@pytest.mark.parametrize(
    ("drift", "own", "final", "agreed"),
    [
        (0.05, {"accuracy": 0.3}, {"accuracy": 0.9}, False),
        (0.05, {"accuracy": 1.0}, {"accuracy": 0.5}, False),  # each tests on its own data
        (0.5, {"accuracy": 0.89}, {"accuracy": 0.9}, True),
        (0.28, {"accuracy": 0.3}, {"accuracy": 0.37}, False),
        (0.03, {"accuracy": 0.5}, {"accuracy": 0.56}, True),
        (0.05, {"loss": 2.0}, {"loss": 0.3}, False),
        (0.05, {"loss": math.nan}, {"loss": 0.3}, False),
        (1e-4, {"error": 0.01}, {"error": 1e-7}, True),
        (3.0, {"error": 1e-6}, {"error": 1e-7}, True),  # at an optimum of zero, any drift is large
        (0.05, {"luck": 0}, {"luck": 1}, True),
        (0.3, {}, {}, False),
    ],
)
def test_agreement_is_judged_by_the_metrics_where_they_tell(drift, own, final, agreed):
    assert agreement([drift, 0], [own] * 2, [final] * 2).holds is agreed


@pytest.mark.parametrize("rounds", [50, 600])
def test_noise_is_not_taken_for_learning_nor_does_it_hide_it(rounds):
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(0, 0.1, rounds)
        assert learning((0.5 + 1.8 * np.geomspace(1, 0.01, rounds) + noise).tolist()).holds
    flat = [2.3 + np.random.default_rng(seed).normal(0, 0.1, rounds) for seed in range(100)]
    assert sum(learning(each.tolist()).holds for each in flat) <= (10 if rounds < 100 else 2)


@pytest.mark.parametrize(
    ("losses", "options", "learned", "words"),
    [
        ([2.3, 900, 2.2, 2.2], {}, False, "up to 900 and then to 2.2. Lower the learning rate."),
        ([1, 1.1, 1.2, 1.3], {}, False, "check the gradients and their sign"),
        ([2.3, 900, 0.2, 0.1], {}, True, "from 2.3 to 0.1"),
        ([2.3] * 4, {"local_steps": 50}, False, "Check the gradients"),
        ([1, 15, 20, 20], {"local_steps": 50}, None, "need not fall"),
        ([1, 1e3, 1e6], {"local_steps": APP_STEPS}, False, "Lower"),
        ([1, 15, 20, 20], {"alone": True}, None, "need not fall"),
        ([1, 20], {"local_steps": 50, "first": {"error": 1}, "last": {"error": 0}}, True, "error"),
        ([1, 20], {"local_steps": 50, "first": {"acc": 0.1}, "last": {"acc": 0.1}}, False, "acc"),
        ([0, 0, 0], {}, None, "too few losses"),
        ([], {}, None, "step(loss=loss)"),
    ],
)
def test_whether_it_learned(losses, options, learned, words):
    finding = learning(losses, **options)
    assert finding.holds is learned and words in finding.text


def test_being_apart_is_no_warning_once_closing_has_solved_the_task():
    assert verdict.has_solved({"error": 1}, {"error": 7e-8})
    assert not verdict.has_solved({"loss": 2.3}, {"loss": 0.1})
    assert not agreement([0.9], solved=True).warns
    assert agreement([0.9], solved=True, closed=False).warns


def test_a_device_says_only_what_it_can_know():
    assert own_agreement(None, one_model=True).holds
    assert own_agreement(None, one_model=False).holds is None
    assert own_agreement(0.001, one_model=True).holds
    assert own_agreement(0.4, one_model=True).holds is False


def test_batch_norm_is_blamed_only_if_its_statistics_matter():
    assert verdict.statistics([{"accuracy": 0.84}], [{"accuracy": 0.85}]) == []
    [finding] = verdict.statistics([{"accuracy": 0.3}], [{"accuracy": 0.7}])
    assert finding.holds is False and "GroupNorm" in finding.text
