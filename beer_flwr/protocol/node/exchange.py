"""What a node does with its links during one admission. Graph and mesh each have their way."""

import logging
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np

from beer_flwr.core.compressors import Payload
from beer_flwr.core.layout import Array, Layout, Model, Vector
from beer_flwr.core.random import Seeds, node_seed
from beer_flwr.core.step.decision import Decision, Proposal, Settings
from beer_flwr.core.step.guard import ASIDE_ADVICE, CLIPPED_NEWS, Standing
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import sgd
from beer_flwr.protocol.files import Files
from beer_flwr.protocol.node.channel import Channel
from beer_flwr.protocol.node.outbox import Outbox
from beer_flwr.protocol.node.pace import Pace
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import frozen
from beer_flwr.wire.codec import NOTHING, decode_vector, digest, encode_vector
from beer_flwr.wire.parcels import Parcel, Sizes

log = logging.getLogger(__name__)


class Stage(Enum):
    JOINING = auto()  # it has no round, and fetches the fleet's model
    TRAINING = auto()  # its next step takes a gradient, and publishes a delta
    MIXING = auto()  # its next step takes the others' deltas of the round that it has published
    CLOSING = auto()  # it has trained, and the nodes come to one model
    DONE = auto()


class Optimizer(Protocol):
    """A user's own, in place of the step's descent."""

    def descend(self, x: Vector, v: Vector, factor: float) -> None: ...

    def shared_state(self) -> Payload:
        """On the mesh it follows from shared values alone, so a joiner takes it with the model."""

    def adopt_state(self, state: Payload) -> None:
        """Raises PayloadError if it is not what `shared_state` gives."""


@runtime_checkable
class Proposer(Protocol):
    """An Optimizer that takes part in the mesh's decision of each round."""

    def propose(self, recipe: Recipe, round_: int, last: Settings) -> Proposal:
        """For the gradient that was submitted last. `last` are the fleet's settings."""

    def follow(self, recipe: Recipe, round_: int, decision: Decision) -> None:
        """With `own_optimizer`, just before `descend` takes that round."""


@dataclass(frozen=True)
class Round:
    """A training round to compute a gradient for, at `model`. The task may change its buffers."""

    number: int
    model: Model
    recipe: Recipe
    owner: object  # the gradient is of use for as long as this is the exchange's `owner`
    correction: Vector | None = None  # for each local step to add to its gradient

    @property
    def lr_factor(self) -> float:
        return self.recipe.lr_factor(self.number)


@dataclass(frozen=True)
class Gradient:
    round: Round
    values: Vector
    weight: float


@dataclass
class LocalState:
    """What a node has whether or not it is a member."""

    name: str
    index: int
    layout: Layout
    model: Model
    round: int  # of `model`
    examples: float | None = None
    optimizer: Optimizer | None = None
    private: bool = False  # its gradients have noise, and what has none must stay on the device
    # For the mesh:
    stored: Mapping[str, Array] = field(default_factory=dict)  # beside its checkpoint's model
    collapsed: bool = False  # that checkpoint is from before the model collapsed
    files: Files | None = None  # for its journal
    health: pb.Health = field(default_factory=pb.Health)
    drift: float | None = None  # how far closing has moved the model, over its norm
    outbox: Outbox = field(default_factory=Outbox)
    _marks: bytes | None = None

    @property
    def marks(self) -> bytes:
        """Of its frozen tensors."""
        if self._marks is None:
            self._marks = frozen.marks(self.layout, self.model.frozen)
        return self._marks

    def note(self, standing: Standing) -> None:
        """What the guard has made of a round's gradient."""
        health, was_aside = self.health, self.health.aside
        health.clipped, health.aside = standing is Standing.CLIPPED, standing is Standing.ASIDE
        health.clipped_rounds += health.clipped
        health.aside_rounds += health.aside
        if health.clipped and health.clipped_rounds == 1:
            log.warning("%s %s", self.name, CLIPPED_NEWS)
        if health.aside and not was_aside:
            log.warning("%s is set aside for now. %s", self.name, ASIDE_ADVICE)

    def asking(self, sync: pb.Sync, need: pb.Holdings) -> Parcel:
        """`sync`, with what this node holds already in `need`, which is a field of it."""
        need.trained = digest([self.model.x])
        return Parcel.of(pb.Header(sync=sync), np.frombuffer(self.marks, np.uint8))

    def model_parcel(self, round_: int, x: Vector, buffers: Vector, request: Parcel) -> Parcel:
        """For a joiner, less what its request says that it holds already."""
        held = request.header.sync.model.trained
        trained = NOTHING if held == digest([x]) else encode_vector(x.copy())
        differing = frozen.encode_frozen(
            self.layout, self.model.frozen, self.marks, request.parts[0]
        )
        header = pb.Header(model=pb.Model(round=round_))
        return Parcel.of(header, trained, encode_vector(buffers.copy()), differing)

    def read_model(self, parcel: Parcel) -> tuple[Model, bytes]:
        """The model that a donor sent, and its marks."""
        x, buffers = (decode_vector(part.copy()) for part in parcel.parts[:2])
        model = Model(x if x.size else self.model.x, buffers, self.model.frozen)
        if not parcel.parts[2].size:
            return model, self.marks
        theirs: Any = frozen.decode_frozen(self.layout, parcel.parts[2])
        model.frozen = ChainMap(theirs, cast(Any, model.frozen))  # it copies none of our own
        return model, frozen.marks(self.layout, model.frozen)

    def adopt(self, round_: int, model: Model, marks: bytes) -> None:
        self.round, self.model, self._marks = round_, model, marks


class Exchange(ABC):
    """Parcels and views only prepare. The model's values change in `step` and `cover` alone."""

    def __init__(self, local: LocalState, recipe: Recipe, pace: Pace) -> None:
        self.local, self.recipe, self._pace = local, recipe, pace
        self.era = 0
        self.sizes = Sizes(local.layout, recipe)
        self._seed: Seeds = node_seed(recipe.seed, local.index)

    @property
    @abstractmethod
    def owner(self) -> object:
        """The state that its rounds belong to. None while it has no round."""

    @property
    @abstractmethod
    def links(self) -> Mapping[int, Channel]:
        """In the order of the neighbours' names."""

    @property
    @abstractmethod
    def stage(self) -> Stage: ...

    @abstractmethod
    def follow(self, view: pb.View) -> None: ...

    @abstractmethod
    def greet(self, links: Iterable[int], *, repair: bool) -> None:
        """Says where we stand on links that have a route. With `repair`, parcels may be lost."""

    @abstractmethod
    def receive(self, link: int, parcel: Parcel) -> None:
        """Raises PayloadError if the sender broke a rule."""

    @abstractmethod
    def waits_for(self) -> list[Channel]:
        """The links that keep it from its next step."""

    @abstractmethod
    def begin_round(self) -> Round: ...

    @abstractmethod
    def step(self, gradient: Gradient | None) -> bool:
        """Whether that completed a round. In TRAINING it takes a gradient, or else complains."""

    @abstractmethod
    def can_step(self, *, held: bool) -> bool:
        """`held` is set while the fleet is paused, or the node's plan is newer than its view."""

    @abstractmethod
    def cover(self, late: Round | None, now: float, *, held: bool) -> None:
        """Keeps the others going while the training thread is busy, perhaps with `late`.

        It runs beside the task, so it changes nothing that the task or its optimizer can see.
        """

    @abstractmethod
    def deadline(self, late: Round | None) -> float:
        """From when on `cover` has something to do."""

    @property
    def is_urgent(self) -> bool:
        """Whether others wait for a step that comes before its next gradient."""
        return False

    def submitted(self, gradient: Gradient) -> None:  # noqa: B027
        """The gradient waits for its step."""

    def complained(self) -> None:  # noqa: B027
        """A link has drawn a complaint."""

    def _descend(self, x: Vector, v: Vector, factor: float) -> None:
        recipe, optimizer = self.recipe, self.local.optimizer
        # The members of a mesh stay equal only if all descend alike.
        may_differ = recipe.own_optimizer or (not recipe.mesh and recipe.local_steps == 1)
        (optimizer.descend if optimizer and may_differ else sgd(recipe.lr))(x, v, factor)

    def _send(self, parcel: Parcel, *links: Channel) -> None:
        self.local.outbox.put(parcel, [link.id for link in links])
