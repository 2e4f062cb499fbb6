import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beer_flwr.errors import ConfigError
from beer_flwr.tasks import NodeInfo, partition

LABELS = np.random.default_rng(0).permutation(np.repeat(np.arange(10), 30))


def shares(scheme, count, seed=0):
    return [partition(LABELS, NodeInfo("", i, count, seed), scheme) for i in range(count)]


@given(
    st.sampled_from(["iid", "by-label", "dirichlet:0.01", "Dirichlet:0.3"]),
    st.integers(1, 40),
    st.integers(0, 9),
)
def test_each_example_goes_to_one_node_and_no_node_is_empty(scheme, count, seed):
    parts = shares(scheme, count, seed)
    assert sorted(np.concatenate(parts)) == list(range(len(LABELS)))
    assert all(len(part) for part in parts)


def test_the_schemes_differ_in_skew():
    def classes(scheme):
        return np.mean([len(set(LABELS[part])) for part in shares(scheme, 10)])

    assert (
        1
        == classes("by-label")
        < classes("dirichlet:0.1")
        < classes("dirichlet:1")
        < classes("iid")
    )


@pytest.mark.parametrize("scheme", ["dirichlet", "dirichlet:0", "dirichlet:nan", "sorted"])
def test_a_wrong_scheme_is_named(scheme):
    with pytest.raises(ConfigError, match=r"dirichlet:0\.3"):
        shares(scheme, 2)
