"""Which runs a folder holds: one of its own, or those of a comparison."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from beer_flwr.errors import ConfigError
from beer_flwr.report.history import read_json
from beer_flwr.report.run_folder import COMPARISON_FILE, METRICS_FILE


class Comparison(BaseModel):
    """The content of comparison.json."""

    format: Literal[1] = 1
    runs: dict[str, list[str]] = Field(min_length=1)  # folders, relative to this file
    notes: list[str] = []


def comparison_in(folder: Path) -> Comparison | None:
    """The folder's comparison, or None if it holds one run. Any other folder is a ConfigError."""
    comparison = read_json(Comparison, folder / COMPARISON_FILE)
    if comparison or (folder / METRICS_FILE).exists():
        return comparison
    if not folder.is_dir():
        hint = f"Did you mean {folder.parent}?" if folder.exists() else "Name a run's folder."
        raise ConfigError(f"{folder} is not a folder. {hint}")
    hint = "Name the --out folder of `beer simulate`, `beer compare` or `beer client`."
    if inside := sorted(folder.glob(f"*/{METRICS_FILE}")):
        hint = f"Did you mean a folder in it, such as {inside[-1].parent}?"
    raise ConfigError(f"{folder} holds no {METRICS_FILE} and no {COMPARISON_FILE}. {hint}")


def run_folders(folder: Path) -> list[Path]:
    """The folders of a comparison's runs, or else this one."""
    if not (comparison := comparison_in(folder)):
        return [folder]
    return [folder / path for paths in comparison.runs.values() for path in paths]
