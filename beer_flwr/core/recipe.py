"""From the training settings that a user asks for to the numbers that every node works with."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from beer_flwr.core.compressors import make_compressor
from beer_flwr.core.layout import Layout
from beer_flwr.errors import ConfigError

DEFAULT_LR = 0.3
CLOSING_GAMMA = 0.8
_MOMENTUM = 0.9
_LEAST_DAMPING, _MOST_DAMPING = 0.7, 1.4  # on a graph that mixes slowly, much of it causes swings
_MANY_LOCAL_STEPS = 5
LONG_ROUND_STEPS = 50
LONG_ROUND_MOMENTUM = 0.5
_LONG_ROUND_OUTER_LR = 1.5  # nodes that solve their own problem exactly diverge from 2.5 on


@dataclass(frozen=True)
class Variant:
    tracking: bool
    compressed: bool
    server: bool = False  # it has no use for the graph


# The algorithms that the one node computes, by switching its two ideas on and off.
NODE_ALGORITHMS = {
    "beer": Variant(tracking=True, compressed=True),
    "choco": Variant(tracking=False, compressed=True),
    "gt": Variant(tracking=True, compressed=False),
    "dsgd": Variant(tracking=False, compressed=False),
}
# What BEER is compared with. Only the vector engine runs these.
BASELINES = {
    "deepsqueeze": Variant(tracking=False, compressed=True),
    "squarm": Variant(tracking=False, compressed=True),
    "direct": Variant(tracking=False, compressed=True, server=True),
    "ef": Variant(tracking=False, compressed=True, server=True),
    "ef21": Variant(tracking=False, compressed=True, server=True),
    "fedavg": Variant(tracking=False, compressed=False, server=True),
}
ALGORITHMS = NODE_ALGORITHMS | BASELINES


def sends_signs(compressor: str) -> bool:
    """These are the compressors that damping and long rounds were tuned with."""
    return compressor.partition(":")[0] in ("sign", "topsign")


@dataclass(frozen=True)
class Spectrum:
    """The smallest nonzero and the largest eigenvalue of `I - W`."""

    gap: float
    lmax: float


@dataclass(frozen=True)
class Recipe:
    """What holds for a whole run. A `None` is left to each node's task or optimizer."""

    tracking: bool
    compressor: str
    closing_compressor: str
    rounds: int
    consensus_rounds: int
    gamma: float
    lr: float | None
    momentum: float | None
    decay: bool
    local_steps: int
    weigh_examples: bool
    seed: int
    tracker_interval: int
    outer_lr: float
    damping: float | None
    gap: float

    @property
    def last_round(self) -> int:
        return self.rounds + self.consensus_rounds

    def lr_factor(self, round_: int) -> float:
        """The share of the base learning rate to use. Rounds count from 1."""
        return min(1.0, 2 * (self.rounds - round_ + 1) / self.rounds) if self.decay else 1.0

    def sends_tracker(self, round_: int) -> bool:
        """Whether this round's delta has a `q_g`. Flows advance only in the round after one."""
        due = (round_ - 2) % max(1, self.tracker_interval) == 0
        return self.tracking and due and round_ <= self.rounds

    def base_lr(self, preferred: float | None = None) -> float:
        return next(lr for lr in (self.lr, preferred, DEFAULT_LR) if lr is not None)

    def require_examples(self, node: str, examples: int | None) -> None:
        if self.weigh_examples and examples is None:
            raise ConfigError(
                f"training.weighting is 'examples', but {node} does not know how many it has. "
                "Give its task a whole number `num_examples`, or pass `examples=` to `join`."
            )

    def node_momentum(self, preferred: float | None = None) -> float:
        usual = 0.7 if self.local_steps >= _MANY_LOCAL_STEPS else _MOMENTUM
        usual = LONG_ROUND_MOMENTUM if self.local_steps >= LONG_ROUND_STEPS else usual
        return next(value for value in (self.momentum, preferred, usual) if value is not None)

    def node_damping(self, momentum: float) -> float:
        """Tuned for the defaults alone. With less momentum, it would narrow the stable lrs."""
        if not self.tracking:
            return 0.0
        if self.damping is not None:
            return self.damping
        tuned = sends_signs(self.compressor) and self.momentum is None and momentum >= _MOMENTUM
        return min(_MOST_DAMPING, max(_LEAST_DAMPING, 4 * self.gap)) if tuned else 0.0

    def as_run(self, lr: float | None, momentum: float | None) -> dict[str, Any]:
        """The numbers that a node works with whose task prefers these."""
        momentum = self.node_momentum(momentum)
        chosen = {"lr": self.base_lr(lr), "momentum": momentum}
        return asdict(self) | chosen | {"damping": self.node_damping(momentum)}


@dataclass(frozen=True)
class Training:
    """The `[training]` section of a fleet file. A `None` stands for "auto"."""

    algorithm: str = "beer"
    compressor: str = "sign"
    rounds: int = 600
    lr: float | None = None
    schedule: str = "decay"
    gamma: float | None = None
    momentum: float | None = None
    local_steps: int = 1
    weighting: str = "uniform"
    consensus_rounds: int | None = None
    seed: int = 0
    tracker_interval: int | None = 1  # None for the longest that the graph allows
    outer_lr: float | None = 1  # None for the one that suits long rounds
    damping: float | None = None

    def require_real_nodes(self) -> None:
        if self.algorithm not in NODE_ALGORITHMS:
            raise ConfigError(
                f"training.algorithm: {self.algorithm!r} is a baseline, which runs only in "
                f"`beer simulate --engine vector` and `beer compare`. "
                f"Real nodes run {', '.join(NODE_ALGORITHMS)}."
            )

    def resolve(self, layout: Layout, nodes: int, spectrum: Spectrum) -> Recipe:
        """The recipe for real nodes, which must not mistake a baseline for their own algorithm."""
        self.require_real_nodes()
        return self.resolve_any(layout, nodes, spectrum)

    def resolve_any(self, layout: Layout, nodes: int, spectrum: Spectrum) -> Recipe:
        variant = ALGORITHMS[self.algorithm]
        name = self.compressor if variant.compressed else "none"
        closing_name = "none" if name == "none" else "quant:4"
        compressor = make_compressor(name, layout)

        # The tracker must still cross the graph a few times in the run.
        interval = self.tracker_interval or max(1, min(4, int(spectrum.gap * self.rounds / 3)))
        may_overshoot = nodes > 1 and self.rounds >= 10  # a shorter run could not correct it
        gamma = self.gamma
        if gamma is None:
            gamma = compressor.gamma(spectrum.lmax) if variant.compressed else 1.0
            if (self.algorithm, name) == ("deepsqueeze", "sign"):
                gamma = 0.3  # it compresses whole models, and mixes in that much more noise
        momentum = self.momentum
        if momentum is None and (self.algorithm != "beer" or nodes == 1):
            momentum = 0.0
        consensus_rounds = 0 if variant.server else self.consensus_rounds
        if consensus_rounds is None:
            training_bytes = self.rounds * compressor.size * (1 + variant.tracking / interval)
            affordable = int(training_bytes) // max(1, make_compressor(closing_name, layout).size)
            limit = max(10, min(self.rounds, affordable))
            consensus_rounds = min(math.ceil(10 + 6 / spectrum.gap), limit) if nodes > 1 else 0

        return Recipe(
            tracking=variant.tracking,
            compressor=name,
            closing_compressor=closing_name,
            rounds=self.rounds,
            consensus_rounds=consensus_rounds,
            gamma=gamma,
            lr=self.lr,
            momentum=momentum,
            decay=self.schedule == "decay",
            local_steps=self.local_steps,
            weigh_examples=self.weighting == "examples",
            seed=self.seed,
            tracker_interval=interval,
            outer_lr=self.outer_lr or (_LONG_ROUND_OUTER_LR if may_overshoot else 1),
            damping=self.damping,
            gap=spectrum.gap,
        )
