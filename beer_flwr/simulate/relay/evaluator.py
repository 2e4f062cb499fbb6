"""Evaluating the models that the nodes kept, once training is over."""

import time
from typing import Any

from beer_flwr.errors import BeerError
from beer_flwr.report.averages import mean_metrics
from beer_flwr.report.rows import Evaluation, Metrics
from beer_flwr.simulate.recorder import Recorder
from beer_flwr.simulate.relay.snapshots import INITIAL, MEAN, Snapshots
from beer_flwr.simulate.relay.workers import Workers

# Evaluating earlier rounds may take this share of the training time, or else these seconds.
_CURVE_SHARE = 0.25
_CURVE_SECONDS = 5

_Scores = tuple[Metrics, dict[str, Metrics]]  # of the mean model, and of each node's own


class Evaluator:
    """Has the nodes evaluate snapshots, for the result, the verdict and the learning curves."""

    def __init__(
        self, recorder: Recorder, workers: Workers, snapshots: Snapshots, weights: dict[str, float]
    ) -> None:
        self._recorder, self._workers = recorder, workers
        self._snapshots, self._weights = snapshots, weights
        self._scores: dict[int, _Scores] = {}
        self._seconds = 0.0  # that the last evaluation took
        self._has_failed = False  # A node whose call has failed answers no more.

    def evaluate(self, round_: int) -> _Scores:
        """The metrics of a round whose mean model has been saved."""
        began = time.monotonic()
        answers: dict[str, Any] = self._workers.call("evaluate", round_)
        self._seconds = time.monotonic() - began
        mean = mean_metrics([mean for _, mean in answers.values()], [*self._weights.values()])
        return mean, {name: own for name, (own, _) in answers.items()}

    def curve(self, rounds: list[int], training_seconds: float) -> list[Evaluation]:
        """Evaluates as many of these rounds as there is time for, in the order given."""
        deadline = time.monotonic() + max(_CURVE_SECONDS, _CURVE_SHARE * training_seconds)
        for round_ in rounds:
            if time.monotonic() + self._seconds <= deadline:
                self._earlier(round_)
        known = sorted(item for item in self._scores.items() if item[0] in rounds)
        return [Evaluation.of(round_, mean, [*own.values()]) for round_, (mean, own) in known]

    def before_closing(self) -> dict[str, Metrics]:
        return self._earlier(self._recorder.start.rounds)[1]

    def at_the_start(self) -> Metrics:
        return self._earlier(INITIAL)[0]

    def with_own_statistics(self, batches: int) -> dict[str, Metrics]:
        if self._has_failed:
            return {}
        return self._workers.call("evaluate_with_own_statistics", batches)

    def _earlier(self, round_: int) -> _Scores:
        """The metrics of an earlier round. They are empty if it was not kept, or on a failure."""
        if round_ not in self._scores and not self._has_failed:
            self._snapshots.average(round_, self._weights)
            try:
                if self._snapshots.path(round_, MEAN).exists():
                    self._scores[round_] = self.evaluate(round_)
            except BeerError as error:  # The run's result is already safe.
                self._has_failed = True
                line = f"round {round_} was not evaluated: {error}"
                self._recorder.observer.printed("report", line)
        return self._scores.get(round_, ({}, {}))
