"""Telling an update that is mostly noise, as under differential privacy, from its spectrum.

`lowrank` holds back the weak directions, and in such an update those have much of the signal.
"""

import numpy as np

from beer_flwr.flower.arrays import Arrays

_SHORTEST_SIDE, _ROWS, _COLUMNS = 16, 128, 1024
_MOSTLY = 0.4


def is_mostly_noise(update: Arrays) -> bool:
    """Whether a corner of the update's largest matrix has a flat spectrum.

    The median squared singular value over the mean one is about 0.9 for white noise, and near 0
    for a sum of gradients.
    """
    matrices = [a.reshape(len(a), -1) for a in update.values() if a.ndim > 1 and a.any()]
    wide = [m.T if len(m) > m.shape[1] else m for m in matrices if min(m.shape) >= _SHORTEST_SIDE]
    if not wide:
        return False
    corner = max(wide, key=np.size)[:_ROWS, :_COLUMNS].astype(np.float64)
    energies = np.linalg.eigvalsh(corner @ corner.T)
    return bool(np.median(energies) > _MOSTLY * energies.mean())
