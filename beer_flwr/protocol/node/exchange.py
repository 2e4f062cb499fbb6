"""What a node's part on a graph and its part on the mesh have in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Protocol, runtime_checkable

from beer_flwr.core.compressors import Payload
from beer_flwr.core.layout import Array, Layout, Model, Vector
from beer_flwr.core.random import Seeds, node_seed
from beer_flwr.core.step.decision import Decision, Proposal, Settings
from beer_flwr.core.step.guard import ASIDE_ADVICE, CLIPPED_NEWS, Standing
from beer_flwr.core.step.mesh import Member
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import sgd
from beer_flwr.protocol.files import Files
from beer_flwr.protocol.node.channel import Channel
from beer_flwr.protocol.node.outbox import Outbox
from beer_flwr.protocol.node.pace import Pace
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import frozen
from beer_flwr.wire.parcels import Parcel, Sizes

log = logging.getLogger(__name__)


class Stage(Enum):
    """Where a node stands in its run. `on_graph.py` and `on_mesh.py` begin with the moves."""

    JOINING = auto()  # It has no round, and fetches the fleet's model.
    TRAINING = auto()  # Its next step takes a gradient, and publishes a delta.
    MIXING = auto()  # Its next step takes the others' deltas of the round that it has published.
    CLOSING = auto()  # It has trained, and the nodes come to one model.
    DONE = auto()


class Optimizer(Protocol):
    """A user's own optimizer, which takes the place of the step's plain descent."""

    def descend(self, x: Vector, v: Vector, factor: float) -> None: ...

    def shared_state(self) -> Payload:
        """The optimizer's state for a snapshot. On the mesh it is the same on every member."""

    def adopt_state(self, state: Payload) -> None:
        """Takes over another member's `shared_state`, or raises PayloadError."""


@runtime_checkable
class Proposer(Protocol):
    """An Optimizer that takes part in the mesh's decision of each round."""

    def propose(self, recipe: Recipe, round_: int, last: Settings) -> Proposal:
        """The settings for the gradient that was submitted last. `last` are the fleet's."""

    def follow(self, recipe: Recipe, round_: int, decision: Decision) -> None:
        """Takes up the fleet's settings, just before `descend` takes that round."""


@dataclass(frozen=True)
class Round:
    """A training round to compute a gradient for, at `model`. The task may change its buffers."""

    number: int
    model: Model
    recipe: Recipe
    member: Member | None = None  # On the mesh. Its vectors stand still until the gradient comes.

    def correction(self) -> Vector | None:
        """A new vector of what each local step adds to its gradient."""
        return self.member.correction() if self.member else None

    @property
    def lr_factor(self) -> float:
        return self.recipe.lr_factor(self.number)


@dataclass(frozen=True)
class Gradient:
    """A round's gradient that waits for its step."""

    round: Round
    values: Vector
    weight: float


@dataclass
class LocalState:
    """What a node has whether or not it is a member. All of the node's parts share it."""

    name: str
    index: int
    layout: Layout
    model: Model
    round: int  # This is the round of `model`.
    examples: float | None = None
    optimizer: Optimizer | None = None
    private: bool = False  # Its gradients have noise, and what has none must stay on the device.
    # For the mesh:
    stored: Mapping[str, Array] = field(default_factory=dict)  # Its checkpoint's `shared` parts.
    collapsed: bool = False  # That checkpoint is from before the model collapsed.
    files: Files | None = None  # Its journal is kept here.
    health: pb.Health = field(default_factory=pb.Health)
    drift: float | None = None  # Closing has moved the model by this share of its norm.
    outbox: Outbox = field(default_factory=Outbox)
    view: pb.View = field(default_factory=pb.View)  # It follows this one.
    pace: Pace = field(default_factory=Pace)

    @cached_property
    def marks(self) -> bytes:
        """The short digests of the frozen tensors, end to end."""
        return frozen.marks(self.layout, self.model.frozen)

    def note(self, standing: Standing) -> None:
        """Records what the guard has made of a round's gradient, and logs any bad news."""
        health, was_aside = self.health, self.health.aside
        health.clipped, health.aside = standing is Standing.CLIPPED, standing is Standing.ASIDE
        health.clipped_rounds += health.clipped
        health.aside_rounds += health.aside
        if health.clipped and health.clipped_rounds == 1:
            log.warning("%s %s", self.name, CLIPPED_NEWS)
        if health.aside and not was_aside:
            log.warning("%s is set aside for now. %s", self.name, ASIDE_ADVICE)

    def adopt(self, round_: int, model: Model) -> None:
        """Replaces the model. The marks of a large frozen base are made anew only if it differs."""
        if model.frozen is not self.model.frozen:
            self.marks = frozen.marks(self.layout, model.frozen)
        self.round, self.model = round_, model


class Exchange(ABC):
    """A node's links and rounds: `OnGraph` or `OnMesh`.

    Parcels and views only prepare. The model's values change in `step` and `cover` alone.
    A round's gradient belongs to the exchange that began the round, and is dropped with it.
    """

    def __init__(self, local: LocalState, recipe: Recipe) -> None:
        self.local, self.recipe = local, recipe
        self.computing: Round | None = None  # The task works on this round's gradient.
        self.gradient: Gradient | None = None
        self.sizes = Sizes(local.layout, recipe)
        self._seed: Seeds = node_seed(recipe.seed, local.index)

    @property
    @abstractmethod
    def has_round(self) -> bool:
        """Whether the node is a member that holds the fleet's model."""

    @property
    @abstractmethod
    def links(self) -> Mapping[int, Channel]:
        """The node's links by their ids, in the order of the neighbours' names."""

    @property
    @abstractmethod
    def stage(self) -> Stage: ...

    @abstractmethod
    def follow(self, old: pb.View, recipe: Recipe) -> None:
        """Takes up the links and roles of `local.view`, which has replaced `old`.

        `recipe` is the newest that a view has had.
        """

    @abstractmethod
    def greet(self, links: Iterable[int], *, repair: bool) -> None:
        """Says where we stand on links that have a route. With `repair`, parcels may be lost."""

    @abstractmethod
    def receive(self, link: int, parcel: Parcel) -> None:
        """Takes a parcel from a link. Raises PayloadError if the sender broke a rule."""

    @abstractmethod
    def waits_for(self) -> list[Channel]:
        """The links that keep it from its next step."""

    @abstractmethod
    def next_round(self) -> Round:
        """The round whose gradient is due."""

    @abstractmethod
    def step(self) -> bool:
        """Takes the next step, and returns whether that has completed a round."""

    @abstractmethod
    def can_step(self, *, held: bool) -> bool:
        """Whether a step is ready. `held` is set in a pause, or under an outdated view."""

    @abstractmethod
    def cover(self, now: float, *, held: bool) -> None:
        """Keeps the others going while the training thread is busy.

        It runs beside the task, so it changes nothing that the task or its optimizer can see.
        """

    @abstractmethod
    def deadline(self) -> float:
        """The time from which `cover` has something to do."""

    @property
    def is_urgent(self) -> bool:
        """Whether others wait for a step that comes before its next gradient."""
        return False

    def submit(self, gradient: Gradient) -> None:
        """Keeps the gradient of the round `computing` for its step."""
        self.computing, self.gradient = None, gradient

    def complained(self) -> None:  # noqa: B027
        """Notes that a link has drawn a complaint."""

    def _descend(self, x: Vector, v: Vector, factor: float) -> None:
        recipe, optimizer = self.recipe, self.local.optimizer
        # The members of a mesh stay equal only if all descend alike.
        may_differ = recipe.own_optimizer or (not recipe.mesh and recipe.local_steps == 1)
        (optimizer.descend if optimizer and may_differ else sgd(recipe.lr))(x, v, factor)
