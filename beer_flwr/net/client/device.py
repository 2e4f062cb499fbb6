"""A standalone client on a device: it logs its progress and saves its result."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from beer_flwr.core.layout import Model
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.storage import lock_folder
from beer_flwr.net.client.evaluation import Evaluator
from beer_flwr.net.client.hooks import Progress
from beer_flwr.net.client.results import Results
from beer_flwr.net.client.training import TaskNode
from beer_flwr.protocol.node.exchange import Round
from beer_flwr.protocol.node.node import Work
from beer_flwr.report.rows import Metrics
from beer_flwr.report.run_folder import Summary
from beer_flwr.tasks.random_state import preserve_rng

log = logging.getLogger(__name__)


def run_client(
    bundle: Path | str,
    *,
    key: Path | None = None,
    overrides: Sequence[str] = (),
    state: Path | None = None,
    out: Path | None = None,
    stay: bool = False,
    insecure: bool = False,
) -> Summary:
    """Trains the bundle's task to the end of the run.

    With `stay` it then serves `beer pull`, until a new run begins and raises RunReplacedError.
    """
    loaded = Bundle.load(bundle, "node", key)
    device = _Device(loaded, state or loaded.default_state(), out, overrides, stay, insecure)
    client, results = device.client, device.results
    with client, ExitStack() as locks:
        if out:
            locks.callback(lock_folder(out, "out").release)
        try:
            device.train()
        except BaseException as error:
            results.record.end(error)
            raise
        summary = results.conclude(device.metrics)
        if stay:
            log.info("%s stays, for `beer pull` and for the next run", client.name)
        while stay:
            before = client.progress().deposit_bytes_sent
            client.idle()
            if client.progress().deposit_bytes_sent != before:
                results.write_summary(device.metrics)
    return summary


class _Device(TaskNode):
    """A task's node that also evaluates, and writes its results."""

    def __init__(
        self,
        bundle: Bundle,
        state: Path,
        out: Path | None,
        overrides: Sequence[str],
        stays: bool,
        insecure: bool,
    ) -> None:
        super().__init__(bundle, state=state, overrides=overrides, stays=stays, insecure=insecure)
        self.results = Results(self.client, self.objective.layout, state, out)
        self.metrics: Metrics = {}  # of the final model
        self._evaluator = Evaluator(self.client, self.results.record.evaluated)

    def started(self) -> None:
        self.results.started()

    def work(self, round_: Round) -> Work:
        if hasattr(self.objective.task, "evaluate"):
            self._evaluator.before(round_, self._evaluate)
        return super().work(round_)

    def stepped(self, progress: Progress, model: Model) -> None:
        super().stepped(progress, model)
        self.results.stepped(progress)

    def finished(self, model: Model) -> None:
        self.results.write_model(self.objective.export(model))
        self.metrics = self._evaluator.final(model, self._evaluate)
        self.results.write_summary(self.metrics)
        self.results.announce(self.metrics)

    def unfinished(self, round_: int, model: Model) -> None:
        self.results.write_unfinished(round_, lambda: self.objective.export(model))

    def _evaluate(self, model: Model) -> Metrics:
        with preserve_rng(self.objective.task), np.errstate(over="ignore", invalid="ignore"):
            return self.objective.evaluate(model)
