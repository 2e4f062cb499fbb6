"""The baselines that bring a compression of their own."""

import numpy as np
import pytest

from beer_flwr.core.layout import Layout, Tensor
from beer_flwr.simulate.vector.sparsifiers import block_top_k, sparse_ternary
from tests.simulate.vector.problems import finished, simulation

ONE_ROUND = {"fleet.nodes": 4, "training.rounds": 1}
FRAMING = 45


@pytest.mark.parametrize("size", [1, 7, 1000, 50_001])
@pytest.mark.parametrize("share", [1e-6, 0.01, 0.5, 1])
def test_a_ternary_payload_holds_the_largest_values_signs(size, share):
    z = np.random.default_rng(size).standard_cauchy(size).astype(np.float32)
    decoded, _ = sparse_ternary(z, share)
    kept = np.abs(z) >= np.sort(np.abs(z))[-int(np.ceil(share * size))]
    np.testing.assert_allclose(decoded, kept * np.sign(z) * np.abs(z[kept]).mean(), rtol=1e-5)


def test_a_ternary_payload_has_a_head_and_a_sign_a_remainder_and_a_quotient_for_each_value():
    z = np.zeros(256, np.float32)
    z[[0, 1, 70, 255]] = 1  # The gaps are 0, 0, 68 and 184, and a remainder has 5 bits.
    assert sparse_ternary(z, 4 / 256)[1] == 4 + -(-(4 * (1 + 5) + 1 + 1 + 3 + 6) // 8)


@pytest.mark.parametrize("share", [0.001, 0.01, 0.05])
def test_a_ternary_payload_is_close_to_its_entropy(share):
    z = np.random.default_rng(0).standard_normal(200_000, np.float32)
    places = -(share * np.log2(share) + (1 - share) * np.log2(1 - share))
    assert 8 * sparse_ternary(z, share)[1] == pytest.approx(z.size * (places + share), rel=0.03)


def test_stc_counts_its_payloads_and_passes_them_on():
    run = finished(ONE_ROUND | {"training.algorithm": "stc"})
    uploads = np.array(run.algorithm.uploads)
    assert (uploads < 0.01 * 12 / 8 * run.layout.size() + 8).all()
    assert (abs(run.traffic.sent - uploads) < FRAMING).all()
    assert (abs(run.traffic.received - 3 * uploads.mean()) < FRAMING).all()


def test_sparseloco_sends_the_largest_of_each_block_at_four_levels_a_tensor():
    shapes = {"kernel": (70, 5, 20), "quiet": (5000,), "scalar": (), "zeros": (3, 3)}
    layout = Layout.of(Tensor(name, shape) for name, shape in shapes.items())
    z = np.random.default_rng(0).standard_normal(layout.size(), np.float32)
    given = layout.views(z)
    given["quiet"] *= 1e-9
    given["zeros"][:] = 0
    got = layout.views(block_top_k(z, layout, 1 / 32)[0])
    sides = [np.s_[:64], np.s_[64:]]
    blocks = [(given["kernel"], got["kernel"], (a, b)) for a in sides for b in sides]
    blocks += [(given["quiet"], got["quiet"], (0, b)) for b in (np.s_[:4096], np.s_[4096:])]
    for *tensors, where in blocks:
        values, sent = (t.reshape(70 if t.ndim > 1 else 1, -1)[where].ravel() for t in tensors)
        largest = np.argsort(-np.abs(values))[: -(-values.size // 32)]
        assert set(np.flatnonzero(sent)) == set(largest)
        np.testing.assert_allclose(sent[largest], values[largest], rtol=0.45)
    assert len(np.unique(got["kernel"])) == len(np.unique(got["quiet"])) == 5
    assert got["scalar"] == given["scalar"] and not got["zeros"].any()
    assert not block_top_k(0 * z, layout, 1 / 32)[0].any()


def test_sparseloco_pays_two_bits_a_value_and_the_entropy_of_its_place():
    layout, share = Layout.of([Tensor("w", (512, 512))]), 1 / 32
    _, size = block_top_k(np.random.default_rng(0).standard_normal(512**2, "f"), layout, share)
    places = -(share * np.log2(share) + (1 - share) * np.log2(1 - share))
    assert 8 * size == pytest.approx(512**2 * (places + 2 * share), rel=0.02)
    run = finished(ONE_ROUND | {"training.algorithm": "sparseloco"})
    uploads = np.array(run.algorithm.uploads)
    assert (abs(run.traffic.sent - uploads) < FRAMING).all()
    assert (abs(run.traffic.received - 3 * uploads.mean()) < FRAMING).all()


def test_powersgd_sends_two_thin_factors_of_each_matrix():
    run = finished(ONE_ROUND | {"training.algorithm": "powersgd", "training.powersgd-rank": 3})
    values = sum(3 * sum(t.shape) if t.shape[1:] else t.size for t in run.layout.tensors)
    for count in (*run.traffic.sent, *run.traffic.received):
        assert 0 < count - 4 * values < FRAMING
    assert run.settings()["powersgd_rank"] == 3


def test_powersgd_steps_by_a_power_iteration_and_keeps_the_rest():
    ours, exact = (
        simulation(ONE_ROUND | {"training.algorithm": a}) for a in ("powersgd", "fedavg")
    )
    start, q = ours.models.x[0].copy(), ours.algorithm.q["hidden.weight"].astype(float)
    ours.step()
    exact.step()
    step, whole = start - ours.models.x[0], start - exact.models.x[0]
    np.testing.assert_allclose(step + ours.algorithm.e.mean(axis=0), whole, atol=1e-6)
    step, whole = (ours.layout.views(each)["hidden.weight"] for each in (step, whole))
    np.testing.assert_allclose(step, whole @ q @ np.linalg.pinv(whole @ q) @ whole, atol=1e-6)
