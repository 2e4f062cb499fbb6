"""From the histories of runs to the charts that show them."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from beer_flwr.report.history import Axis, History
from beer_flwr.report.metrics import metric_names, ranking_metric, worst, worst_end
from beer_flwr.report.metrics_log import evaluation_rounds
from beer_flwr.report.plots import GREY, Chart, Line
from beer_flwr.report.traffic import fedavg_curve

Curve = Callable[[History], Mapping[int, float | None]]
"""A quantity of a run, by round."""

Runs = Mapping[str, Sequence[History]]
"""Repeats of a run, by label."""

MAX_METRICS = 6
_MAX_MARKS = 30
_AXES: dict[Axis, str] = {
    "round": "round",
    "bytes_sent": "sent by a node",
    "bytes_received": "received by a node",
}
_ERRORS = {
    "model_compression": "Model compression ‖h\u2212x‖²",
    "tracker_compression": "Tracker compression ‖g\u2212v‖²",
    "model_consensus": "Model consensus ‖x\u2212x̄‖²",
    "tracker_consensus": "Tracker consensus ‖v\u2212v̄‖²",
}


@dataclass(frozen=True)
class Panel:
    title: str
    chart: Chart


def training_loss(history: History) -> dict[int, float | None]:
    return {step.round: step.loss for step in history.steps}


def smoothed_loss(history: History) -> dict[int, float | None]:
    """Means over stretches of rounds. Several lines of single batches would hide one another."""
    ends = evaluation_rounds(history.start.rounds, history.start.rounds, count=60)
    steps = [(step.round, step.loss) for step in history.steps if step.loss is not None]
    means: dict[int, float | None] = {}
    for _, stretch in groupby(steps, lambda step: bisect_left(ends, step[0])):
        rounds, losses = zip(*stretch, strict=True)
        means[rounds[-1]] = sum(losses) / len(losses)
    return means


def of_mean_model(metric: str) -> Curve:
    return lambda history: {row.round: row.mean.get(metric) for row in history.evaluations}


def of_worst_node(metric: str) -> Curve:
    return lambda history: {row.round: worst(row, metric) for row in history.evaluations}


def of_end(end: str, metric: str) -> Curve:
    return lambda history: {r.round: getattr(r, end).get(metric) for r in history.evaluations}


def of_error(term: str) -> Curve:
    """In training. Closing would add ten powers of ten that hide the rest."""
    return lambda history: {
        row.round: getattr(row, term) for row in history.errors if row.round <= history.start.rounds
    }


def line(label: str, repeats: Sequence[History], curve: Curve, axis: Axis = "round") -> Line:
    """The mean and the range of the repeats, in the rounds that they all have."""
    repeats = counted(repeats)
    curves = [curve(history) for history in repeats]
    rounds = [r for r in curves[0] if all(each.get(r) is not None for each in curves)]
    y = np.array([[each[r] for r in rounds] for each in curves], np.float64)
    x = np.mean([history.along(axis, rounds) for history in repeats], axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        band = (y.min(axis=0), y.max(axis=0)) if len(repeats) > 1 else None
        return Line(label, x, y.mean(axis=0), band)


def counted(repeats: Sequence[History]) -> Sequence[History]:
    """The repeats that finished, or else the one that got furthest."""
    finished = [history for history in repeats if history.outcome == "finished"]
    return finished or [max(repeats, key=lambda history: history.round)]


def run_panels(history: History) -> list[Panel]:
    """Each metric, and the training loss."""
    panels = []
    apart = any(row.nodes_differ for row in history.evaluations)  # on the mesh they seldom do
    only_the_result = history.summary and len(history.evaluations) == 1  # a table has that
    for metric in [] if only_the_result else metric_names(history.evaluations)[:MAX_METRICS]:
        curves = {"mean model" if apart else "": of_mean_model(metric)}
        if apart and worst_end(metric):
            curves["worst node"] = of_worst_node(metric)
        elif apart:
            curves |= {f"{end} node": of_end(end, metric) for end in ("lowest", "highest")}
        first, *others = (line(label, [history], curve) for label, curve in curves.items())
        panels.append(_panel(metric, [first, *(replace(o, dash=1) for o in others)], history))

    ranges = {step.round: step.loss_range for step in history.steps if step.loss_range}
    losses = [line("mean" if ranges else "", [history], training_loss)]
    if ranges:
        low, high = np.array([*ranges.values()]).T
        nothing = np.full(len(ranges), np.nan)
        losses.append(
            Line("range over the nodes", np.array([*ranges]), nothing, (low, high), colour=0)
        )
    return _drawn([*panels, _panel("Training loss", losses, history)])


def traffic_panel(history: History) -> Panel:
    def counts(axis: Axis) -> Curve:
        return lambda history: {step.round: getattr(step, axis) for step in history.steps}

    lines = [
        line("sent", [history], counts("bytes_sent")),
        replace(line("received", [history], counts("bytes_received")), colour=2),
        replace(line("FedAvg, each way", [history], fedavg_curve), colour=GREY, dash=1),
    ]
    ends = [float(np.max(each.y, initial=0)) for each in lines]
    far_apart = max(ends) > 10 * min(ends) > 0
    chart = Chart(
        lines, y_in_bytes=True, log_y=far_apart, y_limits=(min(ends) / 50 * far_apart, None)
    )
    return Panel("A node's bytes so far", _with_events(chart, history))


def comparison_panels(runs: Runs) -> list[Panel]:
    evaluations = [row for each in runs.values() for h in each for row in h.evaluations]
    metrics = metric_names(evaluations)[:MAX_METRICS]
    curves = {f"{metric} of the mean model": of_mean_model(metric) for metric in metrics}
    if (ranked := ranking_metric(metrics)) and any(row.nodes_differ for row in evaluations):
        curves[f"{ranked} of the worst node"] = of_worst_node(ranked)
    curves["Training loss, smoothed"] = smoothed_loss
    return _drawn([Panel(title, comparison_chart(runs, curve)) for title, curve in curves.items()])


def cost_panels(runs: Runs) -> list[Panel]:
    """The metric that ranks the runs, by the bytes that it took."""
    metrics = metric_names(row for each in runs.values() for h in each for row in h.evaluations)
    metric = ranking_metric(metrics) or next(iter(metrics), None)
    title, curve = (metric, of_mean_model(metric)) if metric else ("Training loss", smoothed_loss)
    ways: dict[str, Axis] = {"upload": "bytes_sent", "download": "bytes_received"}
    return _drawn(
        [Panel(f"{title} by {way}", comparison_chart(runs, curve, ways[way])) for way in ways]
    )


def comparison_chart(runs: Runs, curve: Curve, axis: Axis = "round") -> Chart:
    """A line for each label. A run that diverged leaves the chart, and does not squash the rest."""
    lines = [line(label, repeats, curve, axis) for label, repeats in runs.items()]
    sound = [
        each
        for each, repeats in zip(lines, runs.values(), strict=True)
        if counted(repeats)[0].outcome != "diverged"
    ]
    chart = _chart(sound or lines, axis)
    values = _finite(sound)
    if len(sound) < len(lines) and values.size and (spread := np.ptp(values)):
        low, high = values.min() - spread / 10, values.max() + spread / 10
        if chart.log_y:
            low, high = values[values > 0].min() / 2, values.max() * 4
        chart = replace(chart, y_limits=(low, high))
    ends = [np.max(each.x) for each in lines if np.size(each.x)]
    far_apart = axis != "round" and bool(ends) and max(ends) > 5 * min(ends) > 0
    return replace(chart, lines=lines, log_x=far_apart)


def error_panels(runs: Runs) -> list[Panel]:
    charts = {title: comparison_chart(runs, of_error(term)) for term, title in _ERRORS.items()}
    return _drawn([Panel(title, chart) for title, chart in charts.items()])


def _chart(lines: Sequence[Line], axis: Axis) -> Chart:
    values = _finite(lines)
    positive = values[values > 0]
    log_y = positive.size and values.min() >= 0 and positive.max() / 50 > positive.min()
    return Chart(lines, x_label=_AXES[axis], x_in_bytes=axis != "round", log_y=bool(log_y))


def closing_shows(history: History) -> bool:
    """Whether it is wide enough to be seen in a chart."""
    return history.round > 1.01 * history.start.rounds


def _panel(title: str, lines: Sequence[Line], history: History) -> Panel:
    return Panel(title, _with_events(_chart(lines, "round"), history))


def _with_events(chart: Chart, history: History) -> Chart:
    faults = sorted({fault.round for fault in history.faults if fault.what != "relinked"})
    closing, end = history.start.rounds, history.round
    return replace(
        chart,
        marks=faults if len(faults) <= _MAX_MARKS else [],
        changes=[row.round for row in history.schedules[1:][-_MAX_MARKS:]],
        shaded=(closing, end) if closing_shows(history) else None,
    )


def _finite(lines: Sequence[Line]) -> NDArray[np.float64]:
    values = np.concatenate([[], *(np.asarray(each.y, np.float64) for each in lines)])
    return np.asarray(values[np.isfinite(values)])


def _drawn(panels: list[Panel]) -> list[Panel]:
    return [panel for panel in panels if _finite(panel.chart.lines).size]
