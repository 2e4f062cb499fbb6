"""Asking a strategy of either API for the messages of every round, before any round has run."""

import copy
import random
import sys
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from flwr.common import Parameters, parameters_to_ndarrays
from flwr.server import LegacyContext
from flwr.serverapp.strategy import Strategy

from beer_flwr.errors import ConfigError
from beer_flwr.flower.aggregation import INSIDE_FLOWER
from beer_flwr.flower.app import Request, model_in
from beer_flwr.flower.arrays import Arrays, by_position, from_record, to_record
from beer_flwr.flower.internals import connect_clients
from beer_flwr.flower.local_grid import node_id
from beer_flwr.flower.script import KINDS, TRAIN, StoredRequest, Timetable


@dataclass
class TrainingCall:
    """The call with which a ServerApp would begin to train.

    The Message API has `configs`, for training and for evaluation. The older API has `clients`, its
    ClientManager.
    """

    strategy: Any
    initial: Arrays
    rounds: object
    grid: Any
    configs: dict[str, ConfigRecord]
    clients: Any = None

    @classmethod
    def of(cls, arguments: dict[str, Any], grid: Any) -> "TrainingCall":
        """Reads the arguments of a strategy's `start`, a Server's `fit`, or a workflow's call."""
        owner, context = arguments["self"], arguments.get("context")
        if isinstance(owner, Strategy):
            configs = {kind: arguments.get(f"{kind}_config") or ConfigRecord() for kind in KINDS}
            initial = from_record(arguments["initial_arrays"])
            return cls(owner, initial, arguments.get("num_rounds"), grid, configs)
        if isinstance(context, LegacyContext):
            strategy, rounds = context.strategy, context.config.num_rounds
            connect_clients(grid, clients := context.client_manager)
        else:
            strategy, rounds = owner.strategy, arguments["num_rounds"]
            clients = owner.client_manager()
        parameters = strategy.initialize_parameters(clients)
        initial = by_position(parameters_to_ndarrays(parameters)) if parameters else {}
        return cls(strategy, initial, rounds, grid, {}, clients)

    def ask(self, rounds: int, seed: int) -> dict[str, Timetable]:
        """Has the strategy configure every round, with the initial model in place of its own."""
        asked = {kind: Timetable() for kind in KINDS}
        for round_, kind in product(range(1, rounds + 1), KINDS):
            sequence = np.random.SeedSequence([seed, round_, KINDS.index(kind)])
            seed_generators(sequence.generate_state(1).item())
            asked[kind].add_round(self._configure(kind, round_), len(self.grid.get_node_ids()))
        return asked

    def follows_the_round_alone(self, rounds: int, seed: int) -> bool:
        """Whether two copies of the strategy ask the same, though they have different models."""
        shared = {id(self.clients): self.clients, id(self.grid): self.grid}  # not to be copied
        try:
            first, second = (copy.deepcopy(self, dict(shared)) for _ in range(2))
        except Exception:  # it holds something like an open file
            return False
        second.initial = {name: np.asarray(a + np.ones_like(a)) for name, a in self.initial.items()}
        return first.ask(rounds, seed) == second.ask(rounds, seed)

    def _configure(self, kind: str, round_: int) -> dict[int, StoredRequest]:
        """What the strategy asks of each node, by its index. It must send the model as it is."""
        record = to_record(self.initial)
        model = _data(record)
        if self.clients is None:
            configure = getattr(self.strategy, f"configure_{kind}")
            sent = [
                (message.metadata.dst_node_id, Request.of(message), _data(model_in(message)))
                for message in configure(round_, record, self.configs[kind], self.grid)
            ]
        else:
            configure = getattr(self.strategy, f"configure_{'fit' if kind == TRAIN else kind}")
            sent = [
                (
                    proxy.node_id,
                    Request(kind, RecordDict({"config": ConfigRecord(ins.config)})),
                    ins.parameters.tensors,
                )
                for proxy, ins in configure(
                    round_, Parameters([*model], "numpy.ndarray"), self.clients
                )
            ]
        if any(arrays != model for _, _, arrays in sent):
            raise ConfigError(
                "the app's strategy sends the nodes other arrays than the fleet's model, and over "
                f"relays no server can change that. {INSIDE_FLOWER}"
            )
        return {node - node_id(0): StoredRequest.of(request) for node, request, _ in sent}


def _data(record: ArrayRecord) -> list[bytes]:
    return [array.data for array in record.values()]


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
