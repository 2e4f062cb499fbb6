"""The compiled kernels against their NumPy twins, bit for bit."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beer_flwr.core import kernels
from beer_flwr.core.compressors import make_compressor
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Layout, Tensor
from beer_flwr.core.step.settings import Training
from beer_flwr.core.topology import named_topology
from beer_flwr.errors import PayloadError
from beer_flwr.fleet.config import load_fleet
from beer_flwr.simulate.vector.simulation import Simulation
from tests.support.lockstep import run_in_lockstep

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

SEEDS = np.zeros(2, np.uint64)
names = st.sampled_from(["sign", "quant:2", "quant:4", "quant:7", "quant:16"])
tensors = st.tuples(st.integers(0, 4), st.integers(1, 100), st.booleans())
layouts = st.lists(tensors, min_size=1, max_size=4).map(
    lambda each: Layout.of(Tensor(str(i), t[:2], by_row=t[2]) for i, t in enumerate(each))
)


def both_ways(function):
    assert kernels.library, "the kernels are not built: run `pip install -e .` again"
    compiled = function()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "chosen", kernels.Kernels())
        patch.setattr(kernels, "library", None)
        return compiled, function()


@pytest.mark.parametrize("exponent", [-44, -38, -3, 0, 30, 38])
@given(name=names, layout=layouts, seed=st.integers(0, 1000))
def test_encoding_a_lag(name, layout, seed, exponent):
    rng = np.random.default_rng(seed)
    shape = (2, 2, layout.size())
    values = rng.standard_cauchy(shape) * (rng.random(shape) < 0.8) * 10.0**exponent
    start, private = np.clip(values, -3e38, 3e38).astype(np.float32)

    def encode():
        payload = make_compressor(name, layout).encode_lag(start, private, SEEDS)
        return None if payload is None else payload.tobytes()

    compiled, plain = both_ways(encode)
    assert compiled == plain


@pytest.mark.parametrize("largest_byte", [126, 255])
@given(name=names, layout=layouts, seed=st.integers(0, 1000))
def test_adding_any_payload(name, layout, seed, largest_byte):
    rng, compressor = np.random.default_rng(seed), make_compressor(name, layout)
    payload = rng.integers(largest_byte, size=compressor.size, dtype=np.uint8, endpoint=True)
    start = rng.normal(size=layout.size()).astype(np.float32)

    def add():
        copy = start.copy()
        try:
            compressor.add(copy, payload)
        except PayloadError as error:
            return str(error)
        return copy.tobytes()

    compiled, plain = both_ways(add)
    assert compiled == plain


@pytest.mark.parametrize("name", ["sign", "quant:4"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 31, 39])
def test_a_value_that_is_not_finite_is_never_sent(name, bad, place):
    private = np.ones(40, np.float32)
    private[place] = bad
    compressor = make_compressor(name, Layout.flat(40))
    sent = both_ways(lambda: compressor.encode_lag(np.zeros_like(private), private, SEEDS[0]))
    assert sent == (None, None)


@given(st.lists(st.floats(width=32), max_size=40))
def test_telling_what_is_finite(values):
    compiled, plain = both_ways(lambda: is_finite(np.float32(values)))
    assert compiled == plain


@pytest.mark.parametrize("name", ["sign", "quant:4"])
def test_a_lag_of_minus_zero_is_not_negative(name):
    compressor, zeros = make_compressor(name, Layout.flat(40)), np.zeros(40, np.float32)
    compiled, plain = both_ways(lambda: compressor.encode_lag(zeros, -zeros, SEEDS[0]).tobytes())
    assert compiled == plain


@pytest.mark.parametrize("algorithm", ["beer", "choco", "gt", "beer-mesh"])
def test_a_whole_run_of_nodes(algorithm):
    points = np.random.default_rng(0).normal(size=(6, 777))
    topology, training = named_topology("grid", 6), Training(algorithm, rounds=12)
    compiled, plain = both_ways(
        lambda: run_in_lockstep(
            topology, training, np.zeros(777), lambda i, x: x - points[i], lambda i, _: 1 + i
        )
    )
    assert compiled.tobytes() == plain.tobytes()


def test_a_whole_run_of_the_vector_engine():
    def run():
        simulation = Simulation(load_fleet(None, ["training.rounds=20", "fleet.topology=grid"]))
        for _ in range(simulation.recipe.last_round):
            simulation.step()
        return simulation.models.x.tobytes()

    compiled, plain = both_ways(run)
    assert compiled == plain


def test_an_array_that_a_kernel_could_overrun_is_refused():
    x = np.zeros(64, np.float32)
    for other in (x[:32], np.zeros(128, np.float32)[::2], np.zeros(64)):
        with pytest.raises(ValueError, match="float32 arrays of one shape"):
            kernels.chosen.descend(x, other, 1)
