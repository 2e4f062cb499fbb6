"""One contract for every compressor."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from beer_flwr.core.compressors import make_compressor, normal_name
from beer_flwr.core.layout import Layout, Tensor
from beer_flwr.core.random import outputs
from beer_flwr.errors import ConfigError, PayloadError

NAMES = ["none", "sign", "quant:2", "quant:4", "quant:8", "quant:16", "topk:3", "topk:10%"]
NAMES += ["topk:100%", "randk:3", "randk:25%", "gsgd:1", "gsgd:2", "gsgd:5", "gsgd:20"]
NAMES += ["topsign:1", "topsign:50%", "topsign:100%"]
LAYOUT = Layout.of(
    [
        Tensor("a", (5, 9), by_row=True),
        Tensor("empty", (0, 4)),
        Tensor("scalar", ()),
        Tensor("w", (70,)),
    ]
)
SIZE = LAYOUT.size()
SEED = np.array(1, np.uint64)
FLOAT = np.finfo(np.float32)

rng = np.random.default_rng(0)
INPUTS = {
    "normal": rng.normal(size=SIZE),
    "heavy-tailed": rng.standard_cauchy(SIZE) ** 3,
    "sparse": rng.normal(size=SIZE) * (rng.random(SIZE) < 0.04),
    "one spike": np.eye(SIZE)[50],
    "two opposite spikes": np.eye(SIZE)[50] - np.eye(SIZE)[51],
    "all equal": np.ones(SIZE),
    "tiny": rng.normal(size=SIZE) * 1e-30,
    "huge": rng.normal(size=SIZE) * 1e36,
}

every_compressor = pytest.mark.parametrize("name", NAMES)


def squared_errors(compressor, z, draws):
    """For `draws` seeds at once."""
    z = np.float32(z)
    decoded = compressor.decode(compressor.encode(np.tile(z, (draws, 1)), outputs(SEED, draws)))
    return ((decoded.astype(float) - z) ** 2).sum(axis=1)


@every_compressor
@pytest.mark.parametrize("kind", INPUTS)
def test_it_contracts_as_much_as_it_claims(name, kind):
    compressor = make_compressor(name, LAYOUT)
    errors = squared_errors(compressor, INPUTS[kind], 400) / (INPUTS[kind] ** 2).sum()
    assert 0 < compressor.alpha <= 1
    assert errors.mean() <= 1 - compressor.alpha + 3 * errors.std() / 20 + 1e-6


@every_compressor
@given(
    arrays(
        np.float32, (3, SIZE), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)
    )
)
def test_bytes_alone_give_the_same_bits_singly_or_in_a_batch(name, z):
    sender, receiver = make_compressor(name, LAYOUT), make_compressor(name, LAYOUT)
    seeds, original = outputs(SEED, 3), z.copy()
    payloads = sender.encode(z, seeds)
    assert payloads.shape == (3, sender.size)
    assert z.tobytes() == original.tobytes()
    for row, decoded in enumerate(sender.decode(payloads)):
        wire = sender.encode(z[row], seeds[row, ...]).tobytes()
        assert wire == payloads[row].tobytes()
        assert receiver.decode(np.frombuffer(wire, np.uint8)).tobytes() == decoded.tobytes()


@every_compressor
@pytest.mark.parametrize("value", [0, FLOAT.smallest_subnormal, -FLOAT.tiny, FLOAT.max, -FLOAT.max])
def test_extreme_values_come_out_finite_and_no_further_away(name, value):
    z = np.full(SIZE, value, np.float32)
    bound = SIZE * float(value) ** 2
    assert squared_errors(make_compressor(name, LAYOUT), z, 200).mean() <= 1.02 * bound + float(
        FLOAT.tiny
    ) ** 2 * bool(value)


@every_compressor
@pytest.mark.parametrize("shape", [(), (0,), (0, 3)])
def test_empty_and_0_d_tensors(name, shape):
    layout = Layout.of([Tensor("x", shape)])
    compressor = make_compressor(name, layout)
    payload = compressor.encode(layout.flatten({"x": np.full(shape, -2.0)}), SEED)
    decoded = layout.views(compressor.decode(payload))["x"]
    assert (payload.size, decoded.shape) == (compressor.size, shape)
    assert (abs(decoded + 2) <= 2).all()


@every_compressor
@given(st.data())
def test_any_bytes_decode_to_finite_values_or_are_refused(name, data):
    compressor = make_compressor(name, LAYOUT)
    payload = compressor.encode(np.float32(INPUTS["normal"]), SEED)
    for place, byte in data.draw(
        st.lists(st.tuples(st.integers(0, payload.size - 1), st.integers(0, 255)))
    ):
        payload[place] = byte
    try:
        decoded = compressor.decode(payload)
    except PayloadError:
        return
    assert decoded.shape == (SIZE,)
    assert np.isfinite(decoded).all()


@every_compressor
@pytest.mark.parametrize("extra", [-1, 1])
def test_a_payload_of_another_size_is_refused(name, extra):
    compressor = make_compressor(name, LAYOUT)
    with pytest.raises(PayloadError, match="bytes where"):
        compressor.decode(np.zeros(compressor.size + extra, np.uint8))


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("none", 32),
        ("sign", 1.25),
        ("quant:4", 4.5),
        ("gsgd:5", 5),
        ("randk:5%", 1.6),
        ("topsign:50%", 0.75),
    ],
)
def test_bits_per_value(name, bits):
    assert make_compressor(name, Layout.flat(64_000)).size / 8_000 == pytest.approx(bits, abs=0.002)


@pytest.mark.parametrize("count", [50, 500, 2_500, 20_000])
def test_top_k_indices_cost_under_a_bit_more_than_their_entropy(count):
    index_bits = 8 * make_compressor(f"topk:{count}", Layout.flat(50_000)).size - 32 * count
    assert index_bits < math.log2(math.comb(50_000, count)) + count


def test_top_k_keeps_the_largest_magnitudes_and_the_first_of_equals():
    compressor = make_compressor("topk:3", Layout.flat(6))
    z = np.float32([1, -5, 2, -2, 2, 0])
    assert compressor.decode(compressor.encode(z, SEED)).tolist() == [0, -5, 2, -2, 0, 0]


def test_sign_scales_each_row_by_its_own_nearest_power_of_two():
    compressor = make_compressor("sign", Layout.of([Tensor("e", (3, 2), by_row=True)]))
    z = np.float32([1, -1.9, 0, 0, -6, 7])
    assert compressor.decode(compressor.encode(z, SEED)).tolist() == [1, -1, 0, 0, -8, 8]


def test_topsign_ranks_blocks_before_it_rounds_their_scales():
    compressor = make_compressor("topsign:2", Layout.of([Tensor("e", (4, 2), by_row=True)]))
    z = np.float32([1, -1, -1.2, 1.2, -5, -3, 1.1, 1.1])
    assert compressor.decode(compressor.encode(z, SEED)).tolist() == [0, 0, -1, 1, -4, -4, 0, 0]


def test_gsgd_is_unbiased_but_for_tau():
    compressor, z = make_compressor("gsgd:3", LAYOUT), np.float32(INPUTS["normal"])
    decoded = compressor.decode(compressor.encode(np.tile(z, (4000, 1)), outputs(SEED, 4000)))
    np.testing.assert_allclose(decoded.mean(axis=0) / compressor.alpha, z, atol=0.1)


def test_the_generator_is_splitmix64():
    assert outputs(np.array(0, np.uint64), 2).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("sing", "Did you mean 'sign'"),
        ("sign:2", "no argument"),
        ("quant", "2 to 16 bits"),
        ("quant:1", "2 to 16 bits"),
        ("topk:0", "count from 1"),
        ("topk:0.05", "topk:5%"),
        ("randk:101%", "up to 100%"),
    ],
)
def test_a_wrong_name_says_how_to_write_it(name, hint):
    with pytest.raises(ConfigError, match=hint):
        normal_name(name)
