"""report.html: one page that needs no network, for a run or for a comparison of runs."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from beer_flwr.core.step.settings import MESH
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.storage import write_atomically, write_json
from beer_flwr.report import curves, tables
from beer_flwr.report.differences import differences
from beer_flwr.report.folders import Comparison, comparison_in
from beer_flwr.report.graph_drawing import draw_graph
from beer_flwr.report.history import History
from beer_flwr.report.plots import COLOURS, Chart, inline_svg, style_of
from beer_flwr.report.rows import Fault, metric_names
from beer_flwr.report.run_folder import COMPARISON_FILE, REPORT_FILE
from beer_flwr.text import Track, untracked

_MAX_LANES = 12
_MAX_GRAPHS = 8


def _grid_for(charts: Sequence[Chart]) -> tuple[str, tuple[float, float]]:
    """The CSS class, and the size of a chart in inches, with which these fill their rows."""
    return ("halves", (5.6, 3.0)) if len(charts) in (1, 2, 4) else ("charts", (4.0, 2.7))


_TEMPLATES = Environment(
    loader=PackageLoader("beer_flwr.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"number": tables.number}
_TEMPLATES.globals |= {
    "inline_svg": inline_svg,
    "style_of": style_of,
    "draw_graph": draw_graph,
    "grid_for": _grid_for,
    "MESH": MESH,
    "first_colour": COLOURS[0],
}


def rebuild(folder: Path, track: Track = untracked) -> Path:
    """Writes the page of a run folder, a compare folder, or a client's --out folder."""
    comparison = comparison_in(folder)
    return _write_comparison_page(folder, comparison, track) if comparison else write_report(folder)


def write_report(folder: Path) -> Path:
    """Writes the page of the run in `folder`, from its metrics and, if it has one, its summary."""
    history = History.load(folder)
    return _write(
        folder,
        "run.html",
        history=history,
        start=history.start,
        figures=tables.key_figures(history),
        charts=curves.learning_charts(history),
        uncharted=len(metric_names(history.evaluations)[curves.MAX_METRICS :]),
        schedules=tables.schedule_table(history),
        totals=tables.traffic_table(history) if history.steps else None,
        traffic=curves.traffic_chart(history),
        differences=differences(history.summary.nodes) if history.summary else None,
        errors=curves.error_charts({"": [history]}),
        lanes=_lanes(history.faults),
        faults=tables.fault_table(history),
        troubled={fault.node for fault in history.faults if fault.what != "relinked"},
        nodes=tables.node_table(history),
        settings=tables.common_settings([history]),
    )


def write_comparison(folder: Path, runs: dict[str, list[str]], notes: Sequence[str] = ()) -> Path:
    """Writes comparison.json and the page, with one line in each chart for each label.

    A label's run folders are relative to `folder`. They are repeats, such as seeds, and their mean
    is drawn with their range. `notes` are sentences to stand under the table.
    """
    write_json(folder / COMPARISON_FILE, Comparison(runs=runs, notes=list(notes)))
    return rebuild(folder)


def _write_comparison_page(folder: Path, comparison: Comparison, track: Track) -> Path:
    runs: dict[str, list[History]] = {}
    listed = [(label, path) for label, paths in comparison.runs.items() for path in paths]
    for label, path in track(listed, "reading runs"):
        runs.setdefault(label, []).append(History.load(folder / path))
    if not runs:
        raise ConfigError(f"{folder / COMPARISON_FILE} names no run's folder.")
    starts = [repeats[0].start for repeats in runs.values()]
    graphs = {
        (s.nodes, str(s.settings.get("topology")), s.settings.get("algorithm") == MESH): s
        for s in starts
        if s.graph
    }
    return _write(
        folder,
        "comparison.html",
        runs=runs,
        notes=comparison.notes,
        results=tables.result_table(runs),
        charts=curves.comparison_charts(runs),
        costs=curves.cost_charts(runs),
        errors=curves.error_charts(runs),
        graphs=list(graphs.values())[:_MAX_GRAPHS],
        differences=tables.difference_table(runs),
        settings=tables.common_settings(
            [history for repeats in runs.values() for history in repeats]
        ),
    )


def _lanes(faults: Sequence[Fault]) -> dict[str, list[Fault]]:
    """A time line for each node with a fault, and one for what the others did about it."""
    lanes: dict[str, list[Fault]] = defaultdict(list)
    for fault in faults:
        if fault.what != "relinked":
            room = fault.node in lanes or len(lanes) < _MAX_LANES
            lanes[fault.node if room else "other nodes"].append(fault)
    if relinked := {fault.round: fault for fault in faults if fault.what == "relinked"}:
        lanes["links changed"] = list(relinked.values())
    return lanes


def _write(folder: Path, template: str, **context: object) -> Path:
    page = _TEMPLATES.get_template(template).render(name=folder.resolve().name, **context)
    write_atomically(folder / REPORT_FILE, page.encode(errors="replace"))
    return folder / REPORT_FILE
