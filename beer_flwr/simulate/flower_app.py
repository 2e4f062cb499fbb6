"""Which engine runs a Flower app, and its script for those that have no server."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from beer_flwr.core.step.settings import MESH
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.config import Fleet, normal_key
from beer_flwr.fleet.flower_script import FILE, with_its_script
from beer_flwr.fleet.toml_input import read_toml
from beer_flwr.report.run_folder import RunFolder, Summary
from beer_flwr.simulate.isolation import set_aside

_GRID_TRAINING = {"algorithm", "compressor", "rounds", "seed"}
_GRID_OPTIONS = {"run-config", "node-config", "node-configs", "trust-aggregation"}


def runs_on_a_grid(fleet: Fleet, engine: str | None) -> bool:
    """Whether the app's own ServerApp runs the rounds. It does unless the user asks for more."""
    obstacle = _without_server_app(fleet) or _setting_for_nodes(fleet)
    if engine == "grid" and obstacle:
        raise ConfigError(f"--engine grid runs a Flower app's ServerApp as it is, but {obstacle}.")
    return engine in (None, "grid") and not obstacle


def why_off_the_grid(fleet: Fleet) -> str:
    """The setting for which an app's ServerApp would not run the rounds, if there is one."""
    return "" if _without_server_app(fleet) else _setting_for_nodes(fleet)


def _without_server_app(fleet: Fleet) -> str:
    if fleet.task.kind != "flower":
        return "the task is no Flower app"
    app = read_toml(fleet.task.folder / "pyproject.toml").get("tool", {}).get("flwr", {})
    return "" if "serverapp" in app.get("app", {}).get("components", {}) else "the app has none"


def _setting_for_nodes(fleet: Fleet) -> str:
    training = fleet.file.training
    keys = [
        f"training.{normal_key(key)}"
        for key in training.model_dump(exclude_defaults=True)
        if key not in _GRID_TRAINING
    ]
    keys += [
        f"task.options.{key}"
        for key in fleet.file.task.options
        if normal_key(key) not in _GRID_OPTIONS
    ]
    keys += ["fleet.topology"] * ("topology" not in fleet.automatic)
    keys += ["training.algorithm"] * (training.algorithm not in (None, MESH, "fedavg"))
    return f"{keys[0]} is for nodes without a server" if keys else ""


def rehearse(fleet: Fleet, folder: RunFolder, run: Callable[[Fleet], Summary]) -> Summary:
    """Runs an engine without a server. A Flower app gets its script first, as from `beer init`."""
    if fleet.task.kind != "flower":
        return run(fleet)
    from beer_flwr.flower.script import OPTION, read_script  # it imports Flower

    fleet, script = with_its_script(fleet)
    with TemporaryDirectory(prefix="beer-") as scratch, set_aside(fleet.task.folder):
        (path := Path(scratch, FILE)).write_bytes(script)
        summary = run(
            fleet.changed(task={"options": fleet.file.task.options | {OPTION: str(path)}})
        )
        summary.settings["strategy"] = read_script(path)[0].strategy
    folder.write_summary(summary)
    return summary
