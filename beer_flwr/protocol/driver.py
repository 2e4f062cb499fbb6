"""The one loop that does a node's duties, for the real client and for the fault simulator."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Model
from beer_flwr.protocol.exchange import Round
from beer_flwr.protocol.node import Duty, Node


class Chores(Protocol):
    """All but `holding` run while the node is free to hear its relay.

    Only the driver's steps change a model's values, so the chores need no copy of it.
    """

    def now(self) -> float: ...

    def holding(self) -> AbstractContextManager[None]:
        """Gives sole use of the node, and afterwards sends what it has to say."""

    def store(self, round_: int, model: Model, shared: Mapping[str, Array]) -> bool:
        """Whether the checkpoint is on disk now. `shared` is the mesh's state beside the model."""

    def stepped(self, round_: int, model: Model) -> None: ...

    def save(self, model: Model) -> None:
        """The run's result. The fleet is told only afterwards."""


def advance(node: Node, chores: Chores) -> Round | Duty:
    """Until there is a gradient to compute, or the duty is to WAIT or to LEAVE."""
    while True:
        with chores.holding():
            node.busy_since, duty = None, node.duty()
            if duty is Duty.COMPUTE:
                return node.begin_round(chores.now())
            if duty in (Duty.WAIT, Duty.LEAVE):
                return duty
            if duty is Duty.CHECKPOINT and node.skips_checkpoint(chores.now()):
                continue
            completed = duty is Duty.STEP and node.step()
            round_, model, ending = node.round, node.model, node.ending
            node.busy_since = chores.now()  # a chore that hangs is a stall, as a gradient is
        if completed:
            chores.stepped(round_, model)
        if duty is not Duty.STEP:
            checkpoint(node, chores)
        if duty is Duty.SAVE:
            chores.save(model)
            with chores.holding():
                node.saved(ending)


def checkpoint(node: Node, chores: Chores) -> None:
    with chores.holding():
        round_, model, due = node.round, node.model, node.may_checkpoint
        shared = node.mesh.checkpoint_parts() if node.mesh and due else {}
    began = chores.now()
    stored = (
        due
        and is_finite(model.x)
        and is_finite(model.buffers)
        and chores.store(round_, model, shared)
    )
    seconds = chores.now() - began
    with chores.holding():
        node.checkpointed(round_ if stored else None, seconds)
