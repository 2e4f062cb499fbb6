"""The numbers of a report, as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, groupby

import numpy as np

from beer_flwr.core.metrics import ranking_metric, worst_end
from beer_flwr.report.curves import Runs, compared_metrics, representative
from beer_flwr.report.history import History
from beer_flwr.report.rows import Evaluation, metric_names
from beer_flwr.report.traffic import fedavg_so_far
from beer_flwr.report.verdict import beside_fedavg
from beer_flwr.text import size, some

MAX_NODE_ROWS = 32
_MAX_FAULT_ROWS = 100
_DIFFERENT_BY_DESIGN = ("seed", "spectral_gap")
_COLUMN_NOTES = {
    "drift": " Drift is how far its own model was from the final one before closing.",
    "work": " Work is the share that it did of what its rounds asked for.",
}


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[list[str]]
    note: str = ""
    bars: Sequence[float] = ()  # for each row, the length of a bar after its first cell


def number(value: object) -> str:
    """A number or a setting, as the report shows it."""
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case float() if not math.isfinite(value):
            return "not finite"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
        case list():
            return f"{len(value):,} listed edges"
    return str(value)


def key_figures(history: History) -> list[tuple[str, str, str]]:
    """The figures at the top of a run's page. Each is a title, a value and a remark."""
    start, summary = history.start, history.summary
    trained = min(history.round, start.rounds)
    figures = [
        (metric, number(last.mean[metric]), _remark(history, last, metric))
        for last in history.evaluations[-1:]
        for metric in metric_names([last])[:3]
    ]
    if not figures and (losses := history.scalars.get("training/loss")):
        figures.append(("training loss", number(losses[max(losses)]), f"in round {max(losses):,}"))
    if history.steps:
        sent, received = history.traffic
        if summary and not start.round:  # It has the last round's bytes in full.
            bits = summary.training_bits
        else:
            values = max(1, trained - start.round) * start.parameters
            bits = 8 * float(history.along("bytes_sent", trained)) / values
        left = ", with those that left early" if history.departures else ""
        figures += [
            ("sent by a node", size(sent), f"{bits:.3g} bits per parameter per round{left}"),
            ("received by a node", size(received), "closing included" * (history.round > trained)),
        ]
    closing = "and closing, " if start.consensus_rounds else ""
    remark = f"{closing}in {summary.seconds:,.1f} s" if summary else f"of {start.rounds:,}"
    return [*figures, ("rounds", f"{trained:,}", remark)]


def _remark(history: History, last: Evaluation, metric: str) -> str:
    """Under a final metric: its round if the run has not finished, or else how the nodes differ."""
    if history.outcome != "finished":
        return f"in round {last.round:,}"
    if not ((own := history.before_closing) and own.nodes_differ and metric in own.lowest):
        return ""
    when = " before closing" if own.round < last.round else ""
    if worst_end(metric):
        return f"worst node {number(own.worst(metric))}{when}"
    return f"nodes {number(own.lowest[metric])} to {number(own.highest[metric])}{when}"


def shares(values: Sequence[float | None]) -> list[float]:
    """The lengths of bars, from 0 to 1. They begin at 0, or at the lowest value if that is less.

    A value that is not finite has no bar.
    """
    known = {value for value in values if value is not None and math.isfinite(value)}
    low, high = min({0, *known}), max(known, default=0)
    return [((value or 0) - low) / (high - low or 1) if value in known else 0 for value in values]


def traffic_table(history: History) -> Table:
    """A node's bytes, the fleet's if there is one, and their ratio to FedAvg's."""
    fedavg, nodes = fedavg_so_far(history), history.start.nodes
    counts = [*history.traffic, fedavg]
    ratios = [beside_fedavg(count, fedavg) if count and fedavg else "" for count in counts[:2]]
    columns = {"a node": 1, "the fleet": nodes} if nodes > 1 else {"": 1}
    rows = [
        [label, *(size(count * times) for times in columns.values()), ratio]
        for label, count, ratio in zip(
            ("sent", "received", "FedAvg, each way"), counts, [*ratios, ""], strict=True
        )
    ]
    note = (
        "A node's bytes are the mean of all, with any aggregators. "
        * (nodes > 1)
        + "Under FedAvg, every node uploads and downloads the whole model in each round. "
        "This compares equal numbers of rounds, not equal accuracy."
    )
    left = " Nodes that left early count until they left, for FedAvg too."
    return Table(["", *columns, ""], rows, note + left * bool(history.departures), shares(counts))


def node_table(history: History) -> Table | None:
    """Each node's result, or in a large fleet those of the worst. Empty columns are left out."""
    if not history.summary:
        return None
    nodes, note = history.summary.nodes, ""
    metrics = metric_names(history.evaluations) or [*history.summary.metrics]
    if len(nodes) > MAX_NODE_ROWS:
        ranked = ranking_metric(metrics)
        which = f"{MAX_NODE_ROWS} with the worst {ranked}" if ranked else f"first {MAX_NODE_ROWS}"
        note = f"The {which}, of {len(nodes):,}. All are in summary.json."
        if ranked:
            sign = 1 if worst_end(ranked) == "lowest" else -1
            scores = [sign * node.metrics.get(ranked, sign * math.inf) for node in nodes]
            nodes = [nodes[i] for i in np.nan_to_num(scores, nan=-math.inf).argsort(kind="stable")]
    headers = ["node", *metrics, "drift", "sent", "received", "epsilon", "work", "note"]
    rows = [
        [
            node.label,
            *(number(node.metrics.get(metric)) for metric in metrics),
            number(node.drift),
            size(node.bytes_sent),
            size(node.bytes_received),
            node.health.spent,
            node.health.share,
            node.health.remarks,
        ]
        for node in nodes[:MAX_NODE_ROWS]
    ]
    filled = [any(column) for column in zip(*rows, strict=True)]
    headers, *rows = ([*compress(row, filled)] for row in (headers, *rows))
    return Table(headers, rows, note + "".join(_COLUMN_NOTES.get(each, "") for each in headers))


def fault_table(history: History) -> Table:
    """The faults by round. Many nodes that did the same in one round share a row."""
    rows = []
    faults = sorted(history.faults, key=lambda fault: (fault.round, fault.what == "relinked"))
    for (round_, what), same in groupby(faults, lambda fault: (fault.round, fault.what)):
        if len(group := [*same]) > 4:
            rows.append([f"{round_:,}", some((fault.node for fault in group), 4), what, ""])
        else:
            rows += [[f"{round_:,}", fault.node, what, fault.detail] for fault in group]
    note = f"The first {_MAX_FAULT_ROWS}. All are in metrics.jsonl." * (len(rows) > _MAX_FAULT_ROWS)
    return Table(["round", "node", "event", ""], rows[:_MAX_FAULT_ROWS], note)


def schedule_table(history: History) -> Table | None:
    """The run's schedules, if the admin has changed it."""
    rows = [
        [f"{row.round + 1:,}", number(row.rounds), number(row.lr), number(row.schedule)]
        for row in history.schedules[-_MAX_FAULT_ROWS:]
    ]
    return Table(["from round", "rounds", "lr", "schedule"], rows) if rows[1:] else None


def common_settings(histories: Sequence[History]) -> dict[str, str]:
    """The settings that all these runs share, as text."""
    first, *others = map(_settings, histories)
    return {key: number(v) for key, v in first.items() if all(s.get(key) == v for s in others)}


def difference_table(runs: Runs) -> Table:
    """The settings in which the runs of a comparison differ."""
    settings = {label: [*map(_settings, repeats)] for label, repeats in runs.items()}
    common = common_settings([history for repeats in runs.values() for history in repeats])
    known = dict.fromkeys(key for repeats in settings.values() for each in repeats for key in each)
    keys = [key for key in known if key not in (*common, *_DIFFERENT_BY_DESIGN)]
    rows = [
        [label, *(", ".join(dict.fromkeys(number(s.get(key)) for s in repeats)) for key in keys)]
        for label, repeats in settings.items()
    ]
    return Table(["run", *(key.replace("_", "-") for key in keys)], rows if keys else [])


def _settings(history: History) -> dict[str, object]:
    start = history.start
    sizes = {"nodes": start.nodes, "parameters": start.parameters}
    return {**sizes, "engine": start.engine, **start.settings}


def result_table(runs: Runs) -> Table:
    """A row for each label of a comparison, with its outcome, final metrics and bytes."""
    metrics = compared_metrics(runs)
    ranked = ranking_metric(metrics)
    rows = []
    for label, repeats in runs.items():
        done = [history for history in repeats if history.outcome == "finished"]
        finals = [history.evaluations[-1] for history in done if history.evaluations]
        scores = [[row.mean.get(metric) for row in finals] for metric in metrics]
        if ranked:
            scores.append([row.worst(ranked) for h in done if (row := h.before_closing)])
        totals = [
            (history.steps[-1].bytes_sent, history.steps[-1].bytes_received, fedavg_so_far(history))
            for history in representative(repeats)
            if history.steps
        ]
        traffic = map(size, np.mean(totals, axis=0)) if totals else ["", "", ""]
        rows.append([label, _outcome(repeats), *map(_spread, scores), *traffic])
    headers = ["run", "outcome", *metrics, *([f"worst node's {ranked}"] if ranked else [])]
    note = (
        "Metrics are those of the mean model, and bytes the nodes' mean, with any aggregators. "
        "The last column is the whole model, to and from every node in each round."
    )
    if ranked and any(repeats[0].start.consensus_rounds for repeats in runs.values()):
        note += " The worst node's is from before closing."
    if any(len(repeats) > 1 for repeats in runs.values()):
        note += " Repeats that finished are averaged, with their standard deviation."
    return Table([*headers, "sent", "received", "FedAvg, each way"], rows, note)


def _outcome(repeats: Sequence[History]) -> str:
    outcomes = [history.outcome for history in repeats]
    if repeats[1:]:
        return ", ".join(f"{outcomes.count(each)} {each}" for each in dict.fromkeys(outcomes))
    return outcomes[0] + ("" if outcomes[0] == "finished" else f" after round {repeats[0].round:,}")


def _spread(values: Sequence[float | None]) -> str:
    """The mean of the values, with their standard deviation if there are several."""
    known = np.array([value for value in values if value is not None], np.float64)
    if known.size < 2 or not np.isfinite(known).all():
        return number(float(known.mean())) if known.size else ""
    return f"{number(float(known.mean()))} ± {known.std(ddof=1):.2g}"
