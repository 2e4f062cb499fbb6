"""Keeps an app's statistics valid: variances, counts and probabilities must not become negative.

An app's weights come without a word on what they are. But a mean of values that are not negative
is not negative either, so uncompressed training keeps such a tensor valid, and so must the codec.
"""

import numpy as np

from beer_flwr.core.layout import Layout, Vector

_ROUNDING = 1e-6  # of a tensor's largest value. A zero may have come out so far below zero
_ROOM = 8  # times the most that is sent. A tensor whose values are all further from zero is safe


def fragile_tensors(
    layout: Layout, x: Vector, update: Vector, e: Vector, g: Vector, ahead: float, lr: float = 1
) -> set[str]:
    """The tensors that compression could take below zero, which must travel exactly.

    The app has trained from `x - lr * ahead * e`, and has moved that by `-lr * update`. Of each
    tensor that it has left non-negative, this drops from the backlog `e` what the app has not seen.
    """
    fragile, end = set(), 0
    for name, own in layout.views(x).items():
        end += own.size
        if not own.size or own.min() < -_ROUNDING * own.max():
            continue
        at, values = slice(end - own.size, end), own.ravel()
        move = ahead * e[at] + update[at]
        trained = values - lr * move
        lowest = min(values.min(), trained.min())
        if lowest >= -_ROUNDING * trained.max():
            e[at] *= np.float32(ahead)
            if _ROOM * lr * np.abs(move - g[at]).max() > max(0, lowest):
                fragile.add(name)
    return fragile
