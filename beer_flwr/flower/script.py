"""All that a ServerApp would ask of the nodes, worked out before the first round.

The strategy configures every round in order, from generators that the run's seed fixes. So all
nodes find the same samples and configs, whenever they join.
"""

import copy
import io
import logging
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp.strategy import Strategy

from beer_flwr.core.step.settings import Recipe
from beer_flwr.flower.aggregation import STRATEGIES, require_fitting
from beer_flwr.flower.app import NUM_EXAMPLES, Request, require_the_model
from beer_flwr.flower.arrays import Arrays
from beer_flwr.flower.server_step import ServerStep
from beer_flwr.flower.stand_in import StandInGrid

TRAIN, EVALUATE = KINDS = MessageType.TRAIN, MessageType.EVALUATE

T = TypeVar("T")


@dataclass(frozen=True)
class Asked:
    """Of one kind in one round. Without `by_node`, every node gets the `usual` request."""

    usual: Request | None
    by_node: Mapping[int, Request] | None = None  # by Flower's ids

    @classmethod
    def of(cls, messages: Iterable[Message], nodes: int, weighted_by: str) -> "Asked":
        distinct: dict[int, Request] = {}
        by_node = {}
        for message in list(messages):
            if id(message.content) not in distinct:  # the strategy may change its config later
                distinct[id(message.content)] = copy.deepcopy(Request.of(message, weighted_by))
            by_node[message.metadata.dst_node_id] = distinct[id(message.content)]
        alike = len(distinct) == 1 and len(by_node) == nodes
        return cls(next(iter(distinct.values()), None), None if alike else by_node)

    def of_node(self, node: int) -> Request | None:
        return self.usual if self.by_node is None else self.by_node.get(node)


def _always(request: Request) -> dict[str, list[Asked]]:
    return {TRAIN: [Asked(request)], EVALUATE: [Asked(replace(request, message_type=EVALUATE))]}


@dataclass(frozen=True)
class Script:
    """By default, that of an app without a ServerApp."""

    initial: Arrays = field(default_factory=dict)
    name: str = "FedAvg"  # of the strategy
    rounds: int | None = None  # that `start` was given or has by default
    asked: Mapping[str, Sequence[Asked]] = field(
        default_factory=lambda: _always(Request(TRAIN, RecordDict()))
    )
    step: ServerStep | None = None
    patterns: Mapping[str, Sequence[str]] = field(default_factory=dict)  # a BeerStrategy's

    @classmethod
    def repeating(cls, request: Request, initial: Arrays) -> "Script":
        return cls(initial, "ServerApp", asked=_always(copy.deepcopy(request)))

    def samples(self, nodes: int) -> bool:
        """Whether some node rests in some round."""
        return any(a.by_node is not None and len(a.by_node) < nodes for a in self.asked[TRAIN])

    def needs_one_model(self, nodes: int) -> bool:
        """Whether it runs only where all nodes hold the same model, as on the mesh."""
        return bool(self.step) or self.samples(nodes)

    def require_fitting(self, recipe: Recipe, nodes: int) -> None:
        require_fitting(recipe, self.name, self.step, samples=self.samples(nodes))

    def last_request(self, kind: str) -> Request | None:
        return next((each.usual for each in reversed(self.asked[kind]) if each.usual), None)

    def in_round(self, kind: str, round_: int) -> Asked:
        return self.asked[kind][min(round_, len(self.asked[kind])) - 1]


def ask_every_round(
    strategy: Strategy,
    arrays: ArrayRecord,
    configs: Mapping[str, ConfigRecord | None],
    rounds: int,
    grid: StandInGrid,
    seed: int,
) -> dict[str, list[Asked]]:
    """It asks a copy, so that the strategy itself can still run from its first round."""
    strategy, configs = _copy(strategy), copy.deepcopy(configs)
    own = {kind: ConfigRecord() if c is None else c for kind, c in configs.items()}
    weighted_by = getattr(strategy, "weighted_by_key", NUM_EXAMPLES)
    asked: dict[str, list[Asked]] = {kind: [] for kind in KINDS}
    with quiet(), redirect_stdout(io.StringIO()):
        for round_ in range(1, rounds + 1):
            for kind in KINDS:
                with seeded(seed, round_, KINDS.index(kind)):
                    configure = getattr(strategy, f"configure_{kind}")
                    messages = list(configure(round_, arrays, own[kind], grid))
                require_the_model(messages, arrays)
                asked[kind].append(Asked.of(messages, grid.nodes, weighted_by))
    return asked


@contextmanager
def seeded(seed: int, *more: int) -> Iterator[None]:
    """The generators are put back afterwards: privacy noise must never come from a known seed."""
    if more:
        seed = int(np.random.SeedSequence([seed, *more]).generate_state(1)[0])
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """Flower would report on messages that never travel."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _copy(value: T) -> T:
    """What cannot be copied, such as a logger's open file, is shared."""
    try:
        return copy.deepcopy(value)
    except Exception:
        if not isinstance(value, STRATEGIES):
            return value
        twin = copy.copy(value)
        vars(twin).update({name: _copy(each) for name, each in vars(value).items()})
        return twin
