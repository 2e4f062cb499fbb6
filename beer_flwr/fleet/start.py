"""`training.start-from`: what the plan says of it, and the model that a node then begins with.

Only a few nodes hold the saved model. The run begins from one of them, and the rest download it.
"""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from beer_flwr.core.layout import Layout, Model
from beer_flwr.core.step.settings import MESH
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.bundle import START_FILE, Bundle
from beer_flwr.fleet.checkpoints import newest_tensors
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.saved_models import decode_tensors, load_by_name
from beer_flwr.fleet.schema import LAST
from beer_flwr.fleet.storage import read_bytes
from beer_flwr.wire import beer_pb2 as pb

log = logging.getLogger(__name__)

_KEY = "training.start-from"
_MOST_RUNS = 8


class StartFrom:
    """A fleet file's `start-from`, as `beer init` sees it. `content` is its file's, if any."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._source = fleet, fleet.file.training.start_from
        self.content: bytes | None = None
        if self._source not in ("", LAST) and Path(self._source).is_file():
            self.content = read_bytes(Path(self._source))
            decode_tensors(self.content, f"{_KEY}: {self._source}")
        self._digest = hashlib.sha256(self.content or b"").digest()

    def allows(self, run: pb.Plan) -> bool:
        """Whether that run started from what the fleet file names, and so can go on.

        A file that has been deleted since is known by its name alone.
        """
        if self._source == LAST:
            return bool(run.start.runs)
        if self.content is not None:
            return self._digest == run.start.digest
        return not self._source or (
            run.start.name == Path(self._source).name and not run.start.runs
        )

    def planned(self, run: pb.Plan | None, earlier: Sequence[pb.Plan]) -> pb.Start | None:
        """The `start` field of the next plan, or None if the fleet file has no `start-from`.

        Args:
            run: the plan of the run that goes on, or None for a new run.
            earlier: the plans whose runs "last" may mean, newest first.
        """
        if not self._source:
            return None
        names, without = self._fleet.names, self._fleet.file.training.start_without
        if self._source == LAST:
            # The run before may never have begun: it was not applied, or its code failed at once.
            runs = [name for plan in earlier for name in (plan.run, *plan.start.runs) if name]
            if not runs:
                raise ConfigError(f"{_KEY}: these bundles have had no run yet. Name a file.")
            runs = [*run.start.runs] if run else [*dict.fromkeys(runs)][:_MOST_RUNS]
            return pb.Start(name=LAST, runs=runs, without=without)
        if not run and self.content is None:
            raise _no_file(self._source)
        allowed = self._fleet.file.fleet.aggregators
        if allowed and self._fleet.training.algorithm == MESH:  # Only they can begin the log.
            names = [name for name in names if name in allowed]
        holders = [name for name in (run.start.holders if run else ()) if name in names]
        if not holders and self.content is not None:
            holders = names[: 1 + (len(self._fleet.names) > 2)]  # a spare, but never every device
        return pb.Start(
            name=Path(self._source).name,
            digest=run.start.digest if run else self._digest,
            holders=holders,
            without=without,
        )


def require_file(fleet: Fleet) -> Path | None:
    """The file that a simulation starts from, if any. It refuses "last", and a missing file."""
    source = fleet.file.training.start_from
    if source == LAST:
        raise ConfigError(f"{_KEY}: a simulation has no last run. Name a run's model.safetensors.")
    if source and not Path(source).is_file():
        raise _no_file(source)
    return Path(source) if source else None


def simulated_start(fleet: Fleet, layout: Layout, own: Model) -> Model:
    """The model that a simulation's nodes begin with. `own` is the task's initial one."""
    if not (path := require_file(fleet)):
        return own
    source = f"{_KEY}: {path}"
    saved = decode_tensors(read_bytes(path), source)
    return load_by_name(layout, own, saved, source, fleet.file.training.start_without)


def device_start(
    start: pb.Start, bundle: Bundle, state: Path | None, layout: Layout, own: Model
) -> tuple[Model, pb.Origin | None]:
    """The model of round 0, with its origin if this node holds what the plan starts from."""
    path, source = bundle.path / (bundle.node.start_file or START_FILE), f"{_KEY}: {start.name}"
    if start.digest and path.is_file():
        if hashlib.sha256(content := read_bytes(path)).digest() == start.digest:
            log.info("%s holds %s, which the run starts from", bundle.name, start.name)
            saved = decode_tensors(content, source)
            return load_by_name(layout, own, saved, source, start.without), pb.Origin()
        log.warning("%s is not the file that the run starts from. Copy the bundle again.", path)
    for rank, run in enumerate(start.runs):
        if state and (found := newest_tensors(state, run, layout)):
            round_, saved = found
            log.info("%s holds round %d of run %s, to start from", bundle.name, round_, run)
            model = load_by_name(
                layout, own, saved, f"{_KEY}: the model of run {run}", start.without
            )
            return model, pb.Origin(rank=rank, round=round_)
    return own, None


def _no_file(source: str) -> ConfigError:
    inside = Path(source, "model.safetensors")
    hint = f"Did you mean {inside}?" if inside.is_file() else "Its path is from the fleet file."
    return ConfigError(f"{_KEY}: there is no file {source}. {hint}")
