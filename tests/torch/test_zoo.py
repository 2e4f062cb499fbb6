"""The quick part of the zoo: the defaults end where the uncompressed run does."""

import pytest

from benchmarks import zoo

QUICK = ["QuietHead", "SharedHead", "Pruned", "PrunedApp", "StaleStatistics", "SampledBriefly"]
QUICK += ["ThreeRounds", "NaiveBayes", "Ridge", "Logistic", "KMeans", "Recurrent"]


@pytest.mark.parametrize("name", QUICK)
def test_the_defaults_end_within_a_point_of_the_uncompressed_run(name):
    ours, exact = zoo.train(name, seed=0), zoo.train(name, seed=0, compressor="none")
    assert zoo.shortfall(ours, exact) <= 1, (ours, exact)
    assert ours.fewer > 1.5 * exact.fewer


def test_a_large_model_is_at_least_fifty_times_cheaper():
    assert zoo.train("Prototypes", seed=0).fewer > 50
