"""Chooses the parts of a payload: those of the largest step that keeps a share of the energy."""

import math
from collections.abc import Sequence

import numpy as np

from beer_flwr.core.compressors.lowrank import patches
from beer_flwr.core.compressors.lowrank.candidates import Plain, Rotated
from beer_flwr.core.compressors.lowrank.directions import leading, starting_directions
from beer_flwr.core.compressors.lowrank.parts import GAINS_PER_OCTAVE, Part, Shape
from beer_flwr.core.compressors.lowrank.quantize import measure
from beer_flwr.core.layout import Array, Tensor, Vector
from beer_flwr.core.random import Seeds

Hints = dict[str, Array]

_CODED_PEAKS = (2.0**-80, 2.0**100)  # beyond these, a decoder's float32 could run out of range
_SAFE_PEAKS = (2.0**-20, 2.0**20)  # and beyond these, the power steps' could
_MAX_ROTATED_SHARE = 0.995
_ROTATION_MARGIN = 3e-4  # the energy that products keep is known to a smaller fraction than this
_MIN_ROTATED_SIDE = 4
_LARGE_MATRIX = 2**18  # from so many values on, a second power step is not worth its time
_TOLERANCE = 0.04
_PATIENCE, _MAX_TRIES = 6, 40


def choose_parts(
    tensors: Sequence[Tensor], matrices: Sequence[Vector], share: float, seed: Seeds, hints: Hints
) -> list[Part] | None:
    """None if only the exact values will do."""
    energies, peaks = zip(*map(measure, matrices), strict=True)
    energy, peak = sum(energies), max(peaks)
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
    candidates = []
    for tensor, matrix, own_energy, own_peak in zip(
        tensors, matrices, energies, peaks, strict=True
    ):
        rotated = None
        if rotates and min(matrix.shape) >= _MIN_ROTATED_SIDE and own_energy > 1e-9 * energy:
            rotated = _rotate(tensor, matrix, own_energy, own_peak, share, seed, hints)
        candidates.append(rotated or Plain(matrix, own_peak))
    target = share * (1 + _ROTATION_MARGIN) if rotates else share + 0.01 * (1 - share)
    parts = _search(candidates, energy, target, hints)
    for tensor, part in zip(tensors, parts or (), strict=False):
        if f"directions/{tensor.name}" in hints:
            hints[f"rank/{tensor.name}"] = np.array(len(part.factors.gains) if part.factors else 0)
    return parts


def _rotate(
    tensor: Tensor,
    matrix: Vector,
    energy: float,
    peak: float,
    share: float,
    seed: Seeds,
    hints: Hints,
) -> Rotated | None:
    shape = Shape(*matrix.shape)
    earlier, used = hints.get(f"directions/{tensor.name}"), hints.get(f"rank/{tensor.name}")
    if earlier is None or used is None:
        rank, earlier, steps = int(8 + 120 * share**3), None, 3
    else:
        rank, steps = 3 * int(used) // 2 + 4, 1 if shape.size >= _LARGE_MATRIX else 2
    rank = min(rank, shape.max_rank)
    # A few random directions find what is orthogonal to all earlier ones.
    start = starting_directions(earlier, rank, min(shape), seed)
    found = leading(matrix.T if shape.is_tall else matrix, start, steps)
    if found is None:
        hints.pop(f"directions/{tensor.name}", None)
        return None
    hints[f"directions/{tensor.name}"] = found.directions[: max(1, rank - 2)]
    return Rotated(matrix, energy, peak, found, _patch(tensor, shape, found.coefficients, hints))


def _patch(tensor: Tensor, shape: Shape, coefficients: Vector, hints: Hints) -> int:
    sides = patches.possible_sides(max(shape))
    # The transform would smear values into an embedding's unused rows.
    if not sides or (shape.is_tall and (tensor.by_row or not coefficients[0].all())):
        return 1
    scores = patches.likeness(coefficients[:4], sides)
    earlier = hints.get(f"likeness/{tensor.name}", scores)
    scores = hints[f"likeness/{tensor.name}"] = 0.9 * earlier + 0.1 * scores
    return patches.best_side(scores, sides)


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
