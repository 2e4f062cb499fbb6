"""Simulating a fleet whose task is a Flower app, with the app's ServerApp run once around it."""

import json
from collections.abc import Callable, Mapping
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from safetensors.numpy import load_file

from beer_flwr.core.layout import Array
from beer_flwr.core.step.settings import Preferences, resolve
from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.storage import read_text, write_atomically
from beer_flwr.report.history import History
from beer_flwr.report.rows import Evaluation, Metrics
from beer_flwr.report.run_folder import METRICS_FILE, RunFolder, Summary
from beer_flwr.simulate.isolation import set_aside
from beer_flwr.simulate.observer import Observer
from beer_flwr.tasks import NodeInfo

if TYPE_CHECKING:
    from beer_flwr.flower.script import Script


def with_its_server_app(
    fleet: Fleet, folder: RunFolder, observer: Observer, run: Callable[[Fleet], Summary]
) -> Summary:
    """`run` is an engine that writes to `folder`. Any other task goes straight to it."""
    if fleet.task.kind != "flower":
        return run(fleet)
    from beer_flwr.flower import journal  # only a fleet that asks imports Flower
    from beer_flwr.flower.project import Project
    from beer_flwr.flower.replay import Replay

    project = Project(fleet.task.folder, fleet.file.task.options)
    for name in project.options.get("node-configs", {}).keys() - set(fleet.names):
        hint = suggestion(name, fleet.names[:50])
        raise ConfigError(f"task.options.node-configs: there is no node {name!r}. {hint}")
    asked = fleet.training.rounds if "rounds" in fleet.file.training.model_fields_set else None
    if asked:
        project.set_rounds(asked)
    summaries: list[Summary] = []
    home = Path.cwd()  # the ServerApp may leave it

    def train(script: "Script") -> tuple[int, dict[str, Array]]:
        rounds = script.rounds or fleet.training.rounds
        if asked not in (None, rounds):
            line = f"its strategy's rounds are {rounds}, so training.rounds = {asked} is not used"
            observer.printed("ServerApp", line)
        options = {**project.options, journal.OPTION: scratch}
        with chdir(home), set_aside(fleet.task.folder):
            summaries.append(run(_following(fleet, script, rounds, options)))
            return rounds, load_file(folder.model_path())

    node = NodeInfo(fleet.names[0], 0, len(fleet.names), fleet.training.seed, project.options)
    with TemporaryDirectory(prefix="beer-") as scratch, chdir(home), set_aside(fleet.task.folder):
        replay = Replay(project, node, asked, Path(scratch), train)
        name = replay.run().name
    [summary] = summaries
    summary.settings["strategy"] = name
    _add_metrics(summary, folder, replay.metrics)
    return summary


def _following(fleet: Fleet, script: "Script", rounds: int, options: dict[str, Any]) -> Fleet:
    from beer_flwr.flower.arrays import Schema

    file, nodes = fleet.file, len(fleet.names)
    meshed = script.needs_one_model(nodes)
    graph = {"topology": "complete"} if meshed and "topology" in fleet.automatic else {}
    sections = {
        "task": file.task.model_copy(update={"options": options}),
        "fleet": file.fleet.model_copy(update=graph),
        "training": file.training.model_copy(update={"rounds": rounds}),
    }
    fleet = Fleet.of(file.model_copy(update=sections), fleet.task)
    if meshed:  # the nodes would find this out too, but only after their first call
        preferences, layout = Preferences(1, app=True), Schema.of(script.initial).layout
        recipe = resolve(fleet.training, preferences, nodes, fleet.topology.spectrum, layout)
        script.require_fitting(recipe, nodes)
    return fleet


def _add_metrics(summary: Summary, folder: RunFolder, by_round: Mapping[int, Metrics]) -> None:
    """The strategy's metrics take the place of the engine's weighted means."""
    history = History.load(folder.path)
    rows = {row.round: row for row in history.evaluations}
    last = summary.rounds + summary.consensus_rounds
    for round_, metrics in by_round.items():
        if metrics:
            round_ = last if round_ == summary.rounds else round_
            rows.setdefault(round_, Evaluation(round=round_, mean={})).mean.update(metrics)
    summary.metrics |= by_round.get(summary.rounds, {})
    folder.write_summary(summary)

    *lines, end = read_text(path := folder.path / METRICS_FILE).splitlines()
    lines = [line for line in lines if json.loads(line)["kind"] != "evaluation"]
    lines += [rows[round_].model_dump_json() for round_ in sorted(rows)]
    write_atomically(path, "".join(f"{line}\n" for line in [*lines, end]).encode())
