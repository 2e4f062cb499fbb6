"""What a running ServerApp has made so far, read from the calls that lead to its Grid.

A Grid sees only messages. The strategy's metrics and its final model stay in the ServerApp, in
objects that Flower fills in round by round. Those are looked at here, and never changed.
"""

import sys
import traceback
from typing import Any

from flwr.common import parameters_to_ndarrays
from flwr.server import History, LegacyContext, Server
from flwr.serverapp.strategy import Result

from beer_flwr.flower.aggregation import STRATEGIES
from beer_flwr.flower.arrays import Arrays, by_position, from_record
from beer_flwr.flower.internals import MAIN_PARAMS_RECORD
from beer_flwr.flower.strategy import BeerStrategy


class Observed:
    """The ServerApp's strategy, rounds and results. For a loop of its own, they stay None."""

    def __init__(self) -> None:
        self.strategy: Any = None
        self.rounds: int | None = None
        self.results: Result | History | None = None
        self._holder: object = None  # of the model

    def look(self) -> None:
        """Searches the callers for Flower's own loop. Call it from within the Grid."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name not in ("start", "fit", "__call__"):
                continue
            names = frame.f_locals
            owner, context = names.get("self"), names.get("context")
            found = [each for each in names.values() if isinstance(each, Result | History)]
            if isinstance(context, LegacyContext):
                self.strategy, self.rounds = context.strategy, context.config.num_rounds
                self.results, self._holder = context.history, context
            elif found and isinstance(owner, STRATEGIES | Server):
                self.strategy = (
                    owner.strategy if isinstance(owner, Server | BeerStrategy) else owner
                )
                self.results, self.rounds = found[0], names.get("num_rounds")
                self._holder = owner if isinstance(owner, Server) else found[0]

    def model(self) -> Arrays:
        """The strategy's present model, without arrays that are not serialized as NumPy's."""
        match holder := self._holder:
            case Server() if holder.parameters.tensor_type == "numpy.ndarray":
                return by_position(parameters_to_ndarrays(holder.parameters))
            case LegacyContext():
                return from_record(holder.state.array_records[MAIN_PARAMS_RECORD], strict=False)
        return from_record(holder.arrays, strict=False) if isinstance(holder, Result) else {}
