"""Evaluating as the run goes: at the fleet's rounds, and in a bounded share of the node's time.

An evaluation comes at the start of a round, on the training thread. The round's clock stands still
meanwhile. If it hangs, the node becomes late just as with a gradient that hangs.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping

from beer_flwr.core.layout import Model
from beer_flwr.core.metrics import ranking_metric
from beer_flwr.errors import BeerError, StorageError
from beer_flwr.net.client.client import Client
from beer_flwr.protocol.coordinator.ranking import LONGEST_NAME, MOST_METRICS
from beer_flwr.protocol.node.exchange import Round
from beer_flwr.report.rows import Metrics
from beer_flwr.text import plain
from beer_flwr.wire import beer_pb2 as pb

log = logging.getLogger(__name__)

_SHARE_OF_TIME = 0.05
_LEAST_COST_SECONDS = 0.01  # the coordinator, too, has work with each
_POINTS, _LONGEST_USUAL_INTERVAL = 32, 64  # a curve needs no more, and a long run some early on
_FIRST_PATIENCE_SECONDS, _LEAST_PATIENCE_SECONDS, _PATIENCE = 30, 5, 3

Evaluate = Callable[[Model], Metrics]


class Evaluator:
    """Evaluates when that is due, records the metrics, and keeps the model for the ranking.

    A private node's metrics have no noise. So they stay on it, and no model is kept for them.
    """

    def __init__(self, client: Client, record: Callable[[int, Metrics], None]) -> None:
        self._client, self._record = client, record
        self._last = 0  # the round of the newest evaluation
        self._needed = 1  # the interval that its share of the time allows
        self._cost: float | None = None
        self._since: tuple[int, float] | None = None  # the round and time to take the pace from
        self._failure = ""

    def before(self, round_: Round, evaluate: Evaluate) -> None:
        """Evaluates the model that `round_` starts from, if that is due."""
        client, done = self._client, round_.number - 1
        self._since = self._since or (done, time.monotonic())
        usual = min(_LONGEST_USUAL_INTERVAL, _power_of_two(round_.recipe.rounds / _POINTS))
        if not self._is_new(done) or done % self._interval(usual):
            return
        began, patience = time.monotonic(), _FIRST_PATIENCE_SECONDS
        if self._cost is not None:
            patience = max(_LEAST_PATIENCE_SECONDS, math.ceil(_PATIENCE * self._cost))
        with client.holding() as node:
            node.pace.excuse(began + patience)
            if node.mesh:
                node.mesh.tree.announce_evaluation(client.name, patience)
            # Neither changes under a late gradient. In long rounds a mesh trains ahead of its own.
            model = node.model if round_.recipe.mesh else round_.model
        self._note(done, self._try(evaluate, model, done), model, began)
        with client.holding() as node:
            node.pace.excuse(time.monotonic())

    def offer(self, round_: Round, metrics: Metrics) -> None:
        """Takes metrics that a loop has computed by itself, at most once in each interval."""
        done, interval = round_.number - 1, self._interval(1)
        self._since = self._since or (0, time.monotonic())
        if self._is_new(done) and done // interval > self._last // interval:
            model = self._client.model if round_.recipe.mesh else round_.model
            self._note(done, metrics, model, time.monotonic())

    def final(self, model: Model, evaluate: Evaluate) -> Metrics:
        """Evaluates the final model."""
        round_ = self._client.recipe.last_round
        metrics = self._try(evaluate, model, round_)
        if not self._policy.off and (metrics or self._last):
            self._share(round_, metrics, model)
        return metrics

    @property
    def _policy(self) -> pb.Evaluating:
        return self._client.view.evaluating

    def _is_new(self, round_: int) -> bool:
        """Whether the fleet wants evaluations, and this round is after all that it has."""
        return not self._policy.off and round_ > max(self._last, self._policy.judged)

    def _interval(self, usual: int) -> int:
        policy = self._policy
        return (
            max(1, policy.interval) if policy.fixed else max(usual, policy.interval, self._needed)
        )

    def _try(self, evaluate: Evaluate, model: Model, round_: int) -> Metrics:
        try:
            return evaluate(model)
        except BeerError as error:
            if str(error) != self._failure:
                self._failure = str(error)
                log.warning("round %d was not evaluated. %s", round_, plain(self._failure))
            return {}

    def _note(self, round_: int, metrics: Metrics, model: Model, began: float) -> None:
        """Records an evaluation, and works out from its cost how often the node can afford one."""
        assert self._since
        if metrics:
            self._record(round_, metrics)
        self._share(round_, metrics, model)
        now, (first, then) = time.monotonic(), self._since
        self._cost = max(now - began, _LEAST_COST_SECONDS)
        if round_ > first and began > then:
            self._needed = _power_of_two(
                self._cost / _SHARE_OF_TIME * (round_ - first) / (began - then)
            )
        self._last, self._since = round_, (round_, now)
        with self._client.holding() as node:
            node.tell(evaluation_interval=self._needed)

    def _share(self, round_: int, metrics: Metrics, model: Model) -> None:
        """Reports the metrics to the fleet, and keeps the model in case it is the best."""
        if self._client.private:
            return
        evaluation = pb.Evaluation(round=round_, metrics=_reportable(metrics))
        evaluated = self._client.exporter.evaluated
        try:
            if evaluated and metrics:
                evaluated.put(evaluation, model)
        except StorageError as error:
            log.warning(
                "%s cannot keep its model of round %d: %s", self._client.name, round_, error
            )
        with self._client.holding() as node:
            if evaluated:
                evaluated.prune(node.view)
            node.tell(evaluation=evaluation, kept=evaluated.kept if evaluated else [])


def _reportable(metrics: Mapping[str, float]) -> dict[str, float]:
    """As many of the metrics as a report takes, with the one that ranks the models first."""
    names = [name for name in metrics if len(name) <= LONGEST_NAME and name.isprintable()]
    ranking = ranking_metric(sorted(names))
    return {n: metrics[n] for n in sorted(names, key=lambda n: n != ranking)[:MOST_METRICS]}


def _power_of_two(least: float) -> int:
    """Rounds an interval up, so that nodes whose intervals differ still have rounds in common."""
    return 1 << (math.ceil(min(least, 2**40)) - 1).bit_length()
