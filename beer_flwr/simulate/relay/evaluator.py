"""Evaluating the models that the nodes kept, once training is over."""

import time

from beer_flwr.errors import BeerError
from beer_flwr.report.averages import mean_metrics
from beer_flwr.report.rows import Evaluation, Metrics
from beer_flwr.simulate.conclusion import Scores
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.relay.snapshots import MEAN, Snapshots
from beer_flwr.simulate.relay.workers import Workers

# Evaluating earlier rounds may take this share of the training time, or else these seconds.
_CURVE_SHARE = 0.25
_CURVE_SECONDS = 5


class SnapshotEvaluator:
    """Has the nodes evaluate snapshots, for the result, the verdict and the learning curves."""

    def __init__(
        self, observer: Observer, workers: Workers, snapshots: Snapshots, weights: dict[str, float]
    ) -> None:
        self._observer, self._workers = observer, workers
        self._snapshots, self._weights = snapshots, weights
        self._scores: dict[int, Scores] = {}
        self._seconds = 0.0  # that the last evaluation took
        self._failed = False  # A node whose call has failed answers no more.

    def evaluate(self, round_: int) -> Scores:
        """The metrics of a round whose mean model has been saved."""
        began = time.monotonic()
        answers = self._workers.call("evaluate", round_)
        self._seconds = time.monotonic() - began
        mean = mean_metrics([mean for _, mean in answers.values()], [*self._weights.values()])
        return mean, {name: own for name, (own, _) in answers.items()}

    def curve(self, rounds: list[int], training_seconds: float) -> list[Evaluation]:
        """Evaluates as many of these rounds as there is time for, in the order given."""
        deadline = time.monotonic() + max(_CURVE_SECONDS, _CURVE_SHARE * training_seconds)
        for round_ in rounds:
            if time.monotonic() + self._seconds <= deadline:
                self.scores(round_)
        known = sorted(item for item in self._scores.items() if item[0] in rounds)
        return [Evaluation.of(round_, mean, [*own.values()]) for round_, (mean, own) in known]

    def with_own_statistics(self, batches: int) -> dict[str, Metrics]:
        return {} if self._failed else self._workers.call("evaluate_with_own_statistics", batches)

    def scores(self, round_: int) -> Scores:
        """The metrics of an earlier round. They are empty if it was not kept, or on a failure."""
        if round_ not in self._scores and not self._failed:
            self._snapshots.average(round_, self._weights)
            try:
                if self._snapshots.path(round_, MEAN).exists():
                    self._scores[round_] = self.evaluate(round_)
            except BeerError as error:  # The run's result is already safe.
                self._failed = True
                self._observer.printed("report", f"round {round_} was not evaluated: {error}")
        return self._scores.get(round_, ({}, {}))
