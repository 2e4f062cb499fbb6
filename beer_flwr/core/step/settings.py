"""From the training settings that a user asks for to the numbers that every node works with.

An `auto` follows from the values of the other keys, never from where those were set. So writing
into the fleet file what an `auto` became changes nothing.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, TypeVar

from beer_flwr.core.compressors import LOWRANK, make_codec, make_compressor
from beer_flwr.core.compressors.lowrank import LowRank, share_for
from beer_flwr.core.layout import Layout
from beer_flwr.core.spectrum import Spectrum
from beer_flwr.errors import BadDataError, ConfigError, DivergedError

T = TypeVar("T")

MESH = "beer-mesh"
DEFAULT_LR = 0.3
CHECK_THE_NODE = "Check that its data is scaled and labelled like theirs, and its code is the same."

_GUARD = 3.0
_MOMENTUM = 0.9
_MOMENTUM_BESIDE_ANOTHER = 0.5  # two long averages in a row make training oscillate
_LEAST_DAMPING, _MOST_DAMPING = 0.7, 1.4  # on a graph that mixes slowly, much of it causes swings
_LONG_SIGN_PULL = 1.3  # gamma times lmax. Local training calms the overshoot of a pull above 1
_LONG_TRACKER_GAMMA = 0.5
_LEAST_KAPPA, _AHEAD, _LEAST_LONG_BETA = 0.3, 0.9, 0.1
_SUM_BITS, _LEAST_SUM_KAPPA = 2.5, 0.45  # the bits are in multiples of a delta's
_SUM_MOST = 0.95  # the top of a sum's range
_ALMOST_ALL = 0.97  # for a node that rests for rounds on end, and for a run of very few
# The weak directions are sent last. Adam magnifies them, and under noise they have much signal.
_WEAK_DIRECTIONS_SHARE = 0.7


class _Floors(NamedTuple):
    """What the default share of `lowrank` never falls below."""

    share: float
    lags: int  # an update lags by about 1 / share rounds, and a run is at least so many lags long
    payload_bytes: int  # so many cost little beside a round's framing and heartbeats
    exact_values: int  # a model of up to so many is not compressed


# In long rounds, looking ahead and the last round's flush make up for most of the lag.
_LONG_ROUND_FLOORS = _Floors(share=0.15, lags=3, payload_bytes=1000, exact_values=2048)
_SHORT_ROUND_FLOORS = _Floors(share=0.3, lags=30, payload_bytes=100, exact_values=0)


@dataclass(frozen=True)
class Variant:
    """Which of BEER's parts an algorithm uses."""

    tracking: bool
    compressed: bool  # by `training.compressor`
    server: bool = False  # it has no use for the graph


# What real nodes compute. On a graph, they switch BEER's two ideas on and off.
NODE_ALGORITHMS = {
    MESH: Variant(tracking=True, compressed=True),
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
    "stc": Variant(tracking=False, compressed=False, server=True),
    "sparseloco": Variant(tracking=False, compressed=False, server=True),
    "powersgd": Variant(tracking=False, compressed=False, server=True),
    "fedavg": Variant(tracking=False, compressed=False, server=True),
}
ALGORITHMS = NODE_ALGORITHMS | BASELINES


@dataclass(frozen=True)
class Training:
    """The `[training]` section of a fleet file. A `None` stands for "auto"."""

    algorithm: str | None = None
    compressor: str | None = None
    rounds: int = 600
    lr: float | None = None
    schedule: str | None = None
    gamma: float | None = None
    momentum: float | None = None
    local_steps: int = 1
    weighting: str | None = None
    consensus_rounds: int | None = None
    seed: int = 0
    tracker_interval: int | None = None
    outer_lr: float | None = None
    damping: float | None = None
    guard: float | None = None
    ahead: float | None = None

    def require_real_nodes(self) -> None:
        if self.algorithm in BASELINES:
            raise ConfigError(
                f"training.algorithm: {self.algorithm!r} is a baseline, which runs only in "
                f"`beer simulate --engine vector` and `beer compare`. "
                f"Real nodes run {', '.join(NODE_ALGORITHMS)}."
            )


@dataclass(frozen=True)
class Preferences:
    """What a node's task or optimizer asks for, where the fleet file says "auto"."""

    lr: float | None = None
    momentum: float | None = None
    app: bool = False  # its gradient is a whole local training, on a schedule of its own
    own_optimizer: bool = False
    own_momentum: bool = False  # of that optimizer
    rests: bool = False  # in some rounds, since its app trains a sample of the nodes
    noisy: bool = False  # its updates are mostly noise, as under differential privacy
    loop: bool = False  # a user's, which may turn out to have a schedule of its own

    @classmethod
    def of_fleet(cls, nodes: Sequence["Preferences"]) -> "Preferences":
        """The nodes' most common preferences, or the first of equally common ones.

        The fleet has an optimizer or a loop of its own if any node has.
        """
        [(common, _)] = Counter(replace(each, loop=False) for each in nodes).most_common(1)
        own_optimizer = any(each.own_optimizer for each in nodes)
        return replace(common, own_optimizer=own_optimizer, loop=any(each.loop for each in nodes))


@dataclass(frozen=True)
class Phase:
    """The schedule of the rounds after `after`, until the next phase."""

    after: int
    scale: float  # of the run's first lr
    horizon: int  # the rate decays as in a run of so many rounds. 0 for a constant one
    gives_way: bool = False  # as in the Recipe


@dataclass(frozen=True)
class Recipe:
    """Every number that changes the arithmetic. Only `rounds` and `phases` change within a run."""

    mesh: bool
    compressor: str
    rounds: int
    lr: float
    decay: bool
    momentum: float
    local_steps: int
    outer_lr: float
    weigh_examples: bool
    seed: int
    own_optimizer: bool  # nodes that have an optimizer hand it the step's direction
    long_rounds: bool = False  # a gradient is a local training of several steps
    gives_way: bool = False  # nobody has asked for `decay`, so a loop's own schedule replaces it
    guard: float = 0  # see guard.py
    phases: tuple[Phase, ...] = ()  # once the schedule has been changed
    # On a graph: see links.py
    tracking: bool = False
    mix_after: bool = False
    gamma: float = 0
    tracker_compressor: str = ""  # empty if it is `compressor`
    tracker_gamma: float = 0
    tracker_interval: int = 1
    damping: float = 0
    closes: bool = False
    # On the mesh: see mesh.py
    beta: float = 0
    kappa: float = 0
    ahead: float = 0
    sum_compressor: str = ""  # see aggregation.py. A run that release 0.3.0 began has neither
    sum_kappa: float = 0

    @property
    def last_round(self) -> int:
        """Closing counts as one round."""
        return self.rounds + self.closes

    @property
    def averages_models(self) -> bool:
        """Whether a round's step is the mean of the nodes' local trainings, as in FedAvg."""
        return self.long_rounds and not self.own_optimizer

    def flushes(self, round_: int) -> bool:
        """Whether members send most of their backlog in this round, since the rest is then lost."""
        return self.averages_models and round_ == self.rounds

    @property
    def schedule(self) -> tuple[Phase, ...]:
        return self.phases or (Phase(0, 1.0, self.rounds * self.decay, self.gives_way),)

    def lr_factor(self, round_: int, *, own_schedule: bool = False) -> float:
        """The share of `lr` to use. Rounds count from 1."""
        first, *later = self.schedule
        phase = next((each for each in reversed(later) if each.after < round_), first)
        if not phase.horizon or (own_schedule and phase.gives_way):
            return phase.scale
        return phase.scale * min(1.0, 2 * max(0, phase.horizon - round_ + 1) / phase.horizon)

    def delta_factor(self, round_: int) -> float:
        """The part of the schedule that goes into the mesh's deltas."""
        return 1.0 if self.own_optimizer else self.lr_factor(round_)

    def rescheduled(self, wanted: "Recipe", after: int, *, stop: bool) -> "Recipe":
        """This recipe with the rounds, lr and schedule of `wanted` from round `after` on.

        With `stop`, the run ends after that round instead.
        """
        phases, rounds = self.schedule, max(1, after if stop else max(after, wanted.rounds))
        scale = wanted.lr / self.lr if self.lr else 1.0
        new = Phase(after, scale, wanted.rounds * wanted.decay, wanted.gives_way)
        if rounds > after and not stop and replace(new, after=phases[-1].after) != phases[-1]:
            phases = (*(each for each in phases if each.after < after), new)
        return replace(self, rounds=rounds, phases=phases)

    def sends_tracker(self, round_: int) -> bool:
        """Whether this round's delta has a `q_g`. Flows advance only in the round after one."""
        return self.tracking and (round_ - 2) % self.tracker_interval == 0

    def weight(self, node: str, examples: float | None) -> float:
        """What a node with so many examples counts for."""
        if not self.weigh_examples:
            return 1.0
        if examples is None:
            raise ConfigError(
                f"training.weighting is 'examples', but {node} does not know how many it has. "
                "Give its task a whole number `num_examples`, or pass `examples=` to `join`."
            )
        return examples

    def require_same_descent(self, node: str, has_optimizer: bool) -> None:
        """Refuses a mesh member whose kind of step differs from the run's, or it would drift."""
        if self.mesh and self.local_steps == 1 and has_optimizer != self.own_optimizer:
            kinds = ["by plain SGD", "by a PyTorch optimizer"]
            raise ConfigError(
                f"{node} descends {kinds[has_optimizer]}, but this run began with nodes that "
                f"descend {kinds[self.own_optimizer]}, and on the mesh all must descend alike. "
                "Give TorchTask the same `optimizer` as `join`, or set training.algorithm = 'beer'."
            )

    def settings(self) -> dict[str, Any]:
        """The values that this run uses, under the keys of a fleet file."""
        keys = [
            "compressor",
            "rounds",
            "lr",
            "momentum",
            "local_steps",
            "outer_lr",
            "guard",
            "seed",
        ]
        keys += ["beta", "kappa", "ahead"] if self.mesh else ["gamma"]
        keys += ["tracker_interval", "damping"] * self.tracking
        phase = self.schedule[-1]
        return {key: value for key, value in asdict(self).items() if key in keys} | {
            "lr": float(f"{self.lr * phase.scale:.12g}") if self.phases else self.lr,
            "schedule": "auto" if phase.gives_way else "decay" if phase.horizon else "constant",
            "weighting": "examples" if self.weigh_examples else "uniform",
            "consensus_rounds": int(self.closes),
        }

    def diverged(
        self, name: str, round_: int, symptom: object, lr: str, *, odd_one_out: bool = False
    ) -> DivergedError:
        """The full message for the user. `lr` names the learning rate where the user sets it."""
        if isinstance(symptom, BadDataError):
            return BadDataError(
                f"{name} stopped in round {round_}: {symptom}. Check that node's data for values "
                f"that are not finite, and for batches without a label. If all nodes fail so, "
                f"lower {lr}."
            )
        gamma = f"; if that does not help, lower training.gamma (now {self.gamma:.3g})"
        advice = f"Lower {lr}{gamma * (not self.mesh)}."
        if odd_one_out:
            advice = f"Its updates were far larger than the others'. {CHECK_THE_NODE}"
        return DivergedError(f"{name} diverged in round {round_}: {symptom}. {advice}")


NO_EXAMPLES = (
    "every node has 0 examples, so there is nothing to train on. "
    "Check where the nodes look for their data, and the count that they report."
)


def require_examples(weights: Iterable[float]) -> None:
    """Refuses to start a run in which no node has any weight."""
    if not any(weights):
        raise ConfigError(NO_EXAMPLES)


def choose_route(training: Training, topology: str | None) -> tuple[str, str | None]:
    """The algorithm and the graph's name. `topology` may be "auto", or None for an edge list."""
    algorithm = training.algorithm
    per_link = (training.gamma, training.damping, training.tracker_interval) != (None, None, None)
    if algorithm is None:
        algorithm = MESH if topology in ("auto", "complete") and not per_link else "beer"
    if topology == "auto":
        topology = "complete" if algorithm == MESH else "regular:4"
    if algorithm == MESH and topology != "complete":
        raise ConfigError(
            f"training.algorithm: {MESH!r} has no graph. Leave fleet.topology "
            "at 'auto', or use the algorithm 'beer' on this graph."
        )
    variant = ALGORITHMS[algorithm]
    on_graph = algorithm != MESH and variant.compressed and not variant.server
    if on_graph and _is_lowrank(training.compressor):
        raise ConfigError(
            f"training.compressor: {LOWRANK!r} does not suit {algorithm!r}, where a node passes "
            f"on its neighbours' news, which has full rank. Use 'sign', or the algorithm {MESH!r}."
        )
    return algorithm, topology


def resolve(
    training: Training, preferences: Preferences, nodes: int, spectrum: Spectrum, layout: Layout
) -> Recipe:
    """Gives every `auto` its value. `training` must have the algorithm that `choose_route` gave."""
    assert training.algorithm
    algorithm, app = training.algorithm, preferences.app
    variant = ALGORITHMS[algorithm]
    long_rounds = app or training.local_steps > 1
    own_optimizer = preferences.own_optimizer and (app or not long_rounds)

    compressor = training.compressor or (LOWRANK if algorithm == MESH else "sign")
    if not variant.compressed:
        compressor = "none"
    elif compressor == LOWRANK:
        compressor = default_lowrank(
            layout.size(),
            training.rounds,
            long_rounds=long_rounds,
            rests=preferences.rests,
            own_optimizer=own_optimizer,
            noisy=preferences.noisy,
        )

    # Averaging calms the noise of single gradients, which a graph's tracker would pass around.
    momentum = 0.0
    if algorithm == "beer" and nodes > 1 and not long_rounds:
        momentum = _MOMENTUM_BESIDE_ANOTHER if preferences.own_momentum else _MOMENTUM
    if algorithm in ("beer", MESH):
        momentum = _or(preferences.momentum, momentum)

    recipe = Recipe(
        mesh=algorithm == MESH,
        compressor=compressor,
        rounds=training.rounds,
        lr=_or(training.lr, _or(preferences.lr, DEFAULT_LR)),
        decay=training.schedule == "decay" if training.schedule else not app,
        gives_way=preferences.loop and not training.schedule,
        momentum=_or(training.momentum, momentum),
        local_steps=training.local_steps,
        outer_lr=_or(training.outer_lr, 1.0),
        weigh_examples=training.weighting == "examples" if training.weighting else app,
        seed=training.seed,
        own_optimizer=own_optimizer,
        long_rounds=long_rounds,
        # Of two nodes, neither is the odd one out. Baselines are run as their authors gave them.
        guard=_or(training.guard, _GUARD * (nodes > 2)) * (algorithm in NODE_ALGORITHMS),
    )
    if recipe.mesh:
        return _on_the_mesh(recipe, training, layout, preferences.rests)
    if variant.server:
        return recipe
    return _on_a_graph(recipe, training, nodes, spectrum, layout, long_rounds)


def _on_a_graph(
    recipe: Recipe,
    training: Training,
    nodes: int,
    spectrum: Spectrum,
    layout: Layout,
    long_rounds: bool,
) -> Recipe:
    variant = ALGORITHMS[training.algorithm or ""]
    gamma = 1.0
    if variant.compressed:
        gamma = make_compressor(recipe.compressor, layout).gamma(spectrum.lmax)
    if long_rounds and recipe.compressor == "sign":
        gamma = min(1.0, _LONG_SIGN_PULL / spectrum.lmax)
    if (training.algorithm, recipe.compressor) == ("deepsqueeze", "sign"):
        gamma = 0.3  # it compresses whole models, and mixes in that much more noise
    gamma = _or(training.gamma, gamma)
    recipe = replace(
        recipe,
        mix_after=long_rounds,
        gamma=gamma,
        closes=nodes > 1 and training.consensus_rounds != 0,
    )
    if not variant.tracking:
        return recipe

    interval, damping = 1, 0.0
    if long_rounds:  # the tracker must still cross the graph a few times in the run
        interval = max(1, min(4, int(spectrum.gap * recipe.rounds / 3)))
    elif recipe.compressor.startswith(("sign", "topsign")) and recipe.momentum >= _MOMENTUM:
        # With less momentum, damping would narrow the range of stable lrs.
        damping = min(_MOST_DAMPING, max(_LEAST_DAMPING, 4 * spectrum.gap))
    return replace(
        recipe,
        tracking=True,
        # Without momentum to smooth it, the flows would add up the error of a tracker's signs.
        tracker_compressor="quant:2" if long_rounds and "sign" in recipe.compressor else "",
        tracker_gamma=min(gamma, _LONG_TRACKER_GAMMA) if long_rounds else gamma,
        tracker_interval=_or(training.tracker_interval, interval),
        damping=_or(training.damping, damping),
    )


def _on_the_mesh(recipe: Recipe, training: Training, layout: Layout, rests: bool) -> Recipe:
    """The recipe with the mesh's rates.

    What a member holds back arrives late, and steps on late news overshoot. In long rounds, a
    member prevents that by training from where its backlog will take the model. With one step a
    round it trains on the shared model, and so lets the backlog out gradually. So does an
    aggregator, whose backlog no member can see.
    """
    recipe = with_sums(recipe, layout)
    if rests:  # an estimate would be stale, and a backlog may wait for many rounds
        return replace(recipe, kappa=1.0, ahead=_or(training.ahead, 0.0))
    kept, long_rounds = make_codec(recipe.compressor, layout).alpha, recipe.long_rounds
    looks_ahead = recipe.averages_models
    beta = min(0.1, kept / 4)  # an estimate that outran the compressor would diverge
    if looks_ahead and _is_lowrank(recipe.compressor):  # that steadies it, and rounds are few
        beta = max(beta, min(kept, _LEAST_LONG_BETA))
    return replace(
        recipe,
        beta=beta,
        kappa=1.0 if long_rounds else max(_LEAST_KAPPA, kept),
        ahead=_or(training.ahead, _AHEAD * (looks_ahead and kept < 1)),
    )


def with_sums(recipe: Recipe, layout: Layout) -> Recipe:
    """The recipe with an aggregator's compressor and rate.

    The member's lag and the aggregator's add up, so a sum gets more bits than a delta.
    """

    codec = make_codec(recipe.compressor, layout)
    if not isinstance(codec, LowRank):
        return replace(recipe, sum_compressor=recipe.compressor, sum_kappa=1.0)
    share, is_range = codec.alpha, codec.most > codec.alpha
    # A wide range gives a sum those bits where they are cheap. That is enough at the least default
    # share, which is that of a run with rounds to spare.
    times = min(_SUM_BITS, share / _LONG_ROUND_FLOORS.share) if is_range else _SUM_BITS
    least = max(share, round(min(_ALMOST_ALL, 1 - (1 - share) ** times), 2))
    name = _lowrank(100 * least, 100 * max(codec.most, _SUM_MOST * is_range))
    kappa = max(_LEAST_SUM_KAPPA, make_codec(name, layout).alpha)
    return replace(recipe, sum_compressor=name, sum_kappa=kappa)


def default_lowrank(
    values: int,
    rounds: int,
    *,
    long_rounds: bool,
    rests: bool = False,
    own_optimizer: bool = False,
    noisy: bool = False,
) -> str:
    """`lowrank` with the shares for a model of so many trained values. docs/beer.md has reasons."""
    floors = _LONG_ROUND_FLOORS if long_rounds else _SHORT_ROUND_FLOORS
    shares = [
        floors.share,
        min(_ALMOST_ALL, floors.lags / rounds),
        1 if values <= floors.exact_values else share_for(8 * floors.payload_bytes / values),
        _ALMOST_ALL * rests,
        _WEAK_DIRECTIONS_SHARE * (own_optimizer or noisy),
    ]
    least = round(100 * max(shares))
    return _lowrank(least, min(90, 2 * least) * long_rounds)


def _lowrank(least: float, most: float) -> str:
    """The compressor's name for these percentages."""
    return f"{LOWRANK}:{least:g}-{most:g}%" if least < most else f"{LOWRANK}:{least:g}%"


def _is_lowrank(compressor: str | None) -> bool:
    return bool(compressor and compressor.startswith(LOWRANK))


def _or(given: T | None, otherwise: T) -> T:
    return otherwise if given is None else given
