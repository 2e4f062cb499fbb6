"""A ServerApp in a simulation, where it runs once, from its first line to its last.

Its first train message sets off the whole training, by the script. Then each of its rounds is
answered with what the nodes did in that round. So it aggregates their metrics, evaluates the
model and saves it with its own code. If it asks for anything else than the script did, that is an
error, since real nodes follow the script alone.
"""

import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any
from unittest.mock import patch

from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import Result

from beer_flwr.core.step.settings import require_examples
from beer_flwr.errors import ConfigError
from beer_flwr.flower import aggregation, internals
from beer_flwr.flower.app import Request, examples_of, require_the_model
from beer_flwr.flower.arrays import Arrays, to_record
from beer_flwr.flower.journal import Journal
from beer_flwr.flower.legacy import Legacy
from beer_flwr.flower.metrics import SERVER, TRAINING, numbers
from beer_flwr.flower.project import Project
from beer_flwr.flower.script import EVALUATE, KINDS, TRAIN, Script, quiet, seeded
from beer_flwr.flower.server_side import Escape, ServerSide, Start, unanswerable
from beer_flwr.flower.stand_in import RUN_ID
from beer_flwr.report.rows import Metrics
from beer_flwr.tasks import NodeInfo
from beer_flwr.text import size

Train = Callable[[Script], tuple[int, Arrays]]
"""Runs the fleet, and returns the number of its rounds and its final model."""

_SAMPLE = "the sample of nodes"


class Replay(ServerSide):
    """`metrics` has the strategy's own by round."""

    def __init__(
        self, project: Project, node: NodeInfo, rounds: int | None, folder: Path, train: Train
    ) -> None:
        super().__init__(project, node, rounds)
        self.metrics: defaultdict[int, Metrics] = defaultdict(dict)
        self._journal, self._train = Journal(folder), train
        self._watches = self._has_own_start = True
        self._round = self._last_round = 0
        self._configured: tuple[str, int] | None = None  # what the strategy is about to send
        self._initial_model: Arrays = {}
        self._final: Arrays = {}
        self._recorded: dict[tuple[str, int], dict[int, RecordDict]] = {}
        self._unsteady = {"server-round"}  # keys of the config that are not compared

    def run(self) -> Script:
        with quiet():
            script = super().run()
        if not self._last_round:
            self._watches = False
            self._run_the_fleet(script)
        return script

    def surroundings(self) -> ExitStack:
        return ExitStack()

    def begin(self, start: Start) -> Result:
        self._watches, strategy = start.watches, start.strategy
        self._has_own_start = any(aggregation.own_methods(strategy, "start"))
        theirs = strategy.strategy if isinstance(strategy, Legacy) else strategy
        with aggregation.keeping_the_model(theirs), ExitStack() as stack:
            for kind in KINDS:
                for stage, wrapper in (("configure", self._seeding), ("aggregate", self._noting)):
                    method = getattr(strategy, name := f"{stage}_{kind}")
                    stack.enter_context(
                        patch.object(strategy, name, partial(wrapper, kind, method))
                    )
            result = start.resume()
        for round_, record in getattr(result, "evaluate_metrics_serverapp", {}).items():
            self.metrics[round_] |= numbers(record, SERVER)
        return result

    def answer(self, messages: list[Message]) -> list[Message]:
        script = self.script = self.script or self.script_of_own_loop(messages)
        message_type = messages[0].metadata.message_type
        kind = message_type.partition(".")[0]
        if kind not in KINDS or not (self._round or kind == TRAIN or script.rounds):
            raise unanswerable(message_type)
        if not script.rounds:  # a loop of its own
            self._round += kind == TRAIN
        elif self._configured != (kind, self._round):
            raise unanswerable(message_type)
        self._configured = None
        self._compare(kind, messages, script)
        if not self._last_round:
            self._run_the_fleet(script)
        if self._round > self._last_round:
            raise ConfigError(
                f"the ServerApp asks for round {self._round}, but the fleet has trained "
                f"{self._last_round}. Train once, and set training.rounds to the app's number."
            )
        if self._watches and (before := self._round - (kind == TRAIN)):
            require_the_model(messages, to_record(self._model(before)))
        return self._replies(kind, messages[0])

    def _run_the_fleet(self, script: Script) -> None:
        needed = sum(a.nbytes for a in script.initial.values()) * (script.rounds or 1)
        if self._watches and needed > (free := shutil.disk_usage(gettempdir()).free):
            raise ConfigError(
                f"the ServerApp looks at the model of each round, which takes {size(needed)}, and "
                f"{gettempdir()} has {size(free)} free. Name a larger folder in TMPDIR."
            )
        self._journal.open(script, keeps_models=self._watches)
        self._initial_model = script.initial
        try:
            self._last_round, self._final = self._train(script)
        except Exception as error:
            if not self._round:
                raise
            raise Escape(error) from None
        self._recorded = self._journal.replies()
        if request := script.last_request(TRAIN):  # a fleet that samples cannot tell beforehand
            trained = (each for (kind, _), each in self._recorded.items() if kind == TRAIN)
            replies = (records for each in trained for records in each.values())
            require_examples(examples_of(records, request.weighted_by) for records in replies)

    def _model(self, round_: int) -> Arrays:
        """In the app's order, and without the arrays that the nodes keep to themselves."""
        own = self._journal.model(round_) if round_ < self._last_round else {}
        return {
            name: own.get(name, self._final[name])
            for name in self._initial_model
            if name in self._final
        }

    def _replies(self, kind: str, message: Message) -> list[Message]:
        replies, model = [], to_record(self._model(self._round)) if kind == TRAIN else None
        for node, records in sorted(self._recorded.get((kind, self._round), {}).items()):
            content = records if model is None else Request.of(message).with_model(model, records)
            asked = internals.message_to(node, RUN_ID, message.metadata.message_type, RecordDict())
            replies.append(Message(content, reply_to=asked))
        return replies

    def _compare(self, kind: str, messages: list[Message], script: Script) -> None:
        asked, differing = script.in_round(kind, self._round), set()
        if len(messages) != (self.node.count if asked.by_node is None else len(asked.by_node)):
            differing.add(_SAMPLE)
        for message in messages:
            ours, theirs = asked.of_node(message.metadata.dst_node_id), Request.of(message).config
            if ours is None:
                differing.add(_SAMPLE)
            elif script.rounds or kind == TRAIN:
                keys = {*ours.config, *theirs}
                differing |= {key for key in keys if ours.config.get(key) != theirs.get(key)}
        if self._round == 1 and not self._has_own_start:
            self._unsteady |= differing  # such as a time, since no reply has come yet to change it
        if differing := differing - self._unsteady:
            raise ConfigError(
                f"in round {self._round} the ServerApp sets {min(differing)!r} otherwise than "
                f"{script.name} does from the round's number alone, and over relays nodes know "
                "no more than that. Run the app inside Flower, with BeerStrategy."
            )

    def _seeding(self, kind: str, configure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._round = kwargs.get("server_round") or args[0]
        self._configured = kind, self._round
        with seeded(self.node.seed, self._round, KINDS.index(kind)):
            return list(configure(*args, **kwargs))

    def _noting(self, kind: str, aggregate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = aggregate(*args, **kwargs)
        record: MetricRecord | None = result if kind == EVALUATE else result[1]
        self.metrics[self._round] |= numbers(record or {}, TRAINING * (kind == TRAIN))
        return result
