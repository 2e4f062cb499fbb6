"""An aggregator of the mesh sums the deltas below it, and compresses the sum again.

    S = sum(kept_j * q_j)                               kept_j is the guard's, see clipping.py
    Q = C2(sum_kappa * E + S);  E += S - Q              E is what it has not passed on yet

The sums of lower aggregators go into `S` as they are. While `E` is zero and nothing is clipped, the
payloads themselves are passed on if there are at most two, or a few that are no longer than `Q`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.compressors import Payload, make_codec
from beer_flwr.core.compressors.lowrank.budgets import budgets_of
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Layout, Role, Vector
from beer_flwr.core.random import Seeds, outputs
from beer_flwr.core.step.clipping import (
    FEWEST_TO_JUDGE,
    Typical,
    after_strike,
    most_plausible_peak,
    peak_of,
)
from beer_flwr.core.step.decision import combine
from beer_flwr.core.step.guard import most_strikes, size_of
from beer_flwr.core.step.mesh import EXACT, FADE, FADE_ROUNDS, FLUSH, Sum, as_float32
from beer_flwr.core.step.settings import Recipe, with_sums
from beer_flwr.core.step.stages import round_seeds
from beer_flwr.core.step.state import NOT_FINITE, Delta
from beer_flwr.errors import DivergedError, PayloadError, payload_number

_MOST_PAYLOADS = 8
_SUM_BUDGET = 2  # times a delta's
_FEW_PAYLOADS = 2  # a second compression of so few would add lag, and save next to nothing

Input = Delta | Sum


@dataclass(frozen=True)
class _Record:
    """What an aggregator remembers of a member."""

    strikes: int = 0
    weight: float = 0  # that its estimate may still stand for
    to_fade: int = 0  # rounds that its estimate would take to fade, if it stopped counting now


class Aggregator:
    """Sums a round's deltas and compresses the sum, with a backlog of its own.

    It needs no model, so it can sum while its node's own gradient is late.
    """

    def __init__(self, recipe: Recipe, layout: Layout, seed: Seeds) -> None:
        self.recipe = recipe
        self.has_parent = False  # then no member downloads its sums, and it holds little back
        self.E: Vector | None = None  # while it is zero
        self.typical = Typical()  # in its last sum
        complete = recipe if recipe.sum_compressor else with_sums(recipe, layout)
        self._codec, self._kappa = make_codec(complete.sum_compressor, layout), complete.sum_kappa
        self._names = [tensor.name for tensor in layout.select(Role.TRAINED)]
        self._size, self._seed = layout.size(), seed
        self._budgets = budgets_of(layout) if recipe.averages_models else {}
        self._longest = 0  # the bits of the longest of the last deltas
        self._hints: dict[str, Array] = {}
        self._care = b""  # as the last deltas have asked
        self._records: dict[str, _Record] = {}

    def weight_of(self, input_: Input) -> float:
        """The weight that a delta, or a lower aggregator's sum, adds to the total weight `W`."""
        if isinstance(input_, Sum):
            return input_.weight
        return self.typical.capped(self._declared(input_))

    @np.errstate(over="ignore", invalid="ignore")
    def sum(
        self, round_: int, inputs: Mapping[str, Input], absent_weight: float, *, fades: bool = False
    ) -> tuple[Sum, dict[str, float]]:
        """The sum of the inputs, in their order, and the share of each that the guard has kept.

        `absent_weight` is that of the children that are present but have sent nothing. A
        PayloadError has the `index` of the input at fault, and leaves everything as it was.
        """
        S = np.empty(self._size, np.float32)
        measures = self._measure(inputs, S)
        voices = [each.typical for each in inputs.values() if isinstance(each, Sum)]
        voices = [each for each in voices if each.size] * FEWEST_TO_JUDGE + [*measures.values()]
        typical = Typical.of(voices)
        typical = typical if typical.size else self.typical.aged()

        kept, weights, records = {}, {}, {}
        for name, each in inputs.items():
            if isinstance(each, Sum):
                kept[name], weights[name] = 1.0, each.weight
                fades |= each.fades
                continue
            last = self._records.get(name, _Record())
            judged = self._judge(round_, each, measures.get(name), typical, last)
            kept[name], weights[name], records[name] = judged
            fades |= records[name].to_fade < last.to_fade
        payloads = self._add_up(S, inputs, kept)

        self.typical = typical
        self._records |= records
        weight = as_float32(absent_weight + sum(weights.values()))
        given = [each for name, each in inputs.items() if kept[name] and _payloads(each)]
        if given:
            self._care = bytes(map(max, zip_longest(b"", *(e.care for e in given), fillvalue=0)))
            deltas = [each for each in given if isinstance(each, Delta)] or given
            self._longest = max(8 * sum(q.size for q in _payloads(each)) for each in deltas)
        is_whole = self.E is None and {*kept.values()} <= {0, 1} and len(payloads) <= _MOST_PAYLOADS
        counted = [
            isinstance(each, Sum) or bool(kept[name] and not each.is_pass)
            for name, each in inputs.items()
        ]
        proposals = [each.proposal for each in inputs.values()]
        total = Sum(
            round_,
            self._compress(round_, S, payloads if is_whole else None) if weight else (),
            weight,
            *self._mean_buffers(inputs, kept, weights),
            typical,
            combine(proposals, counted, by_majority=bool(self.recipe.guard)),
            fades and bool(self.recipe.beta),
            self._care,
        )
        return total, kept

    def take_back(self, total: Sum) -> None:
        """Returns a sum that never reached the log to the backlog."""
        if self.E is None:
            self.E = np.zeros(self._size, np.float32)
        self._codec.add_all(self.E, total.payloads, [1.0] * len(total.payloads))

    def fade(self, times: int) -> None:
        if times and self.E is not None:
            self.E *= np.float32(FADE**times)

    def _declared(self, delta: Delta) -> float:
        return float(delta.weight if self.recipe.weigh_examples else delta.weight > 0)

    def _measure(self, inputs: Mapping[str, Input], scratch: Vector) -> dict[str, Typical]:
        """The size, length and weight of each delta that the guard must judge, by its sender."""
        measures = {}
        for index, (name, each) in enumerate(inputs.items()):
            if self.recipe.guard and isinstance(each, Delta) and each.weight and not each.is_pass:
                with payload_number(index):
                    self._codec.sum_all(scratch, [each.q], [1.0])
                weight = self._declared(each)
                # After its weight has dropped, a member's deltas take back the larger estimate.
                unit = max(weight, self._records.get(name, _Record()).weight)
                measures[name] = Typical(float(each.size), size_of(scratch) / unit, weight)
        return measures

    def _judge(
        self, round_: int, delta: Delta, own: Typical | None, typical: Typical, last: _Record
    ) -> tuple[float, float, _Record]:
        """The share to keep of a member's delta, its weight, and its new record."""
        recipe, declared = self.recipe, self._declared(delta)
        kept = typical.kept(own, recipe.guard, recipe.delta_factor(round_)) if own else 1.0
        strikes = after_strike(last.strikes, kept, most_strikes(recipe))
        if strikes >= most_strikes(recipe) or not declared:
            kept = float(delta.is_pass and not declared)
            return kept, 0.0, replace(last, strikes=strikes, to_fade=max(0, last.to_fade - 1))
        weight = typical.capped(declared)
        record = _Record(strikes, max(weight, (1 - (recipe.beta or 1)) * last.weight), FADE_ROUNDS)
        return as_float32(kept * weight / declared), weight, record

    def _add_up(
        self, S: Vector, inputs: Mapping[str, Input], kept: Mapping[str, float]
    ) -> list[Payload]:
        """Sets `S`, and returns the payloads that are in it."""
        terms = [
            (index, payload, kept[name])
            for index, (name, each) in enumerate(inputs.items())
            for payload in _payloads(each)
            if kept[name]
        ]
        payloads = [payload for _, payload, _ in terms]
        try:
            self._codec.sum_all(S, payloads, [share for *_, share in terms])
        except PayloadError as error:
            error.index = terms[error.index][0]
            raise
        return payloads

    def _compress(self, round_: int, S: Vector, whole: list[Payload] | None) -> tuple[Payload, ...]:
        """The payloads to pass on for the sum `S`, which this overwrites.

        `whole` is the inputs' own payloads if they add up to all that is due. They are passed on as
        they are where a second compression would not pay.
        """
        recipe, codec = self.recipe, self._codec
        whole_bytes = sum(each.size for each in whole or ())
        if whole is not None and len(whole) <= _FEW_PAYLOADS and whole_bytes <= S.nbytes:
            return tuple(whole)

        care = dict(zip(self._names, self._care, strict=False))
        exact = {name for name, level in care.items() if level >= EXACT}
        codec.observe_sum({n: level for n, level in care.items() if n not in exact}, S, self._hints)
        # In the end only what `G` lacks is due: the last trainings have made up for the rest.
        kappa = recipe.beta if recipe.flushes(round_) else max(self._kappa, self.has_parent)
        if self.E is not None:
            kernels.chosen.descend(S, self.E, -kappa)
            self.E *= np.float32(1 - kappa)
        if not is_finite(S):
            raise DivergedError(NOT_FINITE)
        Q = self._encode(round_, S, exact)
        if whole is not None and whole_bytes <= sum(each.size for each in Q):
            return tuple(whole)
        if self.E is not None:
            S += self.E
        self.E = S if S.any() else None
        return Q

    def _encode(self, round_: int, z: Vector, exact: set[str]) -> tuple[Payload, ...]:
        """Compresses `z`, and leaves in it what the returned payloads do not carry.

        A payload of a fixed size cannot be given more bits, so further ones carry what is left.
        """
        codec, payloads = self._codec, []
        flush = FLUSH * (self.has_parent or self.recipe.flushes(round_))
        most = max(1, min(_MOST_PAYLOADS, z.nbytes // codec.size))
        enough = size_of(z) / 2
        # Deltas that are longer than their budgets are no fine-tuning, and the sum grows with them.
        times = _SUM_BUDGET * max(1, self._longest / (sum(self._budgets.values()) or 1))
        budgets = {} if self.has_parent else {n: times * bits for n, bits in self._budgets.items()}
        for seed in outputs(round_seeds(self._seed, round_, stream=1), most):
            payloads.append(
                codec.compress(z, seed, self._hints, exact=exact, flush=flush, budgets=budgets)
            )
            codec.add_all(z, payloads[-1:], [-1.0])
            if size_of(z) <= enough:
                break
        return tuple(payloads)

    def _mean_buffers(
        self, inputs: Mapping[str, Input], kept: Mapping[str, float], weights: Mapping[str, float]
    ) -> tuple[Vector, float]:
        """The weighted mean of the buffers of the unclipped members, and their total weight."""
        given = {name: each for name, each in inputs.items() if each.buffers.size}
        peaks = {name: peak_of(each.buffers) for name, each in given.items()}
        most = most_plausible_peak([*peaks.values()] if self.recipe.guard else [])
        total, weight = np.zeros(1), 0.0
        for name, each in given.items():
            is_sound = kept[name] == 1 and peaks[name] <= most
            own = each.buffers_weight if isinstance(each, Sum) else weights[name] * is_sound
            if own:
                total = total + own * each.buffers.astype(np.float64)
                weight += own
        if not weight:
            return np.zeros(0, np.float32), 0.0
        return (total / weight).astype(np.float32), as_float32(weight)


def _payloads(input_: Input) -> Sequence[Payload]:
    if isinstance(input_, Sum):
        return input_.payloads
    return () if input_.is_pass else (input_.q,)
