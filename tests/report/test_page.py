import math
import shutil
from dataclasses import replace

import numpy as np
import pytest

from beer_flwr.core.metrics import worst_end
from beer_flwr.core.topology import named_topology
from beer_flwr.errors import ConfigError, DivergedError
from beer_flwr.report import curves, tables
from beer_flwr.report.graph_drawing import SIZE, draw_graph
from beer_flwr.report.history import History
from beer_flwr.report.page import rebuild, write_comparison, write_report
from beer_flwr.report.plots import Chart, Line, inline_svg, save_figure
from beer_flwr.report.rows import ErrorTerms, Fault, Graph
from beer_flwr.report.run_folder import NodeSummary, RunFolder, Summary
from beer_flwr.report.verdict import Verdict

MARKUP = '</svg><script src="//x">$\\frac{$</script>'


def accuracies(round_):
    return [{"accuracy": round_ / 25}, {"accuracy": round_ / 40}]


def graph(topology, nodes):
    edges = list(named_topology(topology, nodes).edges)
    return Graph(nodes=nodes, edge_count=len(edges), degrees=(2, 2), spectral_gap=0.25, edges=edges)


def test_a_run_shows_its_curves_errors_faults_and_graph(record, read_page):
    rows = [
        ErrorTerms(round=5, model_compression=1, model_consensus=2),
        Fault(round=9, node="node-1", what="stopped"),
    ]
    path = record(metrics=accuracies, rows=rows, nodes=4, graph=graph("ring", 4))
    page = read_page(write_report(path))
    titles = ["accuracy", "Training loss", "A node's bytes so far"]
    assert page.charts()[:3] == [f"{title} against round" for title in titles]
    assert [title.split()[1] for title in page.charts()[3:]] == ["compression", "consensus"]
    for words in ("accuracy 0.8 worst node 0.5", "4 bits per", "9 node-1 stopped", "gap 0.25"):
        assert words in page.text
    assert [a.get("class") for t, a in page.tags if t == "circle"] == [None, "troubled", None, None]


def test_curves_stand_at_the_bytes_of_their_rounds(record):
    history = History.load(record(metrics=accuracies))
    mean, worst = curves.learning_charts(history)[0].lines
    assert np.allclose(mean.y, mean.x / 25) and np.allclose(worst.y, mean.x / 40)
    sent, received = (chart.lines[0] for chart in curves.cost_charts({"a": [history]}))
    assert np.allclose(sent.x, 50 * mean.x) and np.allclose(received.x, 100 * mean.x)


def test_nodes_that_hold_one_model_get_one_curve(record, read_page, tmp_path):
    path = record(metrics=lambda round_: [{"accuracy": round_ / 25}] * 2)
    assert len(curves.learning_charts(History.load(path))[0].lines) == 1
    assert "worst node" not in read_page(write_report(path)).text
    assert read_page(write_comparison(tmp_path, {"a": [path.name]})).charts() == [
        "accuracy of the mean model against round",
        "Training loss, smoothed against round",
        "accuracy by upload against sent by a node",
        "accuracy by download against received by a node",
    ]


def test_bytes_stand_beside_fedavgs_for_the_rounds_that_each_node_took(record, read_page):
    text = read_page(write_report(record(buffers=25))).text
    assert "sent 1.0 kB 2.0 kB 10 times less than FedAvg" in text
    assert "received 2.0 kB 4.0 kB 5.0 times less than FedAvg" in text
    assert "FedAvg, each way 10.0 kB 20.0 kB" in text
    left = record("left", buffers=25, rows=[Fault(round=4, node="node-1", what="stopped")])
    assert "FedAvg, each way 6.0 kB 12.0 kB" in read_page(write_report(left)).text


def test_the_totals_of_a_finished_run_are_those_of_its_verdict(record):
    told = {"bytes_sent": 1100, "bytes_received": 2200, "fedavg_bytes": 8000}
    verdict = Verdict(agreed=True, learned=True, findings=[], warnings=[], **told)
    node = NodeSummary(name="a", metrics={}, bytes_sent=1100, bytes_received=2200)
    sizes = {"rounds": 20, "parameters": 100, "nodes": [node]}
    summary = Summary.model_construct(verdict=verdict, seconds=1, **sizes)
    history = replace(History.load(record()), summary=summary)
    figures = {title: value for title, value, _ in tables.key_figures(history)}
    assert "4.4 bits per parameter" in str(tables.key_figures(history))
    assert (figures["sent by a node"], figures["received by a node"]) == ("1.1 kB", "2.2 kB")
    assert [row[1] for row in tables.traffic_table(history).rows] == ["1.1 kB", "2.2 kB", "8.0 kB"]


def test_the_fleets_bytes_include_those_of_its_aggregator(record):
    told = {"bytes_sent": 1000, "bytes_received": 2000, "fedavg_bytes": 8000}
    told |= {"aggregator_bytes": (5000, 8000), "mean_bytes": (3000, 5000)}
    verdict = Verdict(agreed=True, learned=True, findings=[], warnings=[], **told)
    history = replace(History.load(record()), summary=Summary.model_construct(verdict=verdict))
    sent, received, _ = tables.traffic_table(history).rows
    assert (sent[1:3], received[1:3]) == (["3.0 kB", "6.0 kB"], ["5.0 kB", "10.0 kB"])


def test_a_node_that_left_does_not_make_the_rounds_look_cheaper():
    nodes = [
        NodeSummary(name="a", metrics={}, bytes_sent=2000, bytes_received=0),
        NodeSummary(name="b", metrics={}, bytes_sent=500, bytes_received=0, left_at=5),
    ]
    assert Summary.model_construct(rounds=20, parameters=100, nodes=nodes).training_bits == 8


def test_the_page_shows_how_the_nodes_differ(record, read_page):
    path, sent = record(), {"metrics": {}, "bytes_sent": 1, "bytes_received": 1}
    nodes = [
        NodeSummary(name="a", examples=30, loss=0.5, labels={"10": 30}, **sent),
        NodeSummary(name="b", examples=10, loss=2, labels={"9": 5, MARKUP: 5}, **sent),
        NodeSummary(name="c", examples=0, loss=math.inf, **sent),
    ]
    sizes = {"rounds": 20, "consensus_rounds": 0, "parameters": 100, "seconds": 1}
    RunFolder(path).write_summary(Summary(metrics={}, nodes=nodes, **sizes))
    page = read_page(write_report(path))
    for words in ("0 to 30 examples", "50% of a node's", "loss was 0.5 to 2", f"9 10 {MARKUP}"):
        assert words in page.text
    cells = [a["title"] for tag, a in page.tags if tag == "i" and "title" in a]
    assert cells[:2] == ["10: 100%", "9: 50%"] and "script" not in dict(page.tags)


def test_the_highest_loss_has_the_longest_bar_whatever_its_sign():
    assert tables.shares([1, 4, None, math.inf]) == [0.25, 1, 0, 0]
    assert tables.shares([-5, -1, -2]) == [0, 1, 0.75]


def test_a_comparison_smooths_the_training_loss(record):
    history = History.load(record(rounds=900, loss=lambda r: 1 + (-1) ** r))
    smoothed = curves.smoothed_loss(history)
    assert 50 < len(smoothed) <= 60 and max(smoothed) == 900
    assert all(abs(loss - 1) < 0.1 for round_, loss in smoothed.items() if round_ > 300)


def test_a_users_text_stays_text_and_nothing_is_fetched(record, read_page, tmp_path):
    named = graph("ring", 2).model_copy(update={"names": [MARKUP, "b"]})
    path = record(
        metrics=lambda _: [{MARKUP: 1.0}],
        rows=[Fault(round=1, node=MARKUP, what=MARKUP, detail=MARKUP)],
        settings={"task": MARKUP, "topology": MARKUP, MARKUP: MARKUP},
        graph=named,
    )
    failed = record("failed", error=DivergedError(MARKUP))
    comparison = write_comparison(tmp_path, {MARKUP: [path.name]}, [MARKUP])
    for page in map(read_page, [write_report(path), write_report(failed), comparison]):
        assert MARKUP in page.text
        for tag, attributes in page.tags:
            assert tag not in ("script", "link", "img", "iframe") and "src" not in attributes
            assert all(url.startswith("#") for key, url in attributes.items() if "href" in key)


@pytest.mark.parametrize(
    "values", [[], [0, 0], [1], [math.nan], [-1, 1e308, math.inf], [1e-320, 1]]
)
@pytest.mark.parametrize("log", [False, True])
def test_any_numbers_can_be_drawn(values, log):
    chart = Chart([Line("", np.arange(len(values)), values)], log_x=log, log_y=log)
    svg = inline_svg(chart, (4, 3))
    assert "<path" in svg and "nan" not in svg and "$" not in svg


def test_a_diverged_run_without_metrics_says_what_happened(record, read_page):
    path = record(error=DivergedError("lower lr"), loss=lambda r: 10.0 ** (40 * r), nodes=1)
    text = read_page(rebuild(path)).text
    assert "This run diverged. Its record ends at round 7 of 20. lower lr" in text


def test_ten_thousand_nodes_make_a_small_page_that_names_the_worst(record, read_page):
    ring = graph("ring", 10_000)
    path = record(metrics=accuracies, nodes=10_000, graph=ring, settings={"topology": "ring"})
    nodes = [
        NodeSummary(name=f"n{i}", metrics={"accuracy": -i}, bytes_sent=1, bytes_received=1)
        for i in range(10_000)
    ]
    sizes = {"rounds": 20, "consensus_rounds": 0, "parameters": 100, "seconds": 1}
    RunFolder(path).write_summary(Summary(metrics={}, nodes=nodes, **sizes))
    assert write_report(path).stat().st_size < 400_000
    text = read_page(path / "report.html").text
    assert "n9999 " in text and "n0 " not in text and "32 with the worst accuracy" in text


@pytest.mark.parametrize("topology", ["ring", "star", "grid", "torus", "complete", "regular:4"])
@pytest.mark.parametrize("nodes", [1, 2, 3, 12, 13])
def test_each_node_of_a_graph_has_its_own_place(topology, nodes):
    drawing = draw_graph(graph(topology, nodes), topology)
    places = np.array([dot[2:] for dot in drawing.dots])
    assert places.shape == (nodes, 2) and places.min() > 0 and places.max() < SIZE
    distances = np.linalg.norm(places[:, None] - places, axis=2) + SIZE * np.eye(nodes)
    assert distances.min() > 2 * drawing.radius


@pytest.mark.parametrize(
    ("metric", "end"),
    [
        ("eval_acc", "lowest"),
        ("F1", "lowest"),
        ("valLoss", "highest"),
        ("reward error", "highest"),
        ("normal", None),
        ("num-examples", None),
    ],
)
def test_the_worst_node_is_named_only_where_the_metric_tells(metric, end):
    assert worst_end(metric) == end


def test_a_comparison_averages_repeats_and_survives_a_move(record, read_page, tmp_path):
    (tmp_path / "all").mkdir()
    paths = {
        "beer": [record(f"all/{a}", metrics=lambda _, a=a: [{"acc": a}]) for a in (0.5, 0.7)],
        "direct": [record("all/x", error=DivergedError(), loss=lambda r: 10.0**r)],
    }
    names = {label: [path.name for path in each] for label, each in paths.items()}
    first = write_comparison(tmp_path / "all", names, ["Tuned."]).read_text()
    runs = {label: [*map(History.load, each)] for label, each in paths.items()}
    beer, direct = tables.result_table(runs).rows
    assert beer[1:3] == ["2 finished", "0.6 ± 0.14"] and direct[1] == "diverged after round 7"
    chart = curves.comparison_chart("", runs, "training/loss")
    assert len(chart.lines) == 2 and chart.y_limits[1] < 2

    (tmp_path / "moved").mkdir()
    moved = shutil.move(tmp_path / "all", tmp_path / "moved" / "all")
    (moved / "report.html").unlink()
    assert rebuild(moved).read_text() == first
    assert "Tuned." in read_page(moved / "report.html").text


def test_a_folder_without_a_run_is_refused_with_a_hint(record, tmp_path):
    run = record()
    with pytest.raises(ConfigError, match=f"such as {run}"):
        rebuild(tmp_path)
    with pytest.raises(ConfigError, match=f"Did you mean {run}"):
        rebuild(run / "metrics.jsonl")


def test_figures_are_saved_by_their_suffix(tmp_path):
    charts = [Chart([Line("costs $1 or $2", [1, 2], [3, 4])])] * 2
    save_figure(tmp_path / "a.png", charts)
    save_figure(tmp_path / "a.svg", charts)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "a.svg").read_text().count(">costs $1 or $2<") == 1
