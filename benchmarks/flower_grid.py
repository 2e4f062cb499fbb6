"""BeerGrid beside Flower alone: every strategy that flwr ships, and the quickstart's bytes.

    python -m benchmarks.flower_grid strategies [--seeds N] [NAME ...]
    python -m benchmarks.flower_grid quickstart [--seeds N] [NODES:SAMPLED ...]

Both runs of a seed have the same samples, batches and noise. It needs torch and Fashion-MNIST.
"""

import argparse
import logging
import random
from functools import cache, partial

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.clientapp import mod as mods
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server import strategy as older
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as newer

from beer_flwr.flower import BeerGrid, wrap
from beer_flwr.flower.local_grid import LocalGrid, node_id
from beer_flwr.tasks import NodeInfo, partition
from benchmarks.results import markdown, size

NODES, ROUNDS = 10, 20

# What a strategy needs beside its defaults, in each API. The rest take none.
_ADAPTIVE = {"eta": 0.01, "tau": 1e-3}
NEWER = {
    "Bulyan": {"num_malicious_nodes": 1},
    "FedAdagrad": {"eta": 0.05},
    "FedAdam": _ADAPTIVE,
    "FedAvgM": {"server_momentum": 0.5},
    "FedProx": {"proximal_mu": 0.1},
    "Krum": {"num_malicious_nodes": 1},
    "MultiKrum": {"num_malicious_nodes": 1, "num_nodes_to_select": 5},
    "QFedAvg": {"client_learning_rate": 0.1},
}
OLDER = {
    "Bulyan": {"num_malicious_clients": 1, "to_keep": 0},
    "FedAdagrad": {"eta": 0.05, "tau": 1e-3},
    "FedAdam": _ADAPTIVE,
    "FedAvgM": {"server_momentum": 0.5},
    "FedProx": {"proximal_mu": 0.1},
    "Krum": {"num_malicious_clients": 1},
}
_PRIVATE = {"noise_multiplier": 0.02, "num_sampled_clients": NODES}
WRAPPERS = {
    "DifferentialPrivacyServerSideFixedClipping": _PRIVATE | {"clipping_norm": 1},
    "DifferentialPrivacyClientSideFixedClipping": _PRIVATE | {"clipping_norm": 1},
    "DifferentialPrivacyServerSideAdaptiveClipping": _PRIVATE | {"initial_clipping_norm": 1},
    "DifferentialPrivacyClientSideAdaptiveClipping": _PRIVATE | {"initial_clipping_norm": 1},
    "DPFedAvgFixed": _PRIVATE | {"clip_norm": 1},
    "DPFedAvgAdaptive": _PRIVATE | {"init_clip_norm": 1},
}
NO_FLOAT_MODEL = {"FedXgbBagging", "FedXgbCyclic", "FedXgbNnAvg", "FedAvgAndroid"}
_NO_STRATEGY = {"Strategy", "Result", "FedOpt"}  # the last is only a base of others
STRATEGIES = [
    f"{prefix}{name}"
    for prefix, module in (("", newer), ("server.", older))
    for name in module.__all__
    if name not in NO_FLOAT_MODEL | _NO_STRATEGY
]


class Perceptron:
    """One hidden layer, in NumPy. `data` has the training set and the test set."""

    def __init__(self, data, nodes, seed, skew="dirichlet:1"):
        (images, labels), self._test = data
        parts = (partition(labels, NodeInfo("", i, nodes, seed), skew) for i in range(nodes))
        self._parts, self._seed = [(images[part], labels[part]) for part in parts], seed
        self._draws = [np.random.default_rng([seed, node]) for node in range(nodes)]

    def initial(self):
        rng, inputs = np.random.default_rng(self._seed), self._test[0].shape[1]
        shapes = ((inputs, 64), (64,), (64, 10), (10,))
        return [(rng.normal(size=s) * (len(s) - 1) / s[0] ** 0.5).astype("f") for s in shapes]

    def train(self, weights, node):
        images, labels = self._parts[node]
        for batch in np.array_split(self._draws[node].permutation(len(labels)), 20):
            hidden, chances = self._forward(weights, images[batch])
            loss = -np.log(chances[np.arange(len(batch)), labels[batch]] + 1e-9).mean()
            error = (chances - np.eye(10, dtype="f")[labels[batch]]) * (0.1 / len(batch))
            back = (error @ weights[2].T) * (hidden > 0)
            moves = images[batch].T @ back, back.sum(0), hidden.T @ error, error.sum(0)
            weights = [weight - move for weight, move in zip(weights, moves, strict=True)]
        return weights, len(labels), float(loss)

    def score(self, weights):
        hits = self._forward(weights, self._test[0])[1].argmax(1) == self._test[1]
        return {"accuracy": float(hits.mean())}

    @staticmethod
    def _forward(weights, images):
        hidden = np.maximum(images @ weights[0] + weights[1], 0)
        logits = hidden @ weights[2] + weights[3]
        chances = np.exp(logits - logits.max(1, keepdims=True))
        return hidden, chances / chances.sum(1, keepdims=True)


class Tasks:
    """Each node's task, of the kind whose gradient is a whole local training."""

    def __init__(self, tasks):
        self._tasks, self._initial = tasks, tasks[0].initial_parameters()

    def initial(self):
        return [*self._initial.values()]

    def train(self, weights, node):
        task, given = self._tasks[node], dict(zip(self._initial, weights, strict=True))
        loss, moves = task.gradient(given)
        trained = [np.asarray(given[name] - moves[name]) for name in given]
        return trained, task.num_examples, float(loss or 0)

    def score(self, weights):
        return self._tasks[0].evaluate(dict(zip(self._initial, weights, strict=True)))


def quickstart(nodes, seed):
    """The network of Flower's PyTorch quickstart, with one pass over a node's data in a round."""
    from benchmarks import apps

    data = partial(apps.pictures, count=8000 if nodes == 10 else 32_000)
    apps.APPS["grid"] = apps.Plan(apps.networks.quickstart, data, apps.SGD)
    return Tasks([apps.App(NodeInfo("", i, nodes, seed, {"app": "grid"})) for i in range(nodes)])


def run(name, task, nodes, seed, compressor, rounds=ROUNDS, **options):
    """The final scores, and the Grid's traffic."""
    is_older, kind = name.startswith("server."), name.removeprefix("server.")
    module, final = older if is_older else newer, []
    options = {"fraction_evaluate": 0.0, **(OLDER if is_older else NEWER).get(kind, {}), **options}
    if is_older:
        options["initial_parameters"] = ndarrays_to_parameters(task.initial())
        # Its QFedAvg takes each round's loss from here.
        options["evaluate_fn"] = lambda _, weights, __: final.append(weights) or (1.0, {})
    strategy = getattr(module, "FedAvg" if kind in WRAPPERS else kind)(**options)
    if kind in WRAPPERS:
        strategy = getattr(module, kind)(strategy, **WRAPPERS[kind])
    client = wrap(_client(task, kind, is_older))
    contexts = [Context(1, node_id(i), {"partition-id": i}, RecordDict(), {}) for i in range(nodes)]
    local = LocalGrid(nodes, lambda m: client(m, contexts[m.metadata.dst_node_id - node_id(0)]))
    grid = BeerGrid(local, compressor)
    random.seed(seed)
    np.random.seed(seed)
    if is_older:
        components = ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))
        ServerApp(server_fn=lambda _: components)(grid, contexts[0])
    else:
        result = strategy.start(
            grid, ArrayRecord(task.initial()), rounds, train_config=ConfigRecord()
        )
        final.append(result.arrays.to_numpy_ndarrays())
    return task.score(final[-1]), grid.traffic


def _client(task, kind, is_older):
    clipping = "adaptiveclipping_mod" if "Adaptive" in kind else "fixedclipping_mod"
    own_mods = [getattr(mods, clipping)] * ("ClientSide" in kind)

    class Client(NumPyClient):
        def __init__(self, context):
            self.node = context.node_config["partition-id"]

        def fit(self, parameters, config):
            weights, examples, _ = task.train(parameters, self.node)
            if bound := config.get("dpfedavg_clip_norm") or config.get("clipping_norm"):
                moves = [new - old for new, old in zip(weights, parameters, strict=True)]
                scale = min(1, bound / sum(float(np.vdot(move, move)) for move in moves) ** 0.5)
                weights = [old + scale * move for old, move in zip(parameters, moves, strict=True)]
                return (
                    weights,
                    examples,
                    dict.fromkeys(["dpfedavg_norm_bit", "norm_bit"], scale == 1),
                )
            return weights, examples, {}

    def train(message, context):
        given = message.content["arrays"].to_numpy_ndarrays()
        weights, examples, loss = task.train(given, context.node_config["partition-id"])
        metrics = MetricRecord({"num-examples": examples, "train_loss": loss})
        content = RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics})
        return Message(content, reply_to=message)

    if is_older:
        return ClientApp(lambda context: Client(context).to_client())
    app = ClientApp(mods=own_mods)
    app.train()(train)
    return app


def compare(name, make_task, nodes, seeds, **options):
    """The cells of a table's row, from the accuracy to the bytes."""
    plain, ours = (
        [run(name, make_task(seed), nodes, seed, compressor, **options) for seed in range(seeds)]
        for compressor in ("none", "auto")
    )
    before, after = (100 * np.array([s["accuracy"] for s, _ in runs]) for runs in (plain, ours))
    whole, moved = (
        np.mean([t.uploaded.total() + t.downloaded.total() for _, t in runs])
        for runs in (plain, ours)
    )
    first = np.mean([traffic.downloaded["joining"] for _, traffic in ours])
    up = np.mean([traffic.uploaded.total() for _, traffic in ours])
    cells = [f"{before.mean():.1f}%", f"{after.mean():.1f}%", f"{(after - before).min():+.1f}"]
    cells += [size(each / nodes) for each in (whole, up, moved - up - first)]
    return [*cells, f"{(whole - first) / (moved - first):.0f}", f"{whole / moved:.1f}"]


@cache
def _fashion():
    from benchmarks.flower_apps.common import halved

    return halved()[:2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["strategies", "quickstart"])
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_intermixed_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    head = ["Uncompressed", "BeerGrid", "Worst seed", "A node's bytes, uncompressed", "Up", "Down"]
    print(markdown([["", *head, "Times fewer", "With the first model"]]))
    usual = STRATEGIES if given.table == "strategies" else ["10:10", "100:100", "100:10"]
    for row in given.rows or usual:
        if given.table == "strategies":
            cells = compare(row, partial(Perceptron, _fashion(), NODES), NODES, given.seeds)
        else:
            nodes, sampled = map(int, row.split(":"))
            task = partial(quickstart, nodes)
            cells = compare("FedAvg", task, nodes, given.seeds, fraction_train=sampled / nodes)
        print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
