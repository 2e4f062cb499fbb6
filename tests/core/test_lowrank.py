"""What `lowrank` promises the mesh, with the compiled kernels and without."""

import shutil
import tracemalloc

import numpy as np
import pytest

from beer_flwr.core import threads
from beer_flwr.core.compressors.lowrank import LowRank, bands, native, patches, stream
from beer_flwr.core.compressors.lowrank.parts import MAX_PATCH, shapes_of
from beer_flwr.core.layout import Layout, Role, Tensor
from beer_flwr.errors import PayloadError

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

SEED = np.array(7, np.uint64)
MIXED = Layout.of(
    [
        Tensor("bias", (33,)),
        Tensor("conv", (12, 4, 3, 3)),
        Tensor("empty", (0, 4)),
        Tensor("mean", (5,), Role.BUFFER),
        Tensor("pixels", (100, 9)),
        Tensor("scalar", ()),
        Tensor("thin", (70, 1)),
    ]
)
LAYOUTS = {"mixed": MIXED, "flat": Layout.flat(1500), "tiny": Layout.flat(3), "one": Layout.flat(1)}


def matrix_layout(*shape, **options):
    return Layout.of([Tensor("w", shape, **options)])


def smooth_products(layout, rng):
    """Like a gradient: every matrix has a low rank and smooth factors, under a little noise."""
    z = (0.05 * rng.normal(size=layout.size())).astype(np.float32)
    for view in layout.views(z).values():
        if view.ndim > 1 and view.size:
            left, right = (rng.normal(size=(3, n)) for n in (len(view), view[0].size))
            view += (left.cumsum(axis=1).T @ right.cumsum(axis=1) / 9).reshape(view.shape)
    return z


def spike(layout, rng):
    return np.eye(1, layout.size(), rng.integers(layout.size()))[0]


INPUTS = {
    "normal": lambda layout, rng: rng.normal(size=layout.size()),
    "cauchy": lambda layout, rng: rng.standard_cauchy(layout.size()),
    "sparse": lambda layout, rng: (
        rng.normal(size=layout.size()) * (rng.random(layout.size()) < 0.02)
    ),
    "signs": lambda layout, rng: rng.choice([-1, 1], layout.size()),
    "constant": lambda layout, rng: np.full(layout.size(), 0.3),
    "zeros": lambda layout, rng: np.zeros(layout.size()),
    "spike": spike,
    "products": smooth_products,
    "products-and-spike": lambda *given: smooth_products(*given) + 40 * spike(*given),
    "small": lambda *given: smooth_products(*given) * 1e-22,
    "large": lambda *given: smooth_products(*given) * 1e27,
    "subnormal": lambda layout, rng: rng.normal(size=layout.size()) * 1e-44,
    "huge": lambda layout, rng: rng.uniform(-3.4e38, 3.4e38, layout.size()),
    "every-magnitude": lambda layout, rng: 2 ** rng.uniform(-149, 10, layout.size()),
}


def draw(kind, layout, seed=0):
    return INPUTS[kind](layout, np.random.default_rng(seed)).astype(np.float32)


def decode(compressor, payload):
    total = np.zeros(compressor.dimension, np.float32)
    compressor.add_all(total, [payload], [1])
    return total


def energy(values):
    return float(np.square(values, dtype=np.float64).sum())


def in_units(values, name, hints):
    """A tensor as a matrix, in the units that the encoder has last used for its lines."""
    rows, columns = (hints.get(f"exponents/{axis}/{name}", np.zeros(1)) for axis in (0, 1))
    return values.reshape(len(rows), -1) / np.outer(4.0**rows, 4.0**columns)


def both_ways(function):
    assert native.is_built(), "the kernels are not built: run `pip install -e .` again"
    compiled = function()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "is_built", lambda: False)
        return compiled, function()


@pytest.mark.parametrize("share", [1e-6, 0.2, 0.9, 0.995, 0.9999, 1])
@pytest.mark.parametrize("name", [*LAYOUTS, "mixed-in-bands"])
def test_any_input_keeps_the_share(name, share, monkeypatch):
    if name not in LAYOUTS:
        for limit, value in ("WHOLE_VALUES", 0), ("_BAND_VALUES", 200), ("_LEAST_WIDTH", 7):
            monkeypatch.setattr(bands, limit, value)
    layout = LAYOUTS.get(name, MIXED)
    compressor, hints = LowRank(layout, share), {}
    for kind in INPUTS:  # each starts from the hints of an input that is nothing like it
        z = draw(kind, layout)
        z.flags.writeable = False
        payload = compressor.compress(z, SEED, hints)
        assert payload.dtype == np.uint8 and 1 <= payload.size <= compressor.size
        rests = layout.views(z.astype(np.float64) - decode(compressor, payload))
        for tensor, values in layout.views(z).items():
            if np.abs(values).max(initial=0) >= 2.0**-80:
                assert energy(rests[tensor]) <= (1 - share / (2 - share)) * energy(values), kind
                rest, whole = (in_units(each, tensor, hints) for each in (rests[tensor], values))
                assert energy(rest) <= (1 - share) * energy(whole), (kind, tensor)


@needs_compiler
@pytest.mark.parametrize("share", [0.2, 0.9, 0.9999])
@pytest.mark.parametrize("name", LAYOUTS)
def test_c_and_numpy_give_the_same_bits(name, share):
    layout = LAYOUTS[name]

    def run():
        compressor, hints, results = LowRank(layout, share), {}, []
        for kind in INPUTS:
            payload = compressor.compress(draw(kind, layout), SEED, hints)
            total = -draw("sparse", layout)  # whose zeros have both signs
            compressor.add_all(total, [payload] * 3, [0.3, 0, 1e-3 / 7])
            results.append((kind, payload.tobytes(), total.tobytes()))
        return results

    compiled, plain = both_ways(run)
    assert compiled == plain


@needs_compiler
def test_c_and_numpy_agree_on_damaged_payloads():
    compressor, rng = LowRank(MIXED, 0.8), np.random.default_rng(1)
    sound = [compressor.compress(draw(kind, MIXED), SEED, {}) for kind in ("products", "cauchy")]
    payloads = [rng.integers(0, 256, rng.integers(1, 60), np.uint8) for _ in range(150)]
    payloads += [np.full(length, 255, np.uint8) for length in (1, 9, 300)]
    for payload in sound * 100:
        damaged = payload[: rng.integers(1, 2 * payload.size)].copy()
        damaged[rng.integers(damaged.size)] ^= 1 << rng.integers(8)
        payloads.append(damaged)

    def outcome(payload):
        try:
            values = decode(compressor, payload)
        except PayloadError:
            return None
        assert np.isfinite(values).all()
        return values.tobytes()

    compiled, plain = both_ways(lambda: [outcome(payload) for payload in payloads])
    assert compiled == plain
    assert 20 < compiled.count(None) < len(payloads) - 20


@pytest.mark.parametrize(
    "content",
    [b"", bytes(4 * 1500 + 1), bytes(50) + b"\1", np.full(1500, np.nan, "<f4").tobytes()],
    ids=["empty", "too-long", "bytes-left-over", "not-finite"],
)
def test_an_error_names_the_invalid_payload(content):
    compressor = LowRank(LAYOUTS["flat"], 0.2)
    sound = compressor.compress(draw("normal", LAYOUTS["flat"]), SEED, {})
    payloads = [sound, sound, np.frombuffer(content, np.uint8), sound]
    with pytest.raises(PayloadError) as caught:
        compressor.add_all(np.zeros(1500, np.float32), payloads, [0.25] * 4)
    assert caught.value.index == 2


def test_payloads_add_up_by_their_weights():
    compressor, weights = LowRank(MIXED, 0.6), [0.1, 2.7, 0]
    payloads = [compressor.compress(draw("products", MIXED, i), SEED, {}) for i in range(3)]
    total = np.ones(MIXED.size(), np.float32)
    compressor.add_all(total, payloads, weights)
    terms = [w * decode(compressor, each) for w, each in zip(weights, payloads, strict=True)]
    np.testing.assert_allclose(total, 1 + sum(terms), atol=1e-4)


@needs_compiler
def test_c_and_numpy_add_the_same_bits_to_rows_of_several_stretches():
    compressor = LowRank(layout := matrix_layout(7, 1100), 0.98)
    payloads = [compressor.compress(draw(kind, layout), SEED, {}) for kind in ("products", "large")]

    def total():
        compressor.sum_all(values := np.full(7700, np.nan, np.float32), payloads, [0.3, 1e-27])
        return values.tobytes()

    compiled, plain = both_ways(total)
    assert compiled == plain


@needs_compiler
def test_an_error_names_the_payload_whose_products_overflow():
    compressor = LowRank(layout := matrix_layout(30, 40), 0.9)
    payload = compressor.compress(draw("products", layout), SEED, {})

    def culprit():
        with pytest.raises(PayloadError) as caught:
            compressor.sum_all(np.empty(1200, np.float32), [payload] * 4, [1, 1e30, 1e39, 1])
        return caught.value.index

    assert both_ways(culprit) == (2, 2)


@pytest.mark.parametrize("share", [0.3, 0.5, 0.7])
def test_noise_beside_a_product_is_not_sent_far_beyond_the_share(share):
    rng, compressor = np.random.default_rng(0), LowRank(matrix_layout(64, 784), share)
    product = np.outer(rng.normal(size=64), rng.normal(size=784)).ravel()
    z = (product / 4 + rng.normal(size=product.size)).astype(np.float32)
    kept = 1 - energy(z - decode(compressor, compressor.compress(z, SEED, {}))) / energy(z)
    assert share <= kept < share + 0.05


def test_memory_does_not_grow_with_the_payloads():
    compressor = LowRank(MIXED, 0.6)
    payload = compressor.compress(draw("products", MIXED), SEED, {})
    total = decode(compressor, payload)

    def peak(count):
        payloads, weights = [payload] * count, [0.1] * count
        tracemalloc.start()
        compressor.add_all(total, payloads, weights)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(50) < peak(2) + 4 * total.nbytes


@needs_compiler
def test_threads_change_no_bit_and_no_temporary_is_as_large_as_a_large_tensor(monkeypatch):
    shapes = {"a": (300, 1000), "table": (threads._FEWEST_VALUES // 256, 256), "z": (7,)}
    layout = Layout.of(Tensor(*each) for each in shapes.items())
    compressor, z = LowRank(layout, 0.3), draw("normal", layout)
    layout.views(z)["table"][::1000] *= 100  # these rows get units of their own

    def run(count):
        monkeypatch.setenv("OMP_NUM_THREADS", str(count))
        payload = compressor.compress(z, SEED, {})
        return payload.tobytes(), decode(compressor, payload).tobytes()

    assert run(1) == run(3)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    tracemalloc.start()
    compressor.compress(z, SEED, {})
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < 1.5 * z.nbytes


def test_a_model_without_values_has_a_payload():
    compressor = LowRank(matrix_layout(0, 3), 0.2)
    payload = compressor.compress(np.zeros(0, np.float32), SEED, {})
    assert payload.size == compressor.size == 1 and decode(compressor, payload).size == 0


def test_a_small_model_travels_almost_exactly():
    layout = matrix_layout(30, 10)
    compressor, z = LowRank(layout, 0.2), draw("normal", layout)
    payload = compressor.compress(z, SEED, {})
    assert energy(z - decode(compressor, payload)) <= 1e-6 * energy(z)
    assert payload.size < z.nbytes / 2


@pytest.mark.parametrize("share", [0.3, 0.95])
@pytest.mark.parametrize("shape", [(3600, 32), (36, 64)])
@pytest.mark.parametrize("by_row", [True, False])
def test_untouched_rows_and_tensors_stay_zero_and_cost_little(shape, share, by_row):
    used = np.arange(0, shape[0], shape[0] // 12)
    rows = draw("products", matrix_layout(12, shape[1]))
    layout = Layout.of([Tensor("table", shape, by_row=by_row), Tensor("unused", (200, 300))])
    z = np.zeros(layout.size(), np.float32)
    layout.views(z)["table"][used] = rows.reshape(12, -1)
    compressor = LowRank(layout, share)
    payload = compressor.compress(z, SEED, {})
    assert not decode(compressor, payload)[z == 0].any()
    assert payload.size < rows.size / 8 + 40


def test_products_cost_far_less_than_their_values():
    layout = matrix_layout(64, 200)
    z = draw("products", layout)
    rotated = LowRank(layout, 0.9).compress(z, SEED, {})
    assert rotated.size < LowRank(Layout.flat(z.size), 0.9).compress(z, SEED, {}).size / 15


def test_smooth_images_are_sent_as_patches():
    layout, rng = matrix_layout(784, 64), np.random.default_rng(0)
    images = rng.normal(size=(4, 28, 28)).cumsum(axis=1).cumsum(axis=2).reshape(4, -1)
    z = (images.T @ rng.normal(size=(4, 64))).astype(np.float32).ravel()
    payload = LowRank(layout, 0.9).compress(z, SEED, {})
    [part] = stream.read(shapes_of(layout), payload)
    assert part.factors.patch == 28 and payload.size < 160


@pytest.mark.parametrize(("share", "excess"), [(0.2, 0.1), (0.8, 0.36), (0.95, 0.36)])
def test_noise_costs_little_more_than_it_must(share, excess):
    """Rounding values one by one costs up to a quarter of a bit more than Shannon's bound.

    A few values are so large or small by chance that they also get an exponent.
    """
    layout = Layout.flat(20_000)
    compressor, z = LowRank(layout, share), draw("normal", layout)
    payload = compressor.compress(z, SEED, {})
    lost = energy(z - decode(compressor, payload)) / energy(z)
    assert lost > 0.85 * (1 - share)
    assert 8 * payload.size / z.size < -np.log2(lost) / 2 + excess


def test_the_same_input_and_hints_give_the_same_bytes():
    compressor, hints = LowRank(MIXED, 0.5), {}
    compressor.compress(draw("products", MIXED), SEED, hints)
    stored = {name: np.array(array.tolist(), array.dtype) for name, array in hints.items()}
    z = draw("products", MIXED, 1)
    again = LowRank(MIXED, 0.5).compress(z, SEED, stored)
    assert compressor.compress(z, SEED, hints).tobytes() == again.tobytes()


def test_no_cosine_is_so_near_a_tie_that_a_library_could_round_it_otherwise():
    for side in range(1, MAX_PATCH + 1):
        frequency, place = np.ogrid[:side, :side]
        cosines = np.cos(np.pi * frequency * (place + 0.5) / side)
        exact = np.sqrt(np.where(frequency, 2, 1) / side) * cosines
        assert np.abs(exact - patches.basis(side)).max() * 2**15 < 0.5 - 1e-5


@pytest.mark.parametrize("kind", ["normal", "cauchy", "sparse"])
@pytest.mark.parametrize("shape", [(50,), (600,), (40, 25)])
def test_the_mesh_reaches_the_mean_of_the_nodes_points(shape, kind):
    layout, count, lr, beta = matrix_layout(*shape), 4, 0.1, 0.05
    compressor, hints = LowRank(layout, 0.3), [{} for _ in range(count)]
    points = np.array([draw(kind, layout, node) for node in range(count)])
    mean = points.mean(axis=0)
    x, tracker = np.zeros_like(mean), np.zeros_like(mean)
    estimates, unsent = np.zeros_like(points), np.zeros_like(points)
    for _ in range(400):
        step = np.zeros_like(x)
        for node in range(count):
            unsent[node] += x - points[node] - estimates[node]
            sent = decode(compressor, compressor.compress(unsent[node], SEED, hints[node]))
            unsent[node] -= sent
            estimates[node] += beta * sent
            step += sent / count
        x -= lr * (tracker + step)
        tracker += beta * step
        if np.abs(x - mean).max() < 1e-3:
            return
    pytest.fail(f"still {np.abs(x - mean).max()} from the mean")
