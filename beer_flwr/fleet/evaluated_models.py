"""The models that a node has evaluated, until the fleet has judged them, and the best one."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from beer_flwr.core.layout import Array, Model
from beer_flwr.errors import StorageError
from beer_flwr.fleet.checkpoints import Checkpoints
from beer_flwr.fleet.storage import write_atomically
from beer_flwr.protocol.coordinator.ranking import MOST_KEPT, own_score
from beer_flwr.wire import beer_pb2 as pb

log = logging.getLogger(__name__)

_LEAST_UNDECIDED, _UNDECIDED_BYTES = 4, 1 << 30


class EvaluatedModels:
    """Stores evaluated models beside the checkpoints, in their format, without frozen tensors."""

    def __init__(self, checkpoints: Checkpoints, model_bytes: int) -> None:
        self._checkpoints = checkpoints
        fitting = max(_LEAST_UNDECIDED, _UNDECIDED_BYTES // max(1, model_bytes))
        self._most_undecided = min(fitting, MOST_KEPT - 2)
        self._best = self._former_best = 0
        self._kept: dict[int, pb.Evaluation] = {}
        for path in checkpoints.folder.glob("evaluated-*.safetensors"):
            try:
                metadata = checkpoints.read(path)[1]
            except StorageError as error:
                log.warning("ignoring the evaluated model %s: %s", path, error)
                continue
            round_, metrics = int(metadata["round"]), json.loads(metadata["metrics"])
            self._kept[round_] = pb.Evaluation(round=round_, metrics=metrics)

    @property
    def kept(self) -> list[pb.Evaluation]:
        """The metrics of the models that it has, by round."""
        return [each for _, each in sorted(self._kept.copy().items())]

    def put(self, evaluation: pb.Evaluation, model: Model) -> None:
        content = self._checkpoints.encode(
            {"x": model.x, "buffers": model.buffers},
            round=str(evaluation.round),
            metrics=json.dumps(dict(evaluation.metrics)),
        )
        write_atomically(self._path(evaluation.round), content, private=True)
        self._kept[evaluation.round] = evaluation

    def get(self, round_: int, frozen: Mapping[str, Array]) -> Model | None:
        with suppress(StorageError):
            tensors = self._checkpoints.read(self._path(round_))[0]
            return Model(tensors["x"], tensors["buffers"], frozen)
        return None

    def prune(self, view: pb.View) -> bool:
        """Deletes the models that are no longer wanted. Returns whether there were any."""
        policy, kept = view.evaluating, self.kept
        if policy.best != self._best:
            self._former_best, self._best = self._best, policy.best
        # While no coordinator judges them, the node keeps as many as it can of its own best.
        undecided = [each for each in kept if each.round > policy.judged]
        undecided.sort(key=lambda each: own_score(each, policy), reverse=True)
        wanted = {each.round for each in undecided[: self._most_undecided]}
        # A `beer pull --best` may be about to ask for the one that has just been beaten.
        wanted |= {policy.best, 0 if view.ended else self._former_best}
        unwanted = {each.round for each in kept} - wanted
        for round_ in unwanted:
            del self._kept[round_]
            with suppress(OSError):
                self._path(round_).unlink()
        return bool(unwanted)

    def _path(self, round_: int) -> Path:
        return self._checkpoints.folder / f"evaluated-{round_}.safetensors"
