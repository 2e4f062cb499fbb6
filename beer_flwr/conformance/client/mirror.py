"""What the subject's state must be, as far as the graph and the mesh agree.

A mirror runs the core's own step, but with the payloads that the subject has really sent. So it
checks any encoder, and does not drift from a subject that rounds differently.
"""

from typing import Any

from beer_flwr.conformance.client.checks import CheckingCodec, require_size
from beer_flwr.conformance.client.recipes import INDEX
from beer_flwr.conformance.script import require_equal
from beer_flwr.core.compressors import Codec, Payload
from beer_flwr.core.layout import Model, Vector
from beer_flwr.core.random import node_seed
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.state import Delta
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.tasks.objective import LocalSteps, Objective


class Mirror:
    """The task, the recipe and the model that the subject must have."""

    def __init__(self, task: Conformance, recipe: Recipe, *, exact: bool) -> None:
        """An `exact` subject has promised the reference's bits."""
        self.layout, self.recipe, self.exact = task.layout, recipe, exact
        self.weight = recipe.weight("the subject", task.num_examples)
        self.seed = node_seed(recipe.seed, INDEX)
        self._objective = Objective(task, "the subject")
        self.round, self.model = 0, task.initial_model()

    def gradient(self, start: Model, correction: Vector | None = None) -> Vector:
        """The gradient of the next round. The task changes the buffers of `start`."""
        steps = LocalSteps.of(self.recipe, self.round + 1, correction)
        return self._objective.gradient(start, steps)[1]

    def checking(self, codec: Codec, seen: Payload, name: str) -> Any:
        """A stand-in for the codec, which checks this payload of the next round."""
        return CheckingCodec(codec, seen, f"the {name} of round {self.round + 1}", self.exact)

    def check_header(self, seen: Delta, gradient: Vector) -> None:
        """Checks the weight and the size that a delta declares."""
        require_equal(seen.weight, self.weight, "A10", "the weight")
        if self.recipe.guard:
            require_size(float(seen.size), gradient, "G1", f"the size of delta {seen.round}")
