"""Chooses the parts of a payload: those of the largest step that keeps a share of the energy."""

import math
from collections.abc import Sequence

import numpy as np

from beer_flwr.core.compressors.lowrank import directions, patches
from beer_flwr.core.compressors.lowrank.candidates import Plain, Rotated
from beer_flwr.core.compressors.lowrank.parts import GAINS_PER_OCTAVE, Hints, Part
from beer_flwr.core.compressors.lowrank.quantize import measure
from beer_flwr.core.layout import Tensor, Vector
from beer_flwr.core.random import Seeds

_CODED_PEAKS = (2.0**-80, 2.0**100)  # beyond these, a decoder's float32 could run out of range
_SAFE_PEAKS = (2.0**-20, 2.0**20)  # and beyond these, the power steps' could
_MAX_ROTATED_SHARE = 0.995
_ROTATION_MARGIN = 3e-4  # the energy that products keep is known to a smaller fraction than this
_MIN_ROTATED_SIDE = 4
_REFITS = 3
_REFITTED_MODELS = range(2**13, 2**21)  # sizes at which the bytes saved are worth the time
_REFITTED_SHARE = 0.02  # and the least share of the energy at which a matrix's are
_TOLERANCE = 0.06  # of the share or the rest, whichever is less. So much more may be kept
_PATIENCE, _MAX_TRIES = 5, 40


def choose_parts(
    tensors: Sequence[Tensor], matrices: Sequence[Vector], share: float, seed: Seeds, hints: Hints
) -> list[Part] | None:
    """None if only the exact values will do."""
    measures = [measure(matrix) for matrix in matrices]
    energy, peak = sum(own for own, _ in measures), max(own for _, own in measures)
    if peak == 0:
        return [Part()] * len(matrices)
    if not _CODED_PEAKS[0] < peak < _CODED_PEAKS[1]:
        return None
    if not _SAFE_PEAKS[0] < peak < _SAFE_PEAKS[1]:
        octaves = math.frexp(peak)[1]
        scaled = [matrix * np.float32(2.0**-octaves) for matrix in matrices]
        parts = choose_parts(tensors, scaled, share, seed, hints)
        return parts and [_amplified(part, GAINS_PER_OCTAVE * octaves) for part in parts]

    rotates = share <= _MAX_ROTATED_SHARE
    refits = _REFITS if sum(matrix.size for matrix in matrices) in _REFITTED_MODELS else 0
    candidates = []
    for tensor, matrix, (own_energy, own_peak) in zip(tensors, matrices, measures, strict=True):
        candidate = Plain(matrix, own_peak)
        if rotates and min(matrix.shape) >= _MIN_ROTATED_SIDE and own_energy > 1e-9 * energy:
            leading = directions.find(tensor.name, matrix, share, seed, hints)
            if leading:
                patch = patches.choose_side(tensor, leading.coefficients, hints)
                own_refits = refits if own_energy > _REFITTED_SHARE * energy else 0
                candidate = Rotated(matrix, own_energy, own_peak, leading, patch, own_refits)
        candidates.append(candidate)
    target = share * (1 + _ROTATION_MARGIN) if rotates else share + 0.01 * (1 - share)
    parts = _search(candidates, energy, target, hints)
    for tensor, candidate, part in zip(tensors, candidates, parts or (), strict=False):
        if isinstance(candidate, Rotated):
            directions.note_rank(tensor.name, len(part.factors.gains) if part.factors else 0, hints)
    return parts


def _search(
    candidates: Sequence[Plain], energy: float, target: float, hints: Hints
) -> list[Part] | None:
    """Secant steps on the odds of the kept share, which follow a power of the step closely."""
    ceiling = target + _TOLERANCE * min(target, 1 - target)
    aim = _log_odds((target + ceiling) / 2)
    size, norm = sum(each.matrix.size for each in candidates), math.sqrt(energy)
    position = float(hints.get("step", 0.5 * math.log(12 * (1 - target) / (target * size))))
    fine, coarse = -math.inf, math.inf  # logarithms of steps that keep enough, and too little
    best, last = None, None
    for tries in range(1, _MAX_TRIES):
        choices = [each.at(norm * math.exp(position)) for each in candidates]
        kept = sum(choice.kept for choice in choices) / energy
        if kept >= target:
            fine, best = position, [choice.part for choice in choices]
        else:
            coarse = position
        is_close = target <= kept <= ceiling or coarse - fine < 0.01
        if best and (is_close or (tries >= _PATIENCE and coarse - fine < 0.1)):
            break
        excess = _log_odds(kept) - aim
        slope = (last[1] - excess) / (position - last[0]) if last else 3.0
        last = position, excess
        position += min(max(excess / min(max(slope, 1), 12), -1), 1)
        if not fine < position < coarse or (tries >= _PATIENCE and coarse - fine < math.inf):
            position = (fine + coarse) / 2
    if best:
        hints["step"] = np.array(fine)
    return best


def _log_odds(share: float) -> float:
    return math.log(max(share, 1e-300) / max(1 - share, 1e-15))


def _amplified(part: Part, gain: int) -> Part:
    factors, direct = part.factors, part.direct
    return Part(
        factors._replace(gains=factors.gains + gain) if factors else None,
        direct._replace(gain=direct.gain + gain) if direct else None,
    )
