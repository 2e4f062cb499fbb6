"""What a client tells the owner of its model, and what it asks of it."""

from collections.abc import Mapping

from beer_flwr.core.layout import Array, Layout, Model
from beer_flwr.report.run_folder import NodeSummary


class Progress(NodeSummary):
    """A node's summary so far, with the bytes of this process alone and its last round's loss."""

    round: int
    neighbours: list[str]
    weight: float  # in the mean model
    rounds_taken: int  # by this process, as a member


class Hooks:
    """What a client calls as the run goes. The code that owns the model overrides them.

    All but `export` run on the training thread.
    """

    def export(self, layout: Layout, model: Model) -> Mapping[str, Array]:
        """The tensors of the model's file, for `beer pull`."""
        return model.named(layout)

    def stepped(self, progress: Progress, model: Model) -> None:
        """Called after each round, the closing one included."""

    def finished(self, model: Model) -> None:
        """Saves the final model. The fleet hears that the node has finished only afterwards."""

    def unfinished(self, round_: int, model: Model) -> None:
        """Called when the node has left before the run's end, with its newest model."""
