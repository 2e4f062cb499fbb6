"""What an app's strategy makes of the nodes' models, and whether BEER can do the same.

BEER takes their weighted mean, and may then apply a server optimizer. All else is refused by name.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as modern

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import ConfigError
from beer_flwr.flower.app import examples_of
from beer_flwr.flower.overrides import Method
from beer_flwr.flower.server_step import ServerStep

STRATEGIES = (modern.Strategy, legacy.Strategy)
TRUST = "trust-aggregation"

_MEANS = {"FedAvg", "FedProx", "FedOpt", "FaultTolerantFedAvg"}
_PRIVATE = re.compile(r"DifferentialPrivacy|DPFedAvg")
_VOUCH = (
    f"If it comes to the weighted mean of the nodes' models, say so with task.options.{TRUST} = "
    "true, or inside Flower with BeerStrategy(trust_aggregation=True)."
)


def server_step(strategy: Any, *, trusted: bool) -> ServerStep | None:
    """Of a strategy of either API. With `trusted`, its own code is taken to keep the mean."""
    _refuse_central_privacy(strategy)
    method = _aggregating(strategy)
    for owner, function in own_methods(strategy, method):
        if not (trusted or _reads_as(function, lambda read: read.passes_on(method))):
            raise ConfigError(
                f"{owner}.{method} does more than return the model of super().{method}, as far as "
                f"its source shows, and in BEER no server sees the nodes' models. {_VOUCH}"
            )
    match kind := (_stock_class(strategy) or modern.FedAvg).__name__:
        case "FedAvgM" if strategy.server_opt:
            return ServerStep("FedAvgM", strategy.server_learning_rate, strategy.server_momentum)
        case "FedAdam" | "FedYogi" | "FedAdagrad":
            numbers = strategy.eta, strategy.beta_1, strategy.beta_2, strategy.tau
            return ServerStep(kind, *map(float, numbers))
        case _ if kind in {*_MEANS, "FedAvgM"}:
            return None
    name = next(filter(is_flowers, type(strategy).__mro__)).__name__
    raise ConfigError(
        f"{name} needs each node's whole model in one place, and BEER only forms their weighted "
        "mean. It runs FedAvg, FedProx, FedAvgM, FedAdam, FedYogi and FedAdagrad."
    )


def require_no_server(strategy: Any, *, trusted: bool) -> None:
    """Over relays, the nodes' configs must follow from the round's number alone."""
    for owner, function in own_methods(strategy, "start"):
        if not (trusted or _reads_as(function, Method.runs_plain_rounds)):
            raise ConfigError(
                f"{owner}.start changes the model or the config, as far as its source shows, and "
                f"over relays no node runs it. Change the config in configure_train. {_VOUCH}"
            )
    changed, read = set(), set()
    for stage in ("train", "fit", "evaluate"):
        with suppress(OSError):
            for _, function in own_methods(strategy, f"aggregate_{stage}"):
                changed |= Method(function).attributes_changed()
            for _, function in own_methods(strategy, f"configure_{stage}"):
                read |= Method(function).attributes_read()
    if not trusted and (both := changed & read):
        raise ConfigError(
            f"{type(strategy).__name__} configures its rounds with self.{min(both)}, which it sets "
            "from the nodes' replies, and over relays no server gathers those. Run it inside "
            f"Flower, with BeerStrategy. If the configs do not depend on it, set "
            f"task.options.{TRUST} = true."
        )


def own_loop() -> ConfigError:
    return ConfigError(
        "the ServerApp sends train messages in a loop of its own, so what it makes of the replies "
        f"is not known. Use a strategy's start(). {_VOUCH}"
    )


def require_plain_sources(files: Iterable[Path], *, trusted: bool) -> None:
    """For an app whose strategy cannot be seen, since its ServerApp is not run up to one."""
    others = {*modern.__all__, *legacy.__all__} - _MEANS - {"Strategy", "Result"}
    for path in sorted(files):
        for name in _names_in(path):
            if _PRIVATE.match(name):
                raise _privacy_lost(f"{name} in {path}")
            if not trusted and (name in others or re.fullmatch(r"SecAgg\w*Workflow", name)):
                raise ConfigError(
                    f"{path} names {name}, which would not be applied without the ServerApp. Let "
                    f"that run, by leaving out task.options.train-config. {_VOUCH}"
                )


def require_fitting(recipe: Recipe, name: str, step: ServerStep | None, *, samples: bool) -> None:
    """`name` is the strategy's."""
    if recipe.gamma and (step or samples):
        what = f"applies the optimizer of {step.kind}" if step else "trains a sample of the nodes"
        raise ConfigError(
            f"the app's {name} {what}, which needs all nodes to hold one model. On a graph they "
            "do not. Set the topology to 'complete' and the algorithm to 'beer-mesh'."
        )
    if samples and not recipe.weigh_examples:
        raise ConfigError(
            f"the app's {name} trains a sample of the nodes, and a node that rests has to count "
            "for 0 examples. Leave the weighting at 'auto'."
        )
    if step and recipe.local_steps > 1:
        raise ConfigError(f"with {name}, the app takes the local steps. Leave local-steps at 1.")


@contextmanager
def keeping_the_model(strategy: Any) -> Iterator[None]:
    """Flower's part of its aggregation is done already: each reply holds the fleet's new model.

    So that part only aggregates the metrics. A subclass's code around it runs as it always does.
    """
    own, stock, method = type(strategy), _stock_class(strategy), _aggregating(strategy)
    if stock:
        keep = _keep_arrays if isinstance(strategy, modern.Strategy) else _keep_parameters
        keeping = type(own.__name__, (stock,), {method: keep})
        strategy.__class__ = keeping if own is stock else type(own.__name__, (own, keeping), {})
    try:
        yield
    finally:
        strategy.__class__ = own


def own_methods(strategy: object, name: str) -> Iterator[tuple[str, Callable[..., object]]]:
    """The app's overrides of a method, each with the name of its class."""
    for kind in type(strategy).__mro__:
        if name in vars(kind):
            if is_flowers(kind):
                return
            if not kind.__module__.startswith("beer_flwr."):
                yield kind.__name__, vars(kind)[name]


def is_flowers(kind: type) -> bool:
    return kind.__module__.startswith("flwr.")


def _keep_arrays(
    strategy: modern.FedAvg, server_round: int, replies: Iterable[Message]
) -> tuple[ArrayRecord | None, MetricRecord | None]:
    contents, key = [reply.content for reply in replies], strategy.weighted_by_key
    if not contents:
        return None, None
    counted = any(examples_of(content, key) for content in contents)
    metrics = strategy.train_metrics_aggr_fn(contents, key) if counted else None
    return next(iter(contents[0].array_records.values())), metrics


def _keep_parameters(
    strategy: legacy.FedAvg, server_round: int, results: list[Any], failures: object
) -> tuple[object, dict[str, Any]]:
    metrics = [(result.num_examples, result.metrics) for _, result in results]
    aggregate = strategy.fit_metrics_aggregation_fn
    counted = any(examples for examples, _ in metrics)
    parameters = results[0][1].parameters if results else None
    return parameters, aggregate(metrics) if aggregate and counted else {}


def _aggregating(strategy: object) -> str:
    return "aggregate_train" if isinstance(strategy, modern.Strategy) else "aggregate_fit"


def _stock_class(strategy: object) -> type | None:
    """The class of Flower's whose aggregation it has or extends."""
    method = _aggregating(strategy)
    kinds = (kind for kind in type(strategy).__mro__ if method in vars(kind))
    return next((kind for kind in kinds if is_flowers(kind) and kind not in STRATEGIES), None)


def _reads_as(function: Callable[..., object], test: Callable[[Method], bool]) -> bool:
    try:
        return test(Method(function))
    except OSError:
        return False


def _refuse_central_privacy(strategy: object, depth: int = 4) -> None:
    if any(_PRIVATE.match(kind.__name__) for kind in type(strategy).__mro__):
        raise _privacy_lost(type(strategy).__name__)
    for inner in vars(strategy).values() if depth else ():
        if isinstance(inner, STRATEGIES):
            _refuse_central_privacy(inner, depth - 1)


def _privacy_lost(name: str) -> ConfigError:
    return ConfigError(
        f"the app's {name} adds its noise on a server, and BEER has none, so the privacy guarantee "
        "would be lost. Add the noise on each node, with Opacus or Flower's LocalDpMod, and use a "
        "plain strategy."
    )


def _names_in(path: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # such a file is not one that the app imports
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.alias | ast.Attribute):
                yield node.name if isinstance(node, ast.alias) else node.attr
            elif isinstance(node, ast.Name):
                yield node.id
