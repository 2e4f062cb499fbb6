"""Running a Flower app's own ServerApp and ClientApp, unedited, on a BeerGrid in this process."""

import logging
import secrets
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, chdir
from pathlib import Path

import numpy as np
from flwr.app import Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from beer_flwr.errors import ConfigError, DivergedError, TaskError
from beer_flwr.fleet.config import Fleet
from beer_flwr.flower.aggregation import require_enough_nodes
from beer_flwr.flower.app import NUM_EXAMPLES, metrics_of, model_in
from beer_flwr.flower.arrays import from_record
from beer_flwr.flower.grid.server import BeerGrid, phase_of
from beer_flwr.flower.internals import encoded_size
from beer_flwr.flower.local_grid import LocalGrid, node_id
from beer_flwr.flower.metrics import TRAINING, by_round, numbers, training_loss
from beer_flwr.flower.project import Project
from beer_flwr.flower.traffic import conclude
from beer_flwr.flower.wrapping import wrap
from beer_flwr.report.averages import mean_metrics
from beer_flwr.report.rows import Evaluation, Fault, Metrics, Schedule, Start
from beer_flwr.report.run_folder import NodeSummary, RunFolder, Summary
from beer_flwr.report.verdict import Finding
from beer_flwr.simulate.grid.observed import Observed
from beer_flwr.simulate.isolation import Generators, set_aside
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.recorder import Recorder
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.users_code import users_code
from beer_flwr.text import counted

ALGORITHM = "beer-grid"
_MOST_FAULTS = 100
_COUNTS = (NUM_EXAMPLES, "num_examples")  # in the two APIs


def run_on_a_grid(fleet: Fleet, folder: RunFolder, observer: Observer) -> Summary:
    """Runs the app with compressed messages, or under the algorithm `fedavg` with its own."""
    flowers_log = logging.getLogger("flwr")
    # The ServerApp may leave the working directory.
    with set_aside(fleet.task.folder), chdir(Path.cwd()), ExitStack() as ending:
        ending.callback(flowers_log.setLevel, flowers_log.level)
        flowers_log.setLevel(logging.WARNING)
        return _GridRun(fleet, RunFolder(folder.path.absolute()), observer, ending).run()


class _GridRun:
    """Delivers the ServerApp's messages to the ClientApp, and records the rounds that they make."""

    def __init__(
        self, fleet: Fleet, folder: RunFolder, observer: Observer, ending: ExitStack
    ) -> None:
        """`ending` gets what must be written however the ServerApp ends."""
        self._fleet, self._folder, self._observer, self._ending = fleet, folder, observer, ending
        self._project, count, seed = Project.of(fleet), len(fleet.names), fleet.training.seed
        self._contexts = [
            self._project.context(NodeInfo(name, index, count))
            for index, name in enumerate(fleet.names)
        ]
        self._generators = [Generators(seed, index) for index in range(count + 1)]  # last: server
        self._is_plain = fleet.training.algorithm == "fedavg"
        self._compressor = "none" if self._is_plain else fleet.training.compressor or "lowrank"
        self._grid = BeerGrid(LocalGrid(count, self._deliver, self._look), self._compressor)
        self._observed, self._thread = Observed(), threading.get_ident()
        self._log: Recorder | None = None  # from the first train message on
        self._round = 0
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        # Each node's weight and metrics, by the round and the prefix of their kind.
        self._replies: defaultdict[tuple[int, str], dict[int, tuple[float, Metrics]]] = defaultdict(
            dict
        )
        self._failures: list[tuple[Fault, TaskError]] = []
        self._newest: defaultdict[int, Metrics] = defaultdict(dict)  # each node's own
        self._has_trained = False

    def run(self) -> Summary:
        began, project = time.perf_counter(), self._project
        self._use_the_servers_generators()
        with users_code("the ServerApp"):
            self._client = wrap(project.load("clientapp", ClientApp))
            project.load("serverapp", ServerApp)(self._grid, project.server_context())
        self._require_training()
        if not self._log:
            raise ConfigError("the app's ServerApp ends without training.")
        return self._sum_up(self._log.start, time.perf_counter() - began)

    def _use_the_servers_generators(self) -> None:
        with self._generators[-1]:
            pass  # they stay the process's own until a node's take their place

    def _look(self) -> None:
        """Called whenever the ServerApp uses its Grid. An older one also does so from threads."""
        if threading.get_ident() == self._thread:
            self._observed.look()
            require_enough_nodes(self._observed.strategy, len(self._contexts))

    def _deliver(self, message: Message) -> Message:
        """Runs the ClientApp on a message. As under Flower, an exception becomes an error reply."""
        index, phase = message.metadata.dst_node_id - node_id(0), phase_of(message)
        name = self._fleet.names[index]
        if self._grid.round > self._round:
            self._begin_round(message)
        self._received[index] += encoded_size(message)
        try:
            with self._generators[index], users_code(name):
                reply: Message = self._client(message, self._contexts[index])
                if reply.has_error():
                    raise RuntimeError(reply.error.reason)
        except TaskError as error:
            fault = Fault(
                round=self._round, node=name, what="failed", detail=str(error).splitlines()[-1]
            )
            self._failures.append((fault, error))
            reply = Message(Error(0, str(error)), reply_to=message)
        self._use_the_servers_generators()
        self._sent[index] += encoded_size(reply)
        if reply.has_content() and phase != "other":
            self._has_trained |= phase == "training"
            self._note(index, TRAINING * (phase == "training"), reply.content)
        return reply

    def _note(self, index: int, prefix: str, content: RecordDict) -> None:
        """Keeps the metrics of a node's reply, with its number of examples as their weight."""
        own = metrics_of(content)
        for key, record in content.config_records.items():  # the older API has them there
            own |= record if key.endswith("res.metrics") else {}
        counts = numbers({key: own.pop(key) for key in _COUNTS if key in own})
        if metrics := numbers(own, prefix):
            self._replies[self._round, prefix][index] = max(counts.values(), default=1), metrics
            self._newest[index] |= metrics

    def _begin_round(self, message: Message) -> None:
        self._require_training()
        if self._log:
            self._end_round(self._log)
        else:
            log = Recorder(self._fleet, self._folder, self._observer, self._start(message))
            self._log = self._ending.enter_context(log)
            self._ending.callback(self._write_results, log)
        self._round = self._grid.round

    def _start(self, message: Message) -> Start:
        """The run's first row, from its first train message."""
        arrays, strategy = from_record(model_in(message), strict=False), self._observed.strategy
        return Start(
            run=secrets.token_hex(6),
            engine="grid",
            nodes=len(self._contexts),
            rounds=self._observed.rounds or self._fleet.training.rounds,
            consensus_rounds=0,
            parameters=sum(array.size for array in arrays.values()) or 1,
            settings={
                "task": self._fleet.file.task.use,
                "algorithm": "fedavg" if self._is_plain else ALGORITHM,
                "compressor": self._compressor,
                "seed": self._fleet.training.seed,
                "strategy": type(strategy).__name__ if strategy else "ServerApp",
            },
        )

    def _end_round(self, log: Recorder) -> None:
        totals = self._sent.total(), self._received.total(), self._grid.traffic.plain_uploaded
        loss = training_loss(self._mean(self._round, TRAINING))
        log.step(self._round, loss, *(total / len(self._contexts) for total in totals))

    def _require_training(self) -> None:
        """A strategy goes on without nodes that fail, but is of no use if all of them have."""
        if self._round and self._failures and not self._has_trained:
            raise self._failures[0][1]

    def _mean(self, round_: int, prefix: str) -> Metrics:
        replies = self._replies[round_, prefix].values()
        return mean_metrics([metrics for _, metrics in replies], [count for count, _ in replies])

    def _metrics(self) -> dict[int, Metrics]:
        """Each round's metrics, as the strategy has aggregated them, or else as FedAvg would."""
        if self._observed.results:
            return by_round(self._observed.results)
        return {r: self._mean(r, "") | self._mean(r, TRAINING) for r in range(1, self._round + 1)}

    def _write_results(self, log: Recorder) -> None:
        """Writes the metrics, the failures and the model, however the ServerApp has ended."""
        self._end_round(log)
        if self._round < log.start.rounds and not sys.exception():
            log.reschedule(Schedule(round=self._round, rounds=self._round))
        metrics: dict[int, Metrics] = {self._round: {}} | self._metrics()
        log.add(*(Evaluation(round=round_, mean=metrics[round_]) for round_ in sorted(metrics)))
        log.add(*(fault for fault, _ in self._failures[:_MOST_FAULTS]))
        if model := {n: a for n, a in self._observed.model().items() if a.dtype.kind in "fiub"}:
            self._folder.write_model(model)

    def _sum_up(self, start: Start, seconds: float) -> Summary:
        by_round, model = self._metrics(), self._observed.model()
        if any(np.isnan(array).any() for array in model.values() if array.dtype.kind == "f"):
            raise DivergedError(
                "the strategy's model is not finite. Lower the app's learning rate."
            )
        summary = Summary(
            run=start.run,
            rounds=self._round,
            consensus_rounds=0,
            seconds=seconds,
            metrics={k: v for round_ in sorted(by_round) for k, v in by_round[round_].items()},
            nodes=[
                NodeSummary(
                    name=name,
                    metrics=self._newest[i],
                    bytes_sent=self._sent[i],
                    bytes_received=self._received[i],
                )
                for i, name in enumerate(self._fleet.names)
            ],
            parameters=start.parameters,
            settings=start.settings,
            verdict=conclude(
                self._grid.traffic.of_a_node(len(self._contexts)),
                by_round,
                (),
                *self._notes(bool(model)),
            ),
        )
        self._folder.write_summary(summary)
        return summary

    def _notes(self, has_model: bool) -> Iterator[Finding]:
        """What the verdict must say about the app, beside whether it learned."""
        if (given := self._fleet.given_rounds) not in (None, self._round):
            rounds = counted(self._round, "round")
            yield Finding(None, f"The app took {rounds}, though training.rounds is {given}.")
        if not has_model:
            yield Finding(
                None, "The ServerApp keeps its final model to itself, so the run has none."
            )
        if self._failures:
            calls, first = counted(len(self._failures), "call"), self._failures[0][1]
            yield Finding(False, f"{calls} of the ClientApp failed. At first, {first}")
