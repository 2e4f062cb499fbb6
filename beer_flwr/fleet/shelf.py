"""The models that a node has evaluated, until the fleet has judged them, and the best one."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from beer_flwr.core.layout import Array, Model
from beer_flwr.fleet.checkpoints import Checkpoints, UnusableError
from beer_flwr.fleet.storage import write_atomically
from beer_flwr.protocol.ranking import MOST_KEPT
from beer_flwr.wire import beer_pb2 as pb

log = logging.getLogger(__name__)


class Shelf:
    """Its files lie beside the checkpoints, in their format. They hold no frozen tensors."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._kept: dict[int, pb.Evaluation] = {}
        for path in checkpoints.folder.glob("evaluated-*.safetensors"):
            try:
                metadata = checkpoints.read(path)[1]
            except UnusableError as error:
                log.warning("ignoring the evaluated model %s: %s", path, error)
                continue
            round_, metrics = int(metadata["round"]), json.loads(metadata["metrics"])
            self._kept[round_] = pb.Evaluation(round=round_, metrics=metrics)

    @property
    def kept(self) -> list[pb.Evaluation]:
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
        with suppress(UnusableError):
            tensors = self._checkpoints.read(self._path(round_))[0]
            return Model(tensors["x"], tensors["buffers"], frozen)
        return None

    def clear_out(self, orders: pb.Evaluating) -> None:
        rounds = [each.round for each in self.kept if each.round != orders.best]
        undecided = [round_ for round_ in rounds if round_ > orders.judged]
        # The oldest may be the best one of a coordinator that has lost its state.
        for round_ in set(rounds) - {*undecided[:1], *undecided[2 - MOST_KEPT :]}:
            del self._kept[round_]
            with suppress(OSError):
                self._path(round_).unlink()

    def _path(self, round_: int) -> Path:
        return self._checkpoints.folder / f"evaluated-{round_}.safetensors"
