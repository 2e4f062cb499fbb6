"""The numbers of a report, as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

import numpy as np

from beer_flwr.report.curves import MAX_METRICS, Runs, counted
from beer_flwr.report.history import History
from beer_flwr.report.metrics import metric_names, ranking_metric, worst, worst_end
from beer_flwr.report.traffic import fedavg_so_far
from beer_flwr.text import size, some

MAX_NODE_ROWS = 32
_MAX_FAULT_ROWS = 100
_DIFFERENT_BY_DESIGN = ("seed", "spectral_gap")


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[list[str]]
    note: str = ""


def number(value: object) -> str:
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
    """Each is a title, a value and a remark."""
    start, figures = history.start, []
    for metric in metric_names(history.evaluations[-1:])[:3]:
        last, own = history.evaluations[-1], history.before_closing
        remark = f"in round {last.round:,}" if history.outcome != "finished" else ""
        if not remark and own and own.nodes_differ and metric in own.lowest:
            remark = f"nodes {number(own.lowest[metric])} to {number(own.highest[metric])}"
            if worst_end(metric):
                remark = f"worst node {number(worst(own, metric))}"
            remark += " before closing" * (own.round < last.round)
        figures.append((metric, number(last.mean[metric]), remark))
    losses = [step for step in history.steps if step.loss is not None]
    if losses and not figures:
        figures.append(("training loss", number(losses[-1].loss), f"in round {losses[-1].round:,}"))
    if history.steps:
        sent, received = history.traffic
        trained = min(history.round, start.rounds)
        if history.summary and not start.round:  # it has the last round's bytes in full
            bits = history.summary.training_bits
        else:
            values = max(1, trained - start.round) * start.parameters
            bits = 8 * float(history.along("bytes_sent", trained)) / values
        rate = f"{bits:.3g} bits per parameter per round"
        rate += ", with those that left early" * bool(history.departures)
        figures.append(("sent by a node", size(sent), rate))
        closing = "closing included" if history.round > start.rounds else ""
        figures.append(("received by a node", size(received), closing))
    remark = f"of {start.rounds:,}"
    if history.summary:
        remark = (
            f"{'and closing, ' * bool(start.consensus_rounds)}in {history.summary.seconds:,.1f} s"
        )
    return [*figures, ("rounds", f"{min(history.round, start.rounds):,}", remark)]


def node_table(history: History) -> Table | None:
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
            scores = np.array([sign * node.metrics.get(ranked, math.inf) for node in nodes])
            nodes = [
                nodes[i] for i in np.argsort(np.nan_to_num(scores, nan=-math.inf), kind="stable")
            ]
    drifts = any(node.drift is not None for node in nodes)
    if drifts:
        note += " Drift is how far its own model was from the final one before closing."
    troubled = any(node.health.remarks for node in nodes)
    worked = any(node.health.work is not None for node in nodes)
    private = any(node.health.spent for node in nodes)
    note += " Work is the share that it did of what its rounds asked for." * worked
    rows = [
        [
            node.name
            + " (aggregator)" * node.aggregates
            + (f" (left in round {node.left_at:,})" if node.left_at is not None else ""),
            *(number(node.metrics.get(metric)) for metric in metrics),
            *[number(node.drift)] * drifts,
            size(node.bytes_sent),
            size(node.bytes_received),
            *[node.health.spent] * private,
            *[node.health.share] * worked,
            *[node.health.remarks] * troubled,
        ]
        for node in nodes[:MAX_NODE_ROWS]
    ]
    headers = ["node", *metrics, *["drift"] * drifts, "sent", "received", *["epsilon"] * private]
    return Table([*headers, *["work"] * worked, *["note"] * troubled], rows, note)


def fault_table(history: History) -> Table:
    """Nodes that did the same in one round share a row."""
    rows = []
    faults = sorted(history.faults, key=lambda fault: (fault.round, fault.what == "relinked"))
    for (round_, what), same in groupby(faults, lambda fault: (fault.round, fault.what)):
        group = list(same)
        if len(group) > 4:
            rows.append([f"{round_:,}", some((fault.node for fault in group), 4), what, ""])
        else:
            rows += [[f"{round_:,}", fault.node, what, fault.detail] for fault in group]
    note = f"The first {_MAX_FAULT_ROWS}. All are in metrics.jsonl." * (len(rows) > _MAX_FAULT_ROWS)
    return Table(["round", "node", "event", ""], rows[:_MAX_FAULT_ROWS], note)


def schedule_table(history: History) -> Table | None:
    rows = [
        [f"{row.round + 1:,}", number(row.rounds), number(row.lr), number(row.schedule)]
        for row in history.schedules[-_MAX_FAULT_ROWS:]
    ]
    return Table(["from round", "rounds", "lr", "schedule"], rows) if rows[1:] else None


def split_settings(runs: Runs) -> tuple[dict[str, str], list[str]]:
    """The settings that all runs have in common, and the keys of the others."""
    starts = [history.start for repeats in runs.values() for history in repeats]
    settings = [
        {"nodes": s.nodes, "parameters": s.parameters, "engine": s.engine, **s.settings}
        for s in starts
    ]
    keys = dict.fromkeys(key for each in settings for key in each)
    differing = [key for key in keys if any(s.get(key) != settings[0].get(key) for s in settings)]
    common = {key: number(value) for key, value in settings[0].items() if key not in differing}
    return common, differing


def result_table(runs: Runs) -> Table:
    metrics = metric_names(row for each in runs.values() for h in each for row in h.evaluations)
    metrics = metrics[:MAX_METRICS]
    ranked = ranking_metric(metrics)
    rows = []
    for label, repeats in runs.items():
        done = [history for history in repeats if history.outcome == "finished"]
        finals = [history.evaluations[-1] for history in done if history.evaluations]
        steps = [history.steps[-1] for history in counted(repeats) if history.steps]
        scores = [[row.mean.get(metric) for row in finals] for metric in metrics]
        if ranked:
            scores.append([worst(row, ranked) for h in done if (row := h.before_closing)])
        traffic = ["", "", ""]
        if steps:
            sent, received = np.mean([(s.bytes_sent, s.bytes_received) for s in steps], axis=0)
            fedavg = fmean(fedavg_so_far(history) for history in counted(repeats))
            traffic = [size(sent), size(received), size(fedavg)]
        rows.append([label, _outcome(repeats), *map(_spread, scores), *traffic])
    headers = ["run", "outcome", *metrics, *([f"worst node's {ranked}"] if ranked else [])]
    note = "Metrics are those of the mean model, and bytes those of one node."
    note += " The last column is the whole model, to and from every node in each round."
    if ranked and any(repeats[0].start.consensus_rounds for repeats in runs.values()):
        note += " The worst node's is from before closing."
    if any(len(repeats) > 1 for repeats in runs.values()):
        note += " Repeats that finished are averaged, with their standard deviation."
    return Table([*headers, "sent", "received", "FedAvg, each way"], rows, note)


def difference_table(runs: Runs) -> Table:
    keys = [key for key in split_settings(runs)[1] if key not in _DIFFERENT_BY_DESIGN]
    rows = []
    for label, repeats in runs.items():
        values = [split_settings({label: [history]})[0] for history in repeats]
        rows.append(
            [label, *(", ".join(dict.fromkeys(v.get(k, "") for v in values)) for k in keys)]
        )
    return Table(["run", *(key.replace("_", "-") for key in keys)], rows if keys else [])


def _outcome(repeats: Sequence[History]) -> str:
    if len(repeats) == 1:
        [history] = repeats
        early = history.outcome != "finished"
        return history.outcome + (f" after round {history.round:,}" if early else "")
    outcomes = [history.outcome for history in repeats]
    return ", ".join(f"{outcomes.count(each)} {each}" for each in dict.fromkeys(outcomes))


def _spread(values: Sequence[float | None]) -> str:
    known = np.array([value for value in values if value is not None], np.float64)
    if known.size < 2 or not np.isfinite(known).all():
        return number(float(known.mean())) if known.size else ""
    return f"{number(float(known.mean()))} ± {known.std(ddof=1):.2g}"
