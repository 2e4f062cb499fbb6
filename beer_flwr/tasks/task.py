"""What a user writes: a factory that takes a NodeInfo and returns a Task."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from beer_flwr.core.layout import Array, Payload, Vector
from beer_flwr.core.step.settings import Preferences, Recipe


@dataclass(frozen=True)
class NodeInfo:
    """Which node a task is made for. `seed` is the run's, so it is the same on every node."""

    name: str
    index: int
    count: int
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)


class Task(Protocol):
    """One node's model and data. A task may also have any of these:

    - `evaluate(parameters) -> dict[str, float]`: metrics of a model.
    - `lr`, `momentum`: defaults for a fleet file that leaves them open.
    - `max_loss`: a loss past this means that the run has diverged.
    - `num_examples`: the size of this node's data, for `weighting = "examples"`. Read each round.
    - `label_counts`: how many of its examples have each label. Only a simulation's report reads it.
    - `roles`: names mapped to "embedding", "buffer" (changed in place by `gradient`) or "frozen".
    - `aliases`: names mapped to tuples of other names that a saved model may have for a tensor.
    - `begin_round(number)`: told the fleet's round, which counts from 1, before its gradients.
    - `end_round(number, parameters)`: told the node's model after each round, or after closing.
    - `prepare(recipe)`: told the run's settings before its first round. It may raise a ConfigError.
    - `export(parameters) -> dict[str, np.ndarray]`: what to save, if more than the parameters.
    - `stack(tasks) -> Stack | None`: given every node's task in order, their gradients in one call.
      The vector engine asks the first node's task. After None it asks node by node.
    - `own_optimizer`: an OwnOptimizer that takes the place of plain SGD, as `TorchTask` makes one.
    - `beside_optimizers = True`: it may share a mesh with nodes that have an optimizer, since
      theirs is plain SGD at the run's `lr`.
    - `shared_evaluation = True`: `evaluate` is the same on every node, so one can judge for all.
    - `is_app`, `is_sampled`, `is_noisy`: a Flower app's task says with these that a gradient is a
      whole local training, that the node rests in some rounds, and that its updates have noise.
    """

    def initial_parameters(self) -> dict[str, Array]:
        """The model to start from. Integer arrays stay on the node."""

    def gradient(
        self, parameters: dict[str, Array]
    ) -> tuple[float | None, dict[str, Array]] | None:
        """The loss on the next batch if it has one, and its gradient for each trained parameter.

        A task whose `num_examples` is 0 may return None, and so rests in this round.
        """


class OwnOptimizer(Protocol):
    """An optimizer in place of plain SGD, on the trained parameters as one vector."""

    @property
    def preferences(self) -> Preferences: ...

    def descend(self, x: Vector, v: Vector, factor: float) -> None:
        """Moves `x` in place for the gradient `v`, at that share of its learning rate."""

    def shared_state(self) -> Payload:
        """The state that a node gets when it joins a mesh."""

    def adopt_state(self, state: Payload) -> None: ...

    def private_state(self) -> Mapping[str, Array]:
        """The state that a checkpoint holds."""

    def restore(self, private_state: Mapping[str, Array]) -> None: ...


class Privacy(Protocol):
    """What a TorchTask's `make_private` returns. From then on its gradients have noise."""

    def begin_round(self, recipe: Recipe, number: int) -> None: ...


class Stack(Protocol):
    """The tasks of a whole fleet as one. It must draw the batches that they would draw alone."""

    def gradient(self, parameters: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        """Each node's loss and gradients.

        Losses, gradients, trained parameters and buffers have a leading axis of nodes. Frozen
        and integer arrays are the first node's, without that axis.
        """
