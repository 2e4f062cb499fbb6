"""What each delta of a round counts for on the mesh: `weigh` of section 17 (G7)."""

import math

from wire import value_of, weight_of


def typical(values):
    return sorted(values)[len(values) // 2] if len(values) >= 3 else 0


def weigh(recipe, phi, heads, memory):
    """The members' shares, the part of each delta that is kept, and the next `memory`."""
    strikes, old = memory or ([], (0, 0, 0))
    weights = [weight_of(h) if recipe.weigh_examples else float(weight_of(h) > 0) for h in heads]
    active = [j for j, head in enumerate(heads) if head.size and weights[j]]
    size = typical([value_of(heads[j].size) for j in active])
    length = typical([value_of(heads[j].length) for j in active])
    weight = typical([weights[j] for j in active])
    if not size:
        size, length, weight = min(2 * old[0], 2.0**127), min(2 * old[1], 2.0**127), old[2]
    most, total, kept = 3 if recipe.long_rounds else 20, 0, [1] * len(heads)
    strikes = strikes.copy() if len(strikes) == len(heads) else [0] * len(heads)
    for j, head in enumerate(heads):
        allowance = math.sqrt(max(1, weights[j] / weight)) if weight else 1
        limit, own = recipe.guard * max(size * phi, length) * allowance, value_of(head.length)
        if 0 < limit < own:
            kept[j] = (limit / own) * (limit / own)
        if kept[j] >= 0.5:
            strikes[j] = max(0, strikes[j] - 1)
        else:
            strikes[j] = strikes[j] + 1 if strikes[j] + 1 < most else 2 * most
        if strikes[j] >= most:
            weights[j] = kept[j] = 0
        total += weights[j]
    return [n / total if total else 0 for n in weights], kept, (strikes, (size, length, weight))
