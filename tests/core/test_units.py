"""How soon a value gets through `lowrank` does not depend on its units, and zeros stay zero."""

import numpy as np
import pytest

from beer_flwr.core.compressors import make_codec
from beer_flwr.core.layout import Layout, Tensor
from beer_flwr.core.step.statistics import fragile_tensors
from beer_flwr.errors import ConfigError

SEED = np.array(3, np.uint64)
LAYOUT = Layout.of(
    [Tensor("bias", (300,)), Tensor("conv", (24, 8, 3, 3)), Tensor("tall", (150, 32))]
)


def update_of(layout, rng):
    """A few strong directions under as much noise."""
    z = rng.normal(size=layout.size()).astype(np.float32)
    for view in layout.views(z).values():
        if view.ndim > 1:
            left, right = (rng.normal(size=(3, n)) for n in (len(view), view[0].size))
            view += (left.T @ right / 2).reshape(view.shape)
    return z


class Sender:
    """Plain error feedback."""

    def __init__(self, layout, name="lowrank:30%", x=None):
        self.codec, self.hints = make_codec(name, layout), {}
        self.backlog = np.zeros(layout.size(), np.float32)
        self.x = np.ones_like(self.backlog) if x is None else x

    def send(self, update, **options):
        self.codec.observe(self.x, update, self.hints)
        self.backlog += update
        self.payload = self.codec.compress(self.backlog, SEED, self.hints, **options)
        sent = np.empty_like(update)
        self.codec.sum_all(sent, [self.payload], [1])
        self.backlog -= sent
        return sent


def random_units(rng):
    """For each tensor, and for some of its rows and columns, up to 10,000 either way."""
    units = np.empty(LAYOUT.size(), np.float32)
    for view in LAYOUT.views(units).values():
        matrix = view.reshape(len(view), -1)
        rows, columns = (
            10 ** (rng.uniform(-4, 4, n) * (rng.random(n) < rng.choice([0, 0.1, 1])))
            for n in matrix.shape
        )
        matrix[...] = 10 ** rng.uniform(-4, 4) * np.outer(rows, columns)
    return units


def lags(update, units, rounds=60):
    """By how many rounds each row and column of a steady update is behind, at its own scale."""
    sender = Sender(LAYOUT)
    for _ in range(rounds):
        sender.send(update * units)
    behind, found = LAYOUT.views(sender.backlog / units), []
    for name, values in LAYOUT.views(update).items():
        rest, own = (each.reshape(len(values), -1) for each in (behind[name], values))
        if values.ndim == 1:
            found.append(np.abs(rest[:, 0]) / np.maximum(np.abs(values), values.std()))
        for axis in (0, 1) * (values.ndim > 1):
            found.append(np.linalg.norm(rest, axis=axis) / np.linalg.norm(own, axis=axis))
    return np.concatenate(found)


@pytest.mark.parametrize("seed", range(12))
def test_the_units_of_tensors_rows_and_columns_change_the_worst_lag_at_most_tenfold(seed):
    rng = np.random.default_rng(seed)
    update = update_of(LAYOUT, rng)
    plain, rescaled = lags(update, 1), lags(update, random_units(rng))
    assert rescaled.max() < 10 * plain.max()
    assert 1 / 2 < np.median(rescaled / plain) < 2


def test_a_tensor_times_a_power_of_two_changes_nothing_else():
    update, units = update_of(LAYOUT, np.random.default_rng(0)), np.ones(LAYOUT.size(), "f4")
    LAYOUT.views(units)["conv"][...] = 2.0**13
    np.testing.assert_array_equal(
        Sender(LAYOUT).send(update * units), Sender(LAYOUT).send(update) * units
    )


@pytest.mark.parametrize("pattern", ["scattered", "rows", "columns", "diagonal"])
def test_pruned_weights_stay_zero(pattern):
    layout, rng = Layout.of([Tensor("w", (40, 14 * 14))]), np.random.default_rng(0)
    mask = {
        "scattered": rng.random((40, 196)) < 0.1,
        "rows": np.repeat(rng.random((40, 1)) < 0.5, 196, axis=1),
        "columns": np.tile(rng.random(196) < 0.8, (40, 1)),
        "diagonal": 1 - np.eye(40, 196),
    }[pattern].ravel()
    sender = Sender(layout, x=mask.astype(np.float32))
    for size in (1, 1, 0, 1, 1):  # a batch that is skipped has no update
        picture = size * rng.normal(size=(14, 14)).cumsum(axis=0).cumsum(axis=1)
        sent = sender.send((np.outer(rng.normal(size=40), picture).ravel() * mask).astype("f4"))
        assert sent.any() and not sent[mask == 0].any()


def test_with_a_budget_the_bytes_do_not_grow_as_the_backlog_fills_with_noise():
    layout, rng = Layout.of([Tensor("w", (400, 600))]), np.random.default_rng(0)

    def sizes(name):
        sender = Sender(layout, name)
        return [(sender.send(update_of(layout, rng)), sender.payload.size)[1] for _ in range(40)]

    budgeted, unbounded = sizes("lowrank:15-30%"), sizes("lowrank:30%")
    assert max(budgeted[20:]) < 1.1 * max(budgeted[:8])
    assert max(budgeted) < 0.22 * layout.size() / 8 < 0.7 * max(unbounded[20:])


def test_a_flush_leaves_little_behind_and_an_exact_tensor_nothing():
    sender, update = Sender(LAYOUT), update_of(LAYOUT, np.random.default_rng(0))
    sender.send(update, exact={"conv"}, flush=0.97)
    assert not LAYOUT.views(sender.backlog)["conv"].any()
    assert 0 < np.square(sender.backlog).sum() < 0.05 * np.square(update).sum()


def test_rows_that_rest_cost_next_to_nothing_once_they_are_sent():
    layout, rng = Layout.of([Tensor("table", (2000, 16))]), np.random.default_rng(0)
    sender, sizes = Sender(layout), []
    for rows in np.arange(2000).reshape(100, 20):
        update = np.zeros((2000, 16), np.float32)
        update[rows] = rng.normal(size=(20, 16))
        sender.send(update.ravel())
        sizes.append(sender.payload.size)
    assert np.mean(sizes[-20:]) < 4 * 20 * 16 / 3


@pytest.mark.parametrize(
    ("x", "trained", "is_fragile"),
    [
        ([90, 100], [0.5, 1], True),  # variances of new data
        ([1e-6, 100], [1e-6, 99], True),  # an error of a large value could land on a small one
        ([0, 0], [3, 0], True),  # counts
        ([1, 1.1], [1.01, 1.08], False),  # the gains of a normalization layer
        ([1, -1], [0.5, 1], False),
        ([1, 0.1], [1, -0.1], False),  # the app itself takes it below zero
    ],
)
def test_a_tensor_travels_exactly_if_compression_could_make_it_negative(x, trained, is_fragile):
    x, trained, zeros = np.float32(x), np.float32(trained), np.zeros(2, np.float32)
    found = fragile_tensors(Layout.flat(2), x, x - trained, zeros.copy(), zeros, ahead=0.7)
    assert found == ({"x"} if is_fragile else set())


@pytest.mark.parametrize("name", ["lowrank:30-15%", "lowrank:-15%", "lowrank:15-", "lowrank:0-5%"])
def test_shares_that_make_no_range_are_refused(name):
    with pytest.raises(ConfigError, match="the least and the most"):
        make_codec(name, LAYOUT)
