"""The one loop that does a node's duties, for the real client and for the fault simulator."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Model
from beer_flwr.protocol.node.exchange import Round
from beer_flwr.protocol.node.node import Duty, Node


class Runtime(Protocol):
    """What the driver needs from a device or a simulator: a clock, a lock and storage.

    All methods but `holding` run while the node is free to hear its relay. Only the driver's steps
    change a model's values, so the runtime needs no copy of it.
    """

    def now(self) -> float: ...

    def holding(self) -> AbstractContextManager[object]:
        """Gives sole use of the node, and afterwards sends what it has to say."""

    def store(self, round_: int, model: Model, shared: Mapping[str, Array]) -> bool:
        """Writes a checkpoint, with the mesh's `shared` state. Returns whether that worked."""

    def stepped(self, round_: int, model: Model) -> None: ...

    def save(self, model: Model) -> None:
        """Writes the run's result. The fleet is told only afterwards."""


def advance(node: Node, runtime: Runtime, *, steps_only: bool = False) -> Round | Duty:
    """Does the node's duties until there is a gradient to compute, or it must WAIT or LEAVE.

    With `steps_only` it leaves any duty but STEP to the training thread, and returns it.
    """
    while True:
        with runtime.holding():
            node.busy_since, duty = None, node.duty()
            if steps_only and duty not in (Duty.STEP, Duty.WAIT):
                node.busy_since = runtime.now()
                return duty
            if duty is Duty.COMPUTE:
                return node.begin_round(runtime.now())
            if duty in (Duty.WAIT, Duty.LEAVE):
                return duty
            if duty is Duty.CHECKPOINT and node.skips_checkpoint(runtime.now()):
                continue
            completed = duty is Duty.STEP and node.step()
            round_, model, ending = node.round, node.model, node.ending
            node.busy_since = runtime.now()  # A hook that hangs is a stall, as a gradient is.
        if completed:
            runtime.stepped(round_, model)
        if duty is not Duty.STEP:
            checkpoint(node, runtime)
        if duty is Duty.SAVE:
            runtime.save(model)
            with runtime.holding():
                node.saved(ending)


def checkpoint(node: Node, runtime: Runtime) -> None:
    """Stores the node's model, unless that is stored already or is not finite."""
    with runtime.holding():
        round_, model, due = node.round, node.model, node.may_checkpoint
        shared = node.mesh.checkpoint_parts() if node.mesh and due else {}
    began = runtime.now()
    stored = (
        due
        and is_finite(model.x)
        and is_finite(model.buffers)
        and runtime.store(round_, model, shared)
    )
    seconds = runtime.now() - began
    with runtime.holding():
        node.checkpointed(round_ if stored else None, seconds)
