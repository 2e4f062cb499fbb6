"""What a client tells the owner of its model, and what it asks of it."""

from collections.abc import Mapping
from dataclasses import dataclass

from beer_flwr.core.layout import Array, Layout, Model
from beer_flwr.fleet.ledger import History
from beer_flwr.report.health import Health


@dataclass(frozen=True)
class Progress:
    """A node's standing. The closing round has no loss, and has a `drift`: how far the node's
    own model was from the final one, over its norm."""

    round: int
    loss: float | None
    bytes_sent: int
    bytes_received: int
    closing_bytes_sent: int
    control_bytes_sent: int  # beside those: all frames that are no part of a parcel
    control_bytes_received: int
    neighbours: list[str]
    weight: float
    drift: float | None
    rounds_taken: int  # by this process, as a member
    rounds_trained: int  # those in which it did not rest
    health: Health
    privacy_history: History


class Hooks:
    """What a client asks of the model's owner. `export` runs on another thread."""

    def export(self, layout: Layout, model: Model) -> Mapping[str, Array]:
        """The tensors of the model's file, for `beer pull`."""
        return model.named(layout)

    def stepped(self, progress: Progress, model: Model) -> None:
        """After each round, the closing one included."""

    def finished(self, model: Model) -> None:
        """Save the model here: the fleet is told only afterwards."""

    def unfinished(self, round_: int, model: Model) -> None:
        """The node has left before the end, and the run may never have one."""
