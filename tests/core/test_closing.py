from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beer_flwr.core.compressors.packing import pack_whole
from beer_flwr.core.layout import Layout, Model, Role, Tensor
from beer_flwr.core.step.closing import Closing, Mean
from beer_flwr.errors import PayloadError

LAYOUT = Layout.of(
    [
        Tensor("a", (5000,)),
        Tensor("idle", (300,)),
        Tensor("z", (8,)),
        Tensor("b", (1,), Role.BUFFER),
    ]
)


def node(seed, spread, buffer=0.0):
    """Its model and its public copy. The tensor `idle` is the same everywhere."""
    common = np.random.default_rng(0).normal(size=LAYOUT.size())
    noise = np.random.default_rng([1, seed]).normal(size=(2, LAYOUT.size())) * spread
    noise[:, 5000:5300] = 0
    x, h = np.float32(common + noise[0]), np.float32(common + noise[0] + noise[1] / 2)
    return Model(x, np.float32([buffer]), {}), h


@pytest.mark.parametrize("spread", [1, 0.1, 1e-3, 1e-6])
def test_a_path_ends_with_the_weighted_mean_for_less_than_one_dense_model(spread):
    closing, weights = Closing(LAYOUT), [980, 10, 10]
    (leaf, leaf_h), (middle, middle_h), (root, root_h) = nodes = [
        node(index, spread, buffer=10.0 * bool(index)) for index in range(3)
    ]
    exact = np.average([model.x for model, _ in nodes], 0, weights)

    first = closing.gather(leaf, 980, leaf_h, [])
    second = closing.gather(middle, 10, middle_h, [(first, leaf_h)])
    final, _ = closing.adopt(
        root, closing.gather(root, 10, root_h, [(second, middle_h)]), root_h, root_h
    )
    handed_on, drift = closing.adopt(middle, final, root_h, middle_h)
    closing.adopt(leaf, handed_on, middle_h, None)

    assert leaf.x.tobytes() == middle.x.tobytes() == root.x.tobytes()
    assert np.std(root.x - exact) < 0.05 * spread + 1e-7
    assert root.x[5000:5300].tobytes() == node(0, 0)[0].x[5000:5300].tobytes()
    assert leaf.buffers[0] == pytest.approx(0.2)
    assert spread / 2 < drift < 2 * spread
    assert (
        second.payload.size + handed_on.payload.size
        < (0.9 if spread == 1 else 0.7) * 4 * LAYOUT.size()
    )


def test_nodes_that_agree_already_send_next_to_nothing_and_lose_no_bit():
    closing, (model, _) = Closing(LAYOUT), node(0, 0)
    before = model.x.copy()
    mean = closing.gather(model, 1, before, [])
    assert mean.payload.size < 100
    assert closing.adopt(model, mean, before, None)[1] == 0
    assert model.x.tobytes() == before.tobytes()


@given(st.integers(0, 1000), st.sampled_from([1, 16, 255]), st.integers(-3, 0))
def test_any_payload_is_refused_or_gives_a_finite_model(seed, largest_byte, missing):
    closing, (model, h) = Closing(LAYOUT), node(0, 0.1)
    rng = np.random.default_rng(seed)
    payload = rng.integers(largest_byte, size=closing.size + missing, dtype=np.uint8, endpoint=True)
    with suppress(PayloadError):
        closing.adopt(model, Mean(pack_whole(payload), model.buffers, 1), h, None)
    assert np.isfinite(model.x).all()
