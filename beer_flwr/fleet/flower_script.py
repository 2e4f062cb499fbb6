"""Having a Flower app's ServerApp run once, to write down what it decides for the nodes."""

import os
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

from beer_flwr.errors import BeerError, TaskError
from beer_flwr.fleet.config import Fleet

FILE = "beer-script.safetensors"  # beside the app's pyproject.toml, in a bundle

_WRITER = "beer_flwr.flower.server_side"
_LARGEST_COPY = 2**28  # bytes of a file or folder of the app's
_MARKS = ("pyvenv.cfg", "bundle.json", "metrics.jsonl")
_SCRATCH = "beer-script-"


def with_its_script(fleet: Fleet) -> tuple[Fleet, bytes]:
    """The fleet with the app's rounds and its BeerStrategy's settings, and the script's file.

    The ServerApp gets a process of its own, and a copy of the app's folder to work in. So what it
    seeds, changes or writes there reaches nothing else.
    """
    with TemporaryDirectory(prefix=_SCRATCH) as scratch:
        work, answer = Path(scratch, "work"), Path(scratch, "answer")
        with suppress(shutil.Error):  # if the app needs a file that is missing there, it says so
            shutil.copytree(fleet.task.folder, work, ignore=_not_worth_copying)
        ended = subprocess.run(
            [sys.executable, "-P", "-m", _WRITER, answer],
            input=pickle.dumps(fleet),
            cwd=work,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        if not answer.exists():
            raise TaskError(f"the ServerApp's process ended with the status {ended.returncode}.")
        outcome: tuple[Fleet, bytes] | BeerError = pickle.loads(answer.read_bytes())
    if isinstance(outcome, BeerError):
        raise outcome
    return outcome


def _not_worth_copying(folder: str, names: list[str]) -> list[str]:
    """The entries to leave out: hidden and linked folders, virtual environments, bundles, runs,
    and all that is large."""

    def is_left_out(path: Path) -> bool:
        if not path.is_dir():
            return not path.is_file() or path.stat().st_size > _LARGEST_COPY
        is_marked = any((path / mark).exists() for mark in _MARKS)
        if is_marked or path.is_symlink() or path.name.startswith((".", _SCRATCH)):
            return True
        sizes = accumulate(file.stat().st_size for file in path.rglob("*") if file.is_file())
        return any(size > _LARGEST_COPY for size in sizes)

    return [name for name in names if is_left_out(Path(folder, name))]
