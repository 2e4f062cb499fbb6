"""A training loop's held-out metrics: from its `evaluate`, and those that it sets by itself."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from beer_flwr.core.layout import Model
from beer_flwr.net.client.client import Client
from beer_flwr.net.client.evaluation import Evaluator
from beer_flwr.net.client.results import Results
from beer_flwr.protocol.node.exchange import Round
from beer_flwr.report.rows import Metrics
from beer_flwr.tasks.random_state import preserve_rng
from beer_flwr.tasks.users_code import users_code
from beer_flwr.torch.loop.module_sync import ModuleSync
from beer_flwr.torch.shared.evaluation import Evaluate, evaluating


def numbers(metrics: Mapping[str, Any]) -> Metrics:
    """The metrics that are single numbers. Other values are dropped, and do not end the run."""
    found = {}
    for name, value in metrics.items():
        with suppress(TypeError, ValueError, RuntimeError):
            found[str(name)] = float(value)
    return found


class LoopEvaluation:
    """Gives the fleet the results of `evaluate`, or else the `metrics` that the loop sets."""

    def __init__(
        self, client: Client, results: Results, sync: ModuleSync, evaluate: Evaluate | None
    ) -> None:
        self.metrics: dict[str, Any] = {}
        self._taken: dict[str, Any] = {}
        self._client, self._sync, self._evaluate = client, sync, evaluate
        self._evaluator = Evaluator(client, results.record.evaluated)
        self._evaluated: deque[int] = deque(maxlen=2)  # the last rounds with metrics

    def before(self, round_: Round) -> None:
        """Calls `evaluate` on the model that the round starts from, if that is due."""
        if self._evaluate:
            self._evaluator.before(round_, partial(self._metrics_of, self._evaluate, round_.model))

    def at_step(self, round_: Round) -> None:
        """Offers the fleet the metrics that the loop has set since its last step."""
        if (fresh := self._fresh_metrics()) and not self._evaluate:
            self._evaluator.offer(round_, fresh)
        if fresh and round_.number not in self._evaluated:
            self._evaluated.append(round_.number)

    def is_typical(self, round_: Round) -> bool:
        """Whether the round's time shows the node's pace. It does not after a rare evaluation."""
        return round_.number not in self._evaluated or round_.number - 1 in self._evaluated

    def final(self, model: Model) -> None:
        """Calls `evaluate` on the final model, and adds its results to `metrics`."""
        if self._evaluate:
            self.metrics.update(
                self._evaluator.final(model, partial(self._metrics_of, self._evaluate, model))
            )

    def after_the_loop(self) -> Metrics:
        """Shares the metrics that the loop has set since the last round, and returns them all."""
        if not self._evaluate and (fresh := self._fresh_metrics()):
            self._evaluator.final(self._client.model, lambda _: fresh)
        return numbers(self.metrics)

    def _fresh_metrics(self) -> Metrics:
        """The numbers that were set since the last call. One computed anew is a new object."""
        before, self._taken = self._taken, dict(self.metrics)
        return numbers(
            {n: value for n, value in self.metrics.items() if value is not before.get(n)}
        )

    def _metrics_of(self, evaluate: Evaluate, afterwards: Model, model: Model) -> Metrics:
        """Evaluates `model` in the module, which then gets the model `afterwards`."""
        module = self._sync.flat.module
        self._sync.load(model)
        try:
            with users_code(self._client.name), preserve_rng(evaluate, module), evaluating(module):
                return {str(name): float(value) for name, value in evaluate(module).items()}
        finally:
            self._sync.load(afterwards)
