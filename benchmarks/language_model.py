"""Language models on sites with unlike texts: the defaults beside FedAvg and SparseLoCo.

As in a Flower app, each round is a local training with a new optimizer. `TUNING` has the
settings that were tried besides each method's defaults.
"""

import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partialmethod
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import torch
from torch.nn.functional import cross_entropy

from beer_flwr.core.step.aggregation import Aggregator
from beer_flwr.core.step.mesh import Common
from beer_flwr.simulate.vector.simulation import Simulation
from benchmarks import networks
from benchmarks.apps import PACKAGES, source_of
from benchmarks.fleet import Settings, make_fleet, qualified
from benchmarks.results import Result, Timed, size
from benchmarks.zoo import pretrained
from benchmarks.zoo.problem import TEST_SITE, App, Problem

DEFAULTS, FEDAVG, SPARSELOCO = "Defaults", "FedAvg", "SparseLoCo"
METHODS: dict[str, Settings] = {
    DEFAULTS: {},
    FEDAVG: {"algorithm": "fedavg"},
    SPARSELOCO: {"algorithm": "sparseloco"},
}
TUNING: dict[str, dict[str, list[Settings]]] = {
    "FromNothing": {
        DEFAULTS: [
            {"compressor": "lowrank:7%"},
            {"compressor": "lowrank:7%", "outer-lr": 1.5},
            {"compressor": "lowrank:5-50%"},
            {"compressor": "lowrank:3-30%"},
        ],
        SPARSELOCO: [
            {"outer-lr": 2},
            {"outer-lr": 0.7},
            {"outer-lr": 0.5},
            {"outer-lr": 0.7, "sparseloco-share": 1 / 64},
        ],
    },
    "Pretrained": {
        DEFAULTS: [
            {"compressor": "lowrank:25%", "outer-lr": 1.5},
            {"compressor": "lowrank:20-40%"},
            {"compressor": "lowrank:20-60%", "outer-lr": 1.2},
        ],
        SPARSELOCO: [
            {"outer-lr": 2},
            {"outer-lr": 1.5},
            {"outer-lr": 1.5, "sparseloco-share": 1 / 64},
        ],
    },
}


class NextToken(Problem):
    """Each site has one text. The test has windows of every text, which no site trains on."""

    context: int
    held_out: int  # windows of each text

    def __init__(self, texts: list[torch.Tensor]) -> None:
        super().__init__()
        windows = [text.unfold(0, self.context + 1, self.context + 1) for text in texts]
        order = torch.Generator().manual_seed(0)
        self._windows = [each[torch.randperm(len(each), generator=order)] for each in windows]

    def draw(self, site, size):
        if site == TEST_SITE:
            rows = torch.cat([each[: self.held_out] for each in self._windows])
        else:
            own = self._windows[site][self.held_out :]
            rows = own[torch.randint(len(own), (size,))]
        return rows[:, :-1], rows[:, 1:].flatten()


class FromNothing(NextToken):
    """A transformer of 3.8 million values learns the bytes of eight Python packages."""

    nodes, rounds, steps, batch = 8, 16, 8, 8
    context, held_out, width = networks.CONTEXT, 100, 384

    def __init__(self):
        super().__init__([torch.tensor(list(source_of(name))) for name in PACKAGES[: self.nodes]])
        self.network = networks.Transformer(self.width)

    def loss(self, tokens, following):
        return cross_entropy(self.network(tokens), following)

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, fused=True)


class Pretrained(NextToken):
    """All 82 million values of distilgpt2 are tuned on Python, on English and on C."""

    nodes, rounds, steps, batch = 3, 8, 8, 2
    context, held_out, model = 64, 16, "distilbert/distilgpt2"

    def __init__(self):
        from transformers import AutoModel

        super().__init__(_tokens(self.model))
        self.body = AutoModel.from_pretrained(self.model)

    def loss(self, tokens, following):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.training):
            states = self.body(tokens, use_cache=False).last_hidden_state.flatten(0, 1)
            logits = states @ self.body.get_input_embeddings().weight.T  # the head is tied
        return cross_entropy(logits.float(), following)

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


@cache
def _tokens(model: str) -> list[torch.Tensor]:
    """Of three texts that come with Python: a package, its reference manual and its headers."""
    from transformers import AutoTokenizer

    headers = sorted(Path(sysconfig.get_path("include")).glob("*.h"))
    texts = source_of("asyncio").decode(), "".join(topics.values())
    texts += ("".join(path.read_text("utf-8") for path in headers),)
    tokenizer = AutoTokenizer.from_pretrained(model)
    # The tokenizer spends a token on each space, so indentation would be most of the text.
    plain = [" ".join(text.split())[:200_000] for text in texts]
    return [torch.tensor(tokenizer(text, verbose=False).input_ids) for text in plain]


class Classifier(Problem):
    """All 23 million values of MiniLM learn which package a line of Python is from.

    No default was chosen with this problem in view.
    """

    nodes, rounds, steps, batch = 4, 12, 8, 16

    def __init__(self):
        from transformers import AutoModel

        super().__init__()
        self.body = AutoModel.from_pretrained(pretrained.MODEL, add_pooling_layer=False)
        self.head = torch.nn.Linear(self.body.config.hidden_size, len(PACKAGES))

    def draw(self, site, size):
        return pretrained.skewed_draw(*pretrained.labelled_lines(), site, size)

    def loss(self, tokens, labels):
        return cross_entropy(self.head(self.body(tokens)[0].mean(1)), labels)

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


PROBLEMS = {kind.__name__: kind for kind in (FromNothing, Pretrained, Classifier)}


@cache
def _problem(name: str, seed: int) -> Problem:
    """One module serves all sites, since each loads its weights before it trains."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return PROBLEMS[name]()


def make(node):
    return App(_problem(node.options["problem"], node.seed), node.index, node.seed)


@dataclass
class Outcome:
    """The bytes are an ordinary member's, and the seconds the mean node's."""

    first_loss: float
    loss: float = 0
    received: float = 0
    uploads: list[float] = field(default_factory=list)  # in each round
    training: float = 0  # CPU seconds in a round
    coding: float = 0  # the same for all else: compressing, decoding and stepping
    summing: float = 0  # and for what an aggregator does besides

    @property
    def sent(self) -> float:
        return sum(self.uploads)

    @property
    def moved(self) -> float:
        return self.sent + self.received

    @property
    def row(self) -> list[str]:
        rounds = ", ".join(map(size, self.uploads))
        totals = f"{self.first_loss:.3f} to {self.loss:.3f}", size(self.sent), size(self.received)
        seconds = (f"{each:.2f} s" for each in (self.training, self.coding, self.summing))
        return [*totals, rounds, *seconds]


def train(name: str, method: Settings) -> Outcome:
    kind = PROBLEMS[name]
    _problem.cache_clear()
    settings = {"task.use": f"{__name__}:make", "task.options.problem": name}
    settings |= {"fleet.nodes": kind.nodes, "rounds": kind.rounds}
    run = Simulation(make_fleet(qualified(settings | method)))

    def test_loss() -> float:
        return run.objectives.evaluate(0, run.mean_model())["loss"]

    step, outcome = Timed(run.step), Outcome(test_loss())
    run.objectives.gradients = training = Timed(run.objectives.gradients)
    applying, summing = Timed(Common.apply), Timed(Aggregator.sum)
    with (
        patch.object(Common, "apply", partialmethod(applying)),
        patch.object(Aggregator, "sum", partialmethod(summing)),
    ):
        for _ in range(kind.rounds):
            step()
            outcome.uploads.append(run.traffic.of_a_member()[0] - outcome.sent)
    # The engine applies a mesh's round once, where every real member does so itself.
    coding = step.seconds - training.seconds - summing.seconds + (kind.nodes - 1) * applying.seconds
    outcome.training = training.seconds / (kind.nodes * kind.rounds)
    outcome.coding = coding / (kind.nodes * kind.rounds)
    outcome.summing = summing.seconds / kind.rounds
    outcome.loss, outcome.received = test_loss(), run.traffic.of_a_member()[1]
    return outcome


def compare(name: str, title: str) -> tuple[Outcome, list[Result]]:
    """The defaults beside FedAvg. Then SparseLoCo's best loss, and our fewest bytes to reach it."""
    table = [["", "Loss", "Upload", "Download", "By round", "Local steps", "Coding", "Summing"]]
    runs: dict[str, list[Outcome]] = {label: [] for label in METHODS}
    for label, method in METHODS.items():
        for settings in [{}, *TUNING[name].get(label, [])]:
            runs[label].append(outcome := train(name, method | settings))
            table.append([f"{label} {settings or ''}", *outcome.row])
    rival = min(runs[SPARSELOCO], key=lambda each: each.loss)
    tuned = min(runs[DEFAULTS], key=lambda each: (max(each.loss, rival.loss), each.moved))
    pairs = {FEDAVG: (runs[DEFAULTS][0], runs[FEDAVG][0]), SPARSELOCO: (tuned, rival)}

    def beside(label: str, what: str, of: Callable, text: Callable, most: float) -> Result:
        ours, theirs = map(of, pairs[label])
        figures = text(ours), f"{text(theirs)} on {label}"
        return Result(f"{title}: {what}", *figures, ours / theirs, most, at_most=True)

    results = [
        beside(FEDAVG, "loss", lambda each: each.loss, "{:.3f}".format, 1.005),
        beside(SPARSELOCO, "tuned loss", lambda each: each.loss, "{:.3f}".format, 1),
        beside(SPARSELOCO, "tuned upload", lambda each: each.sent, size, 0.5),
        beside(SPARSELOCO, "tuned, both ways", lambda each: each.moved, size, 0.333),
    ]
    results[-1].table = table
    return runs[DEFAULTS][0], results


def of_another_kind() -> list[Result]:
    ours, theirs = (train("Classifier", METHODS[label]) for label in (DEFAULTS, FEDAVG))
    few, many = ours.moved, theirs.moved
    losses = f"{ours.loss:.3f}", f"{theirs.loss:.3f} on FedAvg"
    return [
        Result("MiniLM: loss", *losses, ours.loss / theirs.loss, 1.02, at_most=True),
        Result("MiniLM: both ways", size(few), f"{size(many)} on FedAvg", many / few, 200),
    ]


def measure() -> list[Result]:
    _, small = compare("FromNothing", "A transformer from nothing")
    ours, large = compare("Pretrained", "distilgpt2")
    return [
        *small,
        *large,
        Result.within("distilgpt2: a member's upload", ours.sent, 10e6, size),
        Result.within("distilgpt2: its download", ours.received, 20e6, size),
        Result.within("distilgpt2: its coding of a round", ours.coding, 1.5, "{:.1f} s".format),
        *of_another_kind(),
    ]
