"""Choosing the noise, and charging each step, by Opacus's RDP accountant.

A run's noise and its number of steps are fixed at the node's first round, and are never changed.
So whatever a relay says about the rounds can waste the budget, but cannot exceed it.
"""

import logging
import math
import warnings
from functools import cache

import numpy as np
from opacus.accountants import RDPAccountant
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
from scipy.optimize import brentq

from beer_flwr.core.layout import Array
from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.ledger import NEW_BUDGET, History, Ledger, Record, Share
from beer_flwr.fleet.schema import PrivacySection
from beer_flwr.torch.privacy.randomness import normal

log = logging.getLogger(__name__)
warnings.filterwarnings("ignore", "Optimal order is the")  # it is, after the first few steps

Orders = tuple[float, ...]

_HIGH_ORDERS = (80, 96, 128, 192, 256, 384, 512, 768, 1024)  # a small epsilon needs them
_COUNT_NOISE = 50  # over epsilon. Telling the count then adds under 1% to a gradient's noise
_LEAST_LEFT = 0.1  # of the budget, for a further run. With less, it would send little but noise
_MOST_WRITES = 1000  # in a run. A longer one is charged several steps at a time
_LEAST_NOISE, _MOST_NOISE, _TOLERANCE = 0.1, 1e9, 1e-4


class PrivacyBudget:
    """Plans a run's noise, and charges its steps to the ledger before they are taken."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._settings = ledger, ledger.settings
        high = _HIGH_ORDERS if self._settings.epsilon < 1 else ()
        self._orders: Orders = (*RDPAccountant.DEFAULT_ALPHAS, *high)
        self._paid = 0  # steps that are charged, and not yet taken
        self._has_begun = False

    @property
    def record(self) -> Record:
        assert self._ledger.record
        return self._ledger.record

    @property
    def share(self) -> Share:
        return self.record.shares[-1]

    @property
    def steps_left(self) -> int:
        return self.share.allowed - self.share.charged + self._paid

    def begin_round(self, recipe: Recipe, number: int, examples: int, batch_size: int) -> None:
        if not (self._ledger.record and self.share.run == self._ledger.run):
            self._plan(recipe, examples, batch_size)
        if not self._has_begun:
            # Its ledger may have been lost, or be an old copy. So it pays for the rounds so far.
            self._charge((number - 1) * recipe.local_steps - self.share.charged)
            self._has_begun = True
        if not self.steps_left and not self._ledger.used_up:
            log.warning("%s has spent its privacy budget, and now only follows", self._ledger.name)
            self._ledger.used_up = True

    def spend(self) -> bool:
        """Pays for one step, before it reads any data. False if the budget is spent."""
        if not self.steps_left:
            return False
        if not self._paid:
            self._paid = self._charge(math.ceil(self.share.allowed / _MOST_WRITES))
        self._paid -= 1
        return True

    def _charge(self, steps: int) -> int:
        """Charges `steps`, or as many as are left, and returns their number."""
        if (steps := min(steps, self.share.allowed - self.share.charged)) > 0:
            record = self.record.model_copy(deep=True)
            record.shares[-1].charged += steps
            self._write(record)
        return steps

    def _plan(self, recipe: Recipe, examples: int, batch_size: int) -> None:
        ledger, settings = self._ledger, self._settings
        record = ledger.record.model_copy(deep=True) if ledger.record else self._counted(examples)
        # Later runs adapt to earlier ones, and such a budget holds only at one fixed order.
        orders = (record.order,) if record.shares else self._orders
        delta = settings.delta
        if delta == PrivacySection().delta:  # the default must be safe for any size of data
            delta = min(delta, 1 / record.examples)
        spent, floor = (_epsilon(h, delta, orders)[0] for h in (record.history, []))
        if record.shares and settings.epsilon - spent < _LEAST_LEFT * (settings.epsilon - floor):
            raise ConfigError(
                f"earlier runs have spent the privacy budget of {ledger.name}: epsilon "
                f"{record.epsilon:.3g} of {settings.epsilon:g}. {NEW_BUDGET}"
            )
        rate, steps = min(1.0, batch_size / record.examples), recipe.rounds * recipe.local_steps
        noise, record.order = _calibrated(
            settings.epsilon, delta, orders, tuple(record.history), rate, steps
        )
        record.shares.append(
            Share(
                run=ledger.run, noise_multiplier=noise, sample_rate=rate, allowed=steps, charged=0
            )
        )
        self._write(record)
        log.info(
            "%s keeps epsilon %g at delta %g: %d steps at a sample rate of %.3g and a noise "
            "multiplier of %.3g",
            *(ledger.name, settings.epsilon, delta, steps, rate, noise),
        )
        if delta > 1 / record.examples:
            log.warning(
                "privacy.delta is above 1 / %d, the examples of %s, which allows some to be "
                "exposed outright. Lower it.",
                *(record.examples, ledger.name),
            )

    def _counted(self, examples: int) -> Record:
        """A new record. The count gets noise, since others can tell it from the sample rate."""
        noise = _COUNT_NOISE / self._settings.epsilon
        count = max(1.0, examples + noise * normal(1).item())
        rounded = round(float(f"{count:.2g}"))  # so that like nodes share one calibration
        return Record(epsilon=0, examples=rounded, count_noise=noise, order=2, shares=[])

    def _write(self, record: Record) -> None:
        record.epsilon, _ = _epsilon(record.history, self._settings.delta, self._orders)
        self._ledger.write(record)


@cache
def _calibrated(
    epsilon: float,
    delta: float,
    orders: Orders,
    history: tuple[tuple[float, float, int], ...],
    rate: float,
    steps: int,
) -> tuple[float, float]:
    """The least noise with which `steps` further steps keep to `epsilon`, and its order."""

    def spent(log_noise: float) -> tuple[float, float]:
        return _epsilon([*history, (math.exp(log_noise), rate, steps)], delta, orders)

    def excess(log_noise: float) -> float:
        return math.log(max(spent(log_noise)[0] / epsilon, _TOLERANCE))

    least, most = math.log(_LEAST_NOISE), math.log(_MOST_NOISE)
    if excess(most) > 0:
        raise ConfigError("no noise can keep so small a privacy.epsilon. Raise it, or delta.")
    if excess(least) > 0:
        least = brentq(excess, least, most, xtol=_TOLERANCE) + 2 * _TOLERANCE
    assert excess(least) <= 0
    return math.exp(least), spent(least)[1]


def _epsilon(history: History, delta: float, orders: Orders) -> tuple[float, float]:
    """As `RDPAccountant.get_privacy_spent`, which would work out each step's cost anew."""
    costs = (steps * _cost(noise, rate, orders) for noise, rate, steps in history)
    total = sum(costs, np.zeros(len(orders)))
    epsilon, order = get_privacy_spent(orders=orders, rdp=total, delta=delta)
    return max(0.0, float(epsilon)), float(order)


@cache
def _cost(noise: float, rate: float, orders: Orders) -> Array:
    return np.asarray(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=orders))
