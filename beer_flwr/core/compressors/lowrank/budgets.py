"""The bits that a large model's tensors may take in a payload, while it is only fine-tuned."""

import math

from beer_flwr.core.layout import Layout, Role

_CHEAP_BITS = 8 * 1.2e6  # They take half a second at 20 Mbit/s.
_LEAST_BITS_A_SIDE = 240
_AMPLE_BITS = 3.2  # a value. No flush takes more


def budgets_of(layout: Layout) -> dict[str, float]:
    """The bits allowed to each tensor that could exceed them. A small model has few such tensors.

    Outer products cost in proportion to a matrix's sides, so budgets grow with the root of a size.
    """
    sides = {tensor.name: math.sqrt(tensor.size) for tensor in layout.select(Role.TRAINED)}
    each = max(_LEAST_BITS_A_SIDE, _CHEAP_BITS / (sum(sides.values()) or 1))
    return {name: each * side for name, side in sides.items() if each < _AMPLE_BITS * side}
