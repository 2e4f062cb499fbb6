import tracemalloc
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beer_flwr.core.compressors import make_compressor
from beer_flwr.core.compressors.packing import deflate_start, pack, unpack
from beer_flwr.core.layout import Layout
from beer_flwr.errors import PayloadError

SEED = np.array(0, np.uint64)


def packed_bits(name, z):
    """For each value, after a check that nothing is lost."""
    compressor = make_compressor(name, Layout.flat(z.size))
    payload = compressor.encode(np.float32(z), SEED)
    part = pack(payload, compressor.scale_bytes)
    assert 0 < part.size <= payload.size
    np.testing.assert_array_equal(unpack(part, compressor.size), payload)
    return 8 * part.size / z.size


@given(
    st.sampled_from(["sign", "quant:2", "quant:16", "none", "topk:5%"]),
    st.sampled_from([1, 2016, 2048, 5000]),
    st.sampled_from([0, 0.5, 1]),
    st.integers(0, 100),
)
def test_packing_loses_nothing_and_never_costs(name, size, share, seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=size) * 2.0 ** rng.integers(-seed, seed + 1, size)
    z[: int(share * size)] = 0
    packed_bits(name, z)


def test_the_scales_of_sign_cost_a_twentieth_of_a_bit():
    assert packed_bits("sign", np.random.default_rng(0).standard_t(3, 50_000)) < 1.06


def test_rows_that_stand_still_cost_next_to_nothing():
    table = np.random.default_rng(0).normal(size=(1000, 256))
    table[np.arange(1000) % 10 > 0] = 0
    assert packed_bits("sign", table.ravel()) < 0.15


@given(st.binary(min_size=1, max_size=40), st.integers(41, 60))
def test_any_bytes_are_refused_or_unpack_to_the_size(part, size):
    with suppress(PayloadError):
        assert unpack(np.frombuffer(part, np.uint8), size).size == size


def test_a_part_that_would_inflate_without_end_is_refused_at_the_size():
    bomb = deflate_start(np.zeros(30_000_000, np.uint8), 30_000_000, zlib.Z_RLE)
    tracemalloc.start()
    with pytest.raises(PayloadError, match="does not unpack to 100000 bytes"):
        unpack(bomb, 100_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000
