"""Whether nodes can do a strategy's work among themselves, as over relays or on a graph.

They take the weighted mean of their models, and on the mesh may then apply a server optimizer. So a
strategy's methods must be the very ones with which Flower does that, unless the user vouches.
"""

from collections.abc import Collection
from itertools import product
from typing import Any

from flwr.server import strategy as legacy
from flwr.serverapp import strategy as modern

from beer_flwr.errors import ConfigError
from beer_flwr.flower.server_step import ServerStep

STRATEGIES = modern.Strategy | legacy.Strategy
TRUST = "trust-aggregation"

INSIDE_FLOWER = "Run the app inside Flower, with BeerStrategy or BeerGrid."
VOUCH = (
    f"If it comes to the weighted mean of the nodes' models, say so with task.options.{TRUST} = "
    "true, or on a graph inside Flower with BeerStrategy(trust_aggregation=True)."
)

CONFIGURING = {"configure_train", "configure_fit", "configure_evaluate"}
_HARMLESS = {"summary", "initialize_parameters", "num_fit_clients", "num_evaluation_clients"}
_MINIMUMS = (
    "min_available_nodes",
    "min_train_nodes",
    "min_evaluate_nodes",
    "min_available_clients",
    "min_fit_clients",
)
_MEANS = {"FedAvg", "FedAvgM", "FedProx", "FedOpt", "FaultTolerantFedAvg", "Strategy"}


def flowers_class(value: object) -> type:
    """The nearest class of Flower's among an object's class and its bases."""
    return next(kind for kind in type(value).__mro__ if kind.__module__.startswith("flwr."))


def overrides(value: object) -> set[str]:
    """The names of an object's methods that the app has put in the place of Flower's."""
    stock = flowers_class(value)
    known = [stock, *(k for k in type(value).__mro__ if k.__module__.startswith("beer_flwr."))]

    def function(owner: object, name: str) -> object:
        return getattr(method := getattr(owner, name), "__func__", method)

    methods = (n for n in dir(stock) if callable(getattr(stock, n)) and not n.startswith("__"))
    return {n for n in methods if function(value, n) not in [function(kind, n) for kind in known]}


def require_flowers_own(value: object, but: Collection[str] = ()) -> None:
    """Refuses a strategy or server with methods of the app's own, other than those in `but`."""
    if own := overrides(value) - {*but, *_HARMLESS}:
        raise ConfigError(
            f"{type(value).__name__}.{min(own)} is the app's own code, which could change the "
            f"model, and the nodes would not run it. {INSIDE_FLOWER} {VOUCH}"
        )


def server_step(strategy: Any) -> ServerStep | None:
    """The optimizer that a strategy applies to the mean, if any. It refuses any other rule."""
    if any(
        flowers_class(each).__name__.startswith(("Differential", "DP"))
        for each in _within(strategy)
    ):
        raise ConfigError(
            f"the app's {type(strategy).__name__} adds its noise on a server, and these nodes have "
            f"none, so the privacy guarantee would be lost. {INSIDE_FLOWER} Or add the noise on "
            "each node, with Opacus or Flower's LocalDpMod."
        )
    match kind := flowers_class(strategy).__name__:
        case "FedAvgM" if strategy.server_opt:
            return ServerStep("FedAvgM", strategy.server_learning_rate, strategy.server_momentum)
        case "FedAdam" | "FedYogi" | "FedAdagrad":
            numbers = strategy.eta, strategy.beta_1, strategy.beta_2, strategy.tau
            return ServerStep(kind, *map(float, numbers))
        case _ if kind in _MEANS:
            return None
    raise ConfigError(
        f"{kind} needs each node's whole model in one place, and without a server the nodes only "
        f"form their weighted mean. {INSIDE_FLOWER}"
    )


def needs_one_model(what: str) -> ConfigError:
    """The error for a strategy that does `what` on a graph."""
    return ConfigError(
        f"the app's strategy {what}, which needs all nodes to hold one model. On a graph they do "
        "not. Leave the topology and the algorithm at 'auto'."
    )


def require_enough_nodes(strategy: object, nodes: int) -> None:
    """Refuses a strategy that wants more nodes than there are, since it would wait for ever."""
    for each, name in product(_within(strategy) if strategy else (), _MINIMUMS):
        if (least := getattr(each, name, 0)) > nodes:
            raise ConfigError(
                f"the app's strategy has {name} = {least}, but the fleet has {nodes}. "
                "Raise fleet.nodes."
            )


def _within(strategy: object, depth: int = 4) -> list[object]:
    """A strategy and those that it holds, as Flower's privacy wrappers do."""
    held = (each for each in vars(strategy).values() if depth and isinstance(each, STRATEGIES))
    return [strategy, *(inner for each in held for inner in _within(each, depth - 1))]
