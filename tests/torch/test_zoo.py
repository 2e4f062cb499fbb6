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


@pytest.mark.parametrize("name", ["PrunedApp", "StaleStatistics", "NaiveBayes", "Logistic"])
def test_so_do_they_inside_flower(name):
    ours, exact = (zoo.train_in_flower(name, 0, compressor) for compressor in ("auto", "none"))
    assert zoo.shortfall(ours, exact) <= 1, (ours, exact)


def test_a_large_model_is_at_least_fifty_times_cheaper():
    assert zoo.train("Prototypes", seed=0).fewer > 50
