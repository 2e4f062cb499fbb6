"""The charts of a report, made from the histories of runs."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from beer_flwr.core.metrics import ranking_metric, worst_end
from beer_flwr.report.history import Axis, History
from beer_flwr.report.metrics_log import evaluation_rounds
from beer_flwr.report.plots import GREY, Chart, Line
from beer_flwr.report.rows import metric_names

Runs = Mapping[str, Sequence[History]]
"""The repeats of each run of a comparison, by its label."""

MAX_METRICS = 6
_SMOOTHED = "smoothed loss"  # It stands beside the tags of `History.scalars`.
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


def smoothed_loss(history: History) -> dict[int, float]:
    """The training loss as means over stretches of rounds, so that several lines stay apart."""
    ends = evaluation_rounds(history.start.rounds, history.start.rounds, count=60)
    losses = history.scalars.get("training/loss", {})
    stretches = ([*rounds] for _, rounds in groupby(losses, lambda r: bisect_left(ends, r)))
    return {rounds[-1]: sum(losses[r] for r in rounds) / len(rounds) for rounds in stretches}


def representative(repeats: Sequence[History]) -> Sequence[History]:
    """The repeats that finished, or else the one that got furthest."""
    finished = [history for history in repeats if history.outcome == "finished"]
    return finished or [max(repeats, key=lambda history: history.round)]


def compared_metrics(runs: Runs) -> list[str]:
    """The metrics that a comparison has room for."""
    rows = (row for repeats in runs.values() for history in repeats for row in history.evaluations)
    return metric_names(rows)[:MAX_METRICS]


def learning_charts(history: History) -> list[Chart]:
    """A chart for each metric of a run, and one for its training loss."""
    charts = []
    only_the_result = history.summary and len(history.evaluations) == 1  # A table has that.
    for metric in [] if only_the_result else metric_names(history.evaluations)[:MAX_METRICS]:
        worst = worst_end(metric)
        ends = {"worst": worst} if worst else {"lowest": "lowest", "highest": "highest"}
        others = [
            replace(_line(f"{name} node", [history], f"{end}_node/{metric}"), dash=1)
            for name, end in ends.items()
            if history.nodes_differ
        ]
        mean = _line("mean model" if others else "", [history], f"evaluation/{metric}")
        charts.append(_chart(metric, [mean, *others]))

    low, high = (
        _line("range over the nodes", [history], f"training/{end}_node_loss")
        for end in ("lowest", "highest")
    )
    losses = [_line("mean" if np.size(low.x) else "", [history], "training/loss")]
    if np.size(low.x):
        losses.append(replace(low, y=np.full_like(low.y, np.nan), band=(low.y, high.y), colour=0))
    charts.append(_chart("Training loss", losses))
    return [_with_events(chart, history) for chart in _not_empty(charts)]


def traffic_chart(history: History) -> Chart:
    """A node's bytes so far, beside FedAvg's."""
    lines = [
        _line("sent", [history], "bytes/sent"),
        replace(_line("received", [history], "bytes/received"), colour=2),
        replace(_line("FedAvg, each way", [history], "bytes/fedavg"), colour=GREY, dash=1),
    ]
    ends = [float(np.max(each.y, initial=0)) for each in lines]
    far_apart = max(ends) > 10 * min(ends) > 0
    chart = Chart(
        lines,
        title="A node's bytes so far",
        y_in_bytes=True,
        log_y=far_apart,
        y_limits=(min(ends) / 50 if far_apart else 0, None),
    )
    return _with_events(chart, history)


def comparison_charts(runs: Runs) -> list[Chart]:
    """A chart for each metric and one for the training loss, with a line for each label."""
    metrics = compared_metrics(runs)
    tags = {f"{metric} of the mean model": f"evaluation/{metric}" for metric in metrics}
    apart = any(history.nodes_differ for repeats in runs.values() for history in repeats)
    if apart and (ranked := ranking_metric(metrics)):
        tags[f"{ranked} of the worst node"] = f"{worst_end(ranked)}_node/{ranked}"
    tags["Training loss, smoothed"] = _SMOOTHED
    return _not_empty(comparison_chart(title, runs, tag) for title, tag in tags.items())


def cost_charts(runs: Runs) -> list[Chart]:
    """The metric that ranks the runs, against the bytes sent and against those received."""
    metrics = compared_metrics(runs)
    title = ranking_metric(metrics) or next(iter(metrics), "Training loss")
    tag = f"evaluation/{title}" if metrics else _SMOOTHED
    ways: dict[str, Axis] = {"upload": "bytes_sent", "download": "bytes_received"}
    return _not_empty(comparison_chart(f"{title} by {w}", runs, tag, ways[w]) for w in ways)


def error_charts(runs: Runs) -> list[Chart]:
    """A chart for each error term of BEER's proof that the runs have recorded."""
    return _not_empty(
        comparison_chart(title, runs, f"errors/{term}") for term, title in _ERRORS.items()
    )


def comparison_chart(title: str, runs: Runs, tag: str, axis: Axis = "round") -> Chart:
    """A line for each label. A run that diverged leaves the chart, and does not squash the rest."""
    lines = {label: _line(label, repeats, tag, axis) for label, repeats in runs.items()}
    sound = [lines[label] for label in runs if representative(runs[label])[0].outcome != "diverged"]
    chart, values = _chart(title, sound or [*lines.values()], axis), _finite(sound)
    if len(sound) < len(lines) and values.size and (spread := np.ptp(values)):
        low, high = values.min() - spread / 10, values.max() + spread / 10
        if chart.log_y:
            low, high = values[values > 0].min() / 2, values.max() * 4
        chart = replace(chart, y_limits=(low, high))
    ends = [np.max(each.x) for each in lines.values() if np.size(each.x)]
    far_apart = axis != "round" and bool(ends) and max(ends) > 5 * min(ends) > 0
    return replace(chart, lines=[*lines.values()], log_x=far_apart)


def _line(label: str, repeats: Sequence[History], tag: str, axis: Axis = "round") -> Line:
    """The mean and the range of the repeats, in the rounds that they all have."""
    repeats = representative(repeats)
    curves = [smoothed_loss(h) if tag == _SMOOTHED else h.scalars.get(tag, {}) for h in repeats]
    rounds = [r for r in curves[0] if all(r in each for each in curves)]
    y = np.array([[each[r] for r in rounds] for each in curves], np.float64)
    x = np.mean([history.along(axis, rounds) for history in repeats], axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        band = (y.min(axis=0), y.max(axis=0)) if len(repeats) > 1 else None
        return Line(label, x, y.mean(axis=0), band)


def _chart(title: str, lines: Sequence[Line], axis: Axis = "round") -> Chart:
    """A chart of these lines, on a log scale if their values span a factor of 50."""
    values = _finite(lines)
    positive = values[values > 0]
    log_y = positive.size and values.min() >= 0 and positive.max() / 50 > positive.min()
    return Chart(lines, _AXES[axis], title=title, x_in_bytes=axis != "round", log_y=bool(log_y))


def _with_events(chart: Chart, history: History) -> Chart:
    """The chart with marks for the run's faults and its changes of schedule."""
    faults = sorted({fault.round for fault in history.faults if fault.what != "relinked"})
    return replace(
        chart,
        marks=faults if len(faults) <= _MAX_MARKS else [],
        changes=[row.round for row in history.schedules[1:][-_MAX_MARKS:]],
    )


def _finite(lines: Sequence[Line]) -> NDArray[np.float64]:
    values = np.concatenate([[], *(np.asarray(each.y, np.float64) for each in lines)])
    return np.asarray(values[np.isfinite(values)])


def _not_empty(charts: Iterable[Chart]) -> list[Chart]:
    return [chart for chart in charts if _finite(chart.lines).size]
