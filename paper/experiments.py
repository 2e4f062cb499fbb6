"""The experiments on a9a and Fashion-MNIST."""

import numpy as np
from measuring import NAMES, Finding, of_each_node, start, trace

from beer_flwr.report.plots import Chart, Line

# The authors' code with Metropolis weights: gradient norm and accuracy over the last 500 rounds.
AUTHORS = {"beer": (0.0023, 0.790), "choco": (0.068, 0.766), "dsgd": (0.056, 0.768)}
_RIVALS = ("beer", "choco")
_TARGET = 0.83


def a9a_table(data):
    traces = {
        # The file's gamma is for the compressed algorithms: DSGD mixes in full.
        name: _a9a(data, {"algorithm": name, "gamma": 1 if name == "dsgd" else None})
        for name in AUTHORS
    }
    table = [["", "Gradient norm", "Authors' code", "Test accuracy", "Authors' code"]]
    claims = {}
    for name, (their_norm, their_accuracy) in AUTHORS.items():
        norm, accuracy = (_late(traces[name], key) for key in ("gradient_norm", "accuracy"))
        table.append(
            [
                NAMES[name],
                f"{norm:.2g}",
                f"{their_norm}",
                f"{accuracy:.1%}",
                f"{their_accuracy:.1%}",
            ]
        )
        claim = f"{NAMES[name]} is within 20% of the authors' norm and 0.3 points of their accuracy"
        claims[claim] = abs(norm / their_norm - 1) < 0.2 and abs(accuracy - their_accuracy) < 0.003
    named = {NAMES[name]: each for name, each in traces.items()}
    charts = [
        _chart(named, "round", "gradient_norm"),
        _chart(named, "sent", "gradient_norm", log_x=True),
        _chart(named, "round", "accuracy", y_limits=(0.74, 0.8)),
    ]
    return Finding("a9a, sorted by label over a ring of 10", table, claims, charts)


def a9a_topologies(data, quick):
    graphs = ["ring", "star", "grid", "erdos-renyi:0.5", "erdos-renyi:0.9"]
    settings = {graph: {"fleet.topology": graph} for graph in (graphs[2:3] if quick else graphs)}
    return _forty_nodes("a9a on 40 nodes, by graph", data, settings, "round", quick)


def a9a_compressors(data, quick):
    names = ["none", "gsgd:5", "sign", "quant:4", "topk:10"]
    settings = {
        name: {"compressor": name, "gamma": "auto", "fleet.topology": "grid"}
        for name in (names[2:3] if quick else names)
    }
    return _forty_nodes("a9a on a grid of 40, by compressor", data, settings, "sent", quick)


def fashion_by_label(data, quick):
    double_ring = [[node, (node + step) % 10] for node in range(10) for step in (1, 2)]
    runs = {
        "BEER, ring": {},
        "BEER, ring, no momentum": {"momentum": 0, "lr": 0.02},
        "BEER, 4-regular": {"fleet.topology": "regular:4", "gamma": "auto"},
        "BEER, double ring": {"fleet.topology": double_ring, "lr": 0.1},
        "CHOCO-SGD, ring": {"algorithm": "choco", "lr": 0.02},
        "FedAvg": {"algorithm": "fedavg", "lr": 0.2, "rounds": 1500},
    }
    if quick:
        runs = {label: runs[label] | {"rounds": 100} for label in ("BEER, ring", "CHOCO-SGD, ring")}
    finding, results = _fashion("Fashion-MNIST, one class a node", data, runs, every=25)
    finding.claims["BEER's worst node is 5 points ahead of CHOCO-SGD's"] = (
        results["BEER, ring"]["worst"] > results["CHOCO-SGD, ring"]["worst"] + 0.05
    )
    if not quick:
        finding.claims["BEER on a ring ends above 84%"] = results["BEER, ring"]["worst"] > 0.84
        claim = "with momentum, BEER reaches 83% on a third of FedAvg's upload on every graph"
        finding.claims[claim] = all(
            results[label]["upload"] < results["FedAvg"]["upload"] / 3
            for label, own in runs.items()
            if label.startswith("BEER") and "momentum" not in own
        )
    return finding


def fashion_local_steps(data, quick):
    both = {"task.options.partition": "dirichlet:0.3", "local-steps": 100}
    both["rounds"] = 2 if quick else 40
    runs = {
        "BEER, 4-regular": both | {"fleet.topology": "regular:4"},
        "FedAvg": both | {"algorithm": "fedavg"},
    }
    finding, results = _fashion(
        "Fashion-MNIST, Dirichlet 0.3, 100 local steps", data, runs, every=1
    )
    if not quick:
        finding.claims["BEER reaches 83% on a tenth of FedAvg's upload"] = (
            results["BEER, 4-regular"]["upload"] < results["FedAvg"]["upload"] / 10
        )
    return finding


def _a9a(data, settings):
    return trace(start("a9a.toml", {"task.options.data": data} | settings), every=20)


def _late(columns, key):
    """The mean over the last quarter of the rounds."""
    return columns[key][columns["round"] > 0.75 * columns["round"][-1]].mean()


def _forty_nodes(title, data, settings, x, quick):
    table = [["", "Spectral gap", "BEER: gradient norm", "accuracy", "upload"]]
    table[0] += ["CHOCO-SGD: gradient norm", "accuracy", "upload"]
    traces = {name: {} for name in _RIVALS}
    for label, own in settings.items():
        cells = []
        for name in _RIVALS:
            common = {"task.options.data": data, "fleet.nodes": 40, "algorithm": name}
            simulation = start("a9a.toml", common | own | {"rounds": 1000 if quick else None})
            each = traces[name][label] = trace(simulation, every=20)
            norm, accuracy = _late(each, "gradient_norm"), _late(each, "accuracy")
            cells += [f"{norm:.2g}", f"{accuracy:.1%}", f"{each['sent'][-1] / 1e3:,.0f} kB"]
        table.append([f"`{label}`", f"{simulation.fleet.topology.spectrum.gap:.2g}", *cells])
    ahead = all(
        _late(traces["beer"][label], "gradient_norm") < _late(each, "gradient_norm")
        for label, each in traces["choco"].items()
    )
    limits = {"y_limits": (5e-4, 1), "log_x": x == "sent"}
    charts = [_chart(traces[n], x, "gradient_norm", title=NAMES[n], **limits) for n in _RIVALS]
    return Finding(title, table, {"BEER ends with the smaller gradient in each row": ahead}, charts)


def _fashion(title, data, runs, every):
    table = [["", "lr", "Rounds", "Mean model", "Worst node", "Upload to reach 83%", "Download"]]
    traces, results = {}, {}
    for label, own in runs.items():
        simulation = start("fashion.toml", {"task.options.data": data} | own)
        each = traces[label] = trace(simulation, every)
        reached = each["accuracy"] >= _TARGET
        up, down = (each[key][reached].min(initial=np.inf) for key in ("sent", "received"))
        worst = min(of_each_node(simulation, "accuracy"))
        results[label] = {"worst": worst, "upload": up}
        cells = [label, f"{simulation.recipe.lr}", f"{simulation.recipe.rounds:,}"]
        cells += [f"{each['accuracy'][-1]:.1%}", f"{worst:.1%}"]
        cells += [f"{n / 1e6:.3g} MB" if reached.any() else "not reached" for n in (up, down)]
        table.append(cells)
    charts = [
        _chart(traces, x, "accuracy", log_x=x != "round", y_limits=(0.6, 0.9))
        for x in ("round", "sent", "received")
    ]
    return Finding(title, table, {}, charts), results


def _chart(traces, x, y, **options):
    return Chart(
        [Line(label, each[x], each[y]) for label, each in traces.items()],
        x_label={"round": "round", "sent": "upload a node", "received": "download a node"}[x],
        y_label={"accuracy": "test accuracy", "gradient_norm": "full gradient norm"}[y],
        log_y=y == "gradient_norm",
        x_in_bytes=x != "round",
        **options,
    )
