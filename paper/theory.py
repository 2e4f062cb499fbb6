"""The claims that need no data set."""

from types import SimpleNamespace

import numpy as np
from measuring import NAMES, Finding, of_each_node, start, trace

from beer_flwr.report.plots import Chart, Line


def counter_example():
    simulations = {
        name: start("toys.toml", {"algorithm": name, "rounds": rounds})
        for name, rounds in (("direct", 1000), ("ef21", 3000), ("beer", 3000))
    }
    traces = {name: trace(simulation, every=10) for name, simulation in simulations.items()}
    direct = traces["direct"]
    predicted = 3**0.5 * (1 + 5 * simulations["direct"].recipe.lr) ** direct["round"]
    table = [["", "Rounds", "Distance from the optimum"]]
    table += [[n, f"{t['round'][-1]:,}", f"{t['distance'][-1]:.5g}"] for n, t in traces.items()]
    table.append(["`(1 + 5 lr)^t` times the start", "1,000", f"{predicted[-1]:.5g}"])
    lines = [Line(NAMES.get(name, name), t["round"], t["distance"]) for name, t in traces.items()]
    return Finding(
        "Compressing gradients directly can diverge",
        table,
        {
            "`direct` grows as `(1 + 5 lr)^t`": np.allclose(direct["distance"], predicted, 1e-4),
            "`ef21` converges": traces["ef21"]["distance"][-1] < 1e-6,
            "BEER converges": traces["beer"]["distance"][-1] < 1e-6,
        },
        [Chart(lines, y_label="distance from the optimum", log_y=True)],
    )


def linear_compressor():
    shrink = np.diag([0.9, 0.5, 0.2]).astype(np.float32)
    linear = SimpleNamespace(
        observe=lambda x, update, hints: None,
        compress=lambda z, seed, hints: z @ shrink,
        add_all=lambda total, payloads, weights: np.add(total, np.dot(weights, payloads), total),
    )
    gaps = {}
    for label, compressor in (("`C(z) = diag(0.9, 0.5, 0.2) z`", linear), ("top-1", None)):
        pair = [start("toys.toml", {"algorithm": name}) for name in ("ef", "ef21")]
        gaps[label] = 0
        for _ in range(200):
            for simulation in pair:
                simulation.algorithm.codec = compressor or simulation.algorithm.codec
                simulation.step()
            gaps[label] = max(gaps[label], np.abs(pair[0].models.x - pair[1].models.x).max())
    with_linear, with_top = gaps.values()
    return Finding(
        "Error feedback is EF21 when the compressor is linear",
        [["Compressor", "Largest gap between `ef` and `ef21`"]]
        + [[label, f"{gap:.1e}"] for label, gap in gaps.items()],
        {
            "they are equal, to rounding, for a linear compressor": with_linear < 1e-5,
            "they differ for top-1": with_top > 1e-3,
        },
    )


def drift():
    problem = {"task.use": "toys.py:AtTheOptimum", "fleet.nodes": 8, "compressor": "sign"}
    distances = {}
    for name in ("beer", "choco", "dsgd", "gt"):
        simulation = start("toys.toml", problem | {"algorithm": name, "lr": 0.05})
        distances[name] = []
        for _ in range(400):
            simulation.step()
            distances[name].append(max(of_each_node(simulation, "distance")))
    late = {name: max(each[300:]) for name, each in distances.items()}
    lines = [Line(NAMES.get(n, n), np.arange(1, 401), each) for n, each in distances.items()]
    return Finding(
        "DSGD leaves the optimum, and tracking stays",
        [["", "Furthest node, rounds 301 to 400"]]
        + [[NAMES.get(name, name), f"{distance:.2g}"] for name, distance in late.items()],
        {
            "DSGD and CHOCO-SGD settle away from it": min(late["dsgd"], late["choco"]) > 0.1,
            "`gt` and BEER settle on it": max(late["gt"], late["beer"]) < 1e-5,
        },
        [Chart(lines, y_label="furthest node from the optimum", log_y=True)],
    )


def rate(quick):
    rounds = 1000 if quick else 10_000
    differences = (1, 100) if quick else (1, 3, 10, 100)
    problem = {"task.use": "toys.py:Tilted", "fleet.nodes": 8, "compressor": "sign", "lr": 0.05}
    t = np.arange(1, rounds + 1)
    means = {"beer": {}, "choco": {}}
    for name, own in means.items():
        for difference in differences:
            settings = {"algorithm": name, "rounds": rounds, "task.options.difference": difference}
            norms = trace(start("toys.toml", problem | settings))["squared_gradient_norm"]
            own[difference] = norms.cumsum() / t

    def slope(mean):
        """Of the log-log curve over the run's second half. A running mean cannot beat -1."""
        return np.log2(mean[-1] / mean[rounds // 2 - 1])

    choco = [mean[-1] for mean in means["choco"].values()]
    shown = np.unique(np.geomspace(1, rounds, 100).astype(int)) - 1
    return Finding(
        "BEER's rate does not depend on how much the data differ",
        [["Difference", f"BEER at T = {rounds:,}", "Slope", "CHOCO-SGD", "Slope"]]
        + [
            [
                str(d),
                *(
                    c
                    for own in means.values()
                    for c in (f"{own[d][-1]:.2g}", f"{slope(own[d]):.2f}")
                ),
            ]
            for d in differences
        ],
        {
            "BEER's mean falls as `1/T` at every difference": all(
                slope(mean) < -0.99 for mean in means["beer"].values()
            ),
            "CHOCO-SGD's worsens with the difference": choco == sorted(choco)
            and slope(means["choco"][100]) > -0.5,
        },
        [
            Chart(
                [Line(f"difference {d}", t[shown], mean[shown]) for d, mean in own.items()],
                x_label="T",
                y_label="mean squared gradient norm",
                title=NAMES[name],
                log_x=True,
                log_y=True,
                y_limits=(1e-3, 100),
            )
            for name, own in means.items()
        ],
    )
