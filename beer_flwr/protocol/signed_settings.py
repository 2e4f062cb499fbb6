"""Checking a relay's recipe against the `[training]` sections that the admin has signed."""

import math
from collections.abc import Iterator, Sequence

from beer_flwr.core.compressors import LOWRANK
from beer_flwr.core.step.settings import MESH, NODE_ALGORITHMS, Recipe, Training
from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe, decode_training

_CHECKED_APART = ("rounds", "lr", "schedule", "consensus_rounds", "compressor")


def signed_recipe(message: pb.Recipe, charter: pb.Charter) -> Recipe:
    """Decodes a recipe that the charter allows. One from an earlier release allows any."""
    recipe = decode_recipe(message)
    if charter.trainings:
        require_signed(recipe, [*map(decode_training, charter.trainings)])
    return recipe


def require_signed(recipe: Recipe, signed: Sequence[Training]) -> None:
    """Raises PayloadError unless each value is one that the admin has set, or has left at "auto".

    `signed` has every section that the run has had, since a change takes effect only later.
    """
    for key, value in _values(recipe, signed[-1]):
        allowed = [getattr(each, key) for each in signed]
        if key == "lr" and set(allowed) == {None}:
            allowed = [recipe.lr]  # The nodes' tasks choose it, but nobody has changed it.
        if not any(_fits(value, each) for each in allowed):
            key = key.replace("_", "-")
            raise PayloadError(f"training.{key} = {value}, which the admin has not signed")


def _values(recipe: Recipe, training: Training) -> Iterator[tuple[str, object]]:
    """What the recipe says, by the keys of a fleet file."""
    variant = NODE_ALGORITHMS[training.algorithm or MESH]
    if recipe.mesh != (training.algorithm == MESH):
        yield "algorithm", MESH if recipe.mesh else "another"
    if variant.compressed:
        yield "compressor", recipe.compressor
    for key, value in recipe.settings().items():
        if hasattr(training, key) and key not in _CHECKED_APART:
            yield key, value
    yield "lr", recipe.lr
    if not recipe.phases:  # Otherwise it may have been stopped, at any round.
        yield "rounds", recipe.rounds
    for phase in recipe.schedule:
        yield "lr", recipe.lr * phase.scale
        yield "schedule", "decay" if phase.horizon else "constant"
        if phase.horizon:
            yield "rounds", phase.horizon


def _fits(value: object, signed: object) -> bool:
    if isinstance(value, float) and isinstance(signed, float):
        return math.isclose(value, signed, rel_tol=1e-9)
    return signed in (None, value) or signed == LOWRANK == str(value).partition(":")[0]
