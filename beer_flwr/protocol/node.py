"""A node in one run. It does no I/O and keeps no time: `duty` tells its driver what to do next.

    duty         the driver                    then tells the node
    COMPUTE      computes a gradient           `begin_round` before, and `submit` after
    STEP         holds the node while it runs  `step`
    CHECKPOINT   stores the model              `skips_checkpoint` before, and `checkpointed` after
    SAVE         writes the run's result       `saved`
    WAIT         feeds it what the relay sends
    LEAVE        stops, since the run has ended

Another thread calls `watch` now and then, which keeps the fleet going while a gradient is late.

Each admission to the fleet gets a new Exchange. Without one, the node still holds its last model.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from beer_flwr.core.layout import Model, Vector
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import for_missed_steps
from beer_flwr.protocol.channel import Channel
from beer_flwr.protocol.checkpoint_budget import CheckpointBudget
from beer_flwr.protocol.courier import Courier
from beer_flwr.protocol.exchange import Exchange, Gradient, Round, Seat, Stage
from beer_flwr.protocol.on_graph import OnGraph
from beer_flwr.protocol.on_mesh import OnMesh
from beer_flwr.protocol.pace import Pace, Waiting
from beer_flwr.protocol.trust import Trust
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe

log = logging.getLogger(__name__)


class Duty(Enum):
    COMPUTE = auto()
    STEP = auto()
    CHECKPOINT = auto()
    SAVE = auto()
    WAIT = auto()
    LEAVE = auto()


@dataclass(frozen=True)
class Work:
    """What a round's computing gave."""

    gradient: Vector
    loss: float | None = None
    examples: float | None = None
    share_done: float = 1  # of its local steps
    skipped_batches: int = 0  # so far
    timed: bool = True  # its time says something of the node's pace


class Node:
    """`seat` has the model of its newest checkpoint, or else the initial one at round 0."""

    def __init__(self, seat: Seat, trust: Trust) -> None:
        self.seat, self.trust = seat, trust
        self._courier = Courier(trust, seat.outbox)
        self.view = pb.View()
        self.recipe: Recipe | None = None
        self.exchange: Exchange | None = None
        self.bytes_received = 0
        self.rests = 0  # rounds for which its task had no examples
        self.checkpoint = seat.round
        self.loss: float | None = None
        self._work: Round | Gradient | None = None  # being computed, or waiting for its step
        self.pace = Pace()
        self.busy = False  # the driver is at a chore
        self._told: dict[str, Any] = {}
        self._waiting = Waiting()
        self._checkpoint_due = False
        self._skipped_checkpoint = False
        self._checkpoint_budget = CheckpointBudget(seat.model.x.nbytes)
        self._saved: object = None  # the `ending` whose model has been saved
        self._final_round = seat.round  # no checkpoint holds a last round that was not agreed
        self._past_epochs: dict[int, int] = {}  # the last version seen of each
        self._greeted_era = 0

    @property
    def model(self) -> Model:
        return self.seat.model

    @property
    def round(self) -> int:
        """The round of `model`."""
        return self.seat.round

    @property
    def has_round(self) -> bool:
        return bool(self.exchange and self.exchange.owner)

    @property
    def links(self) -> list[Channel]:
        return list(self.exchange.links.values()) if self.exchange else []

    @property
    def health(self) -> pb.Health:
        health = self.seat.health
        health.rejected, health.rejection = self.trust.rejected, self.trust.rejection
        return health

    @property
    def is_final(self) -> bool:
        """Whether `model` is the run's result."""
        return bool(self.recipe and min(self.round, self._final_round) >= self.recipe.last_round)

    @property
    def may_checkpoint(self) -> bool:
        unfinished = not self.recipe or self.round < self.recipe.last_round
        # A new era may have ended with another model, under the same round.
        ended_anew = (
            self.exchange and self.exchange.stage is Stage.DONE and self._saved != self.ending
        )
        return (self.round != self.checkpoint or bool(ended_anew)) and (unfinished or self.is_final)

    @property
    def _is_outdated(self) -> bool:
        """Whether its plan is newer than its view. That plan may have revoked a link."""
        return self.view.revision != self.trust.charter.revision

    @property
    def _is_held(self) -> bool:
        return bool(self.view.paused) or self._is_outdated

    # For the driver

    def duty(self) -> Duty:
        exchange = self.exchange
        if isinstance(self._work, Round):
            return Duty.WAIT
        if self._checkpoint_due and not (exchange and exchange.stage is Stage.MIXING):
            return Duty.CHECKPOINT
        if self.view.ended:
            return Duty.SAVE if self.is_final and not self._saved else Duty.LEAVE
        if not exchange:
            return Duty.WAIT
        if exchange.stage is Stage.DONE:
            return Duty.WAIT if self._saved == self.ending else Duty.SAVE
        if exchange.stage is Stage.TRAINING and not self._gradient():
            return Duty.COMPUTE  # it needs no neighbour: their messages travel meanwhile
        # With no links and no stream, nothing would tell it that it is evicted.
        cut_off = not exchange.links and self.seat.outbox.routes is None
        return Duty.STEP if not self._is_held and not cut_off and exchange.can_step() else Duty.WAIT

    def begin_round(self, now: float) -> Round:
        assert self.exchange
        self.pace.begin(now)
        self._checkpoint_budget.begin(now)
        self._work = self.exchange.begin_round()
        return self._work

    def submit(self, work: Work, now: float) -> None:
        """It takes over the gradient, which is dropped if the node has lost its round meanwhile."""
        assert isinstance(self._work, Round)
        weight = float(np.float32(self._work.recipe.weight(self.seat.name, work.examples)))
        weight *= not self.seat.health.budget_spent
        self.rests += not weight
        if work.share_done != 1:
            work.gradient[...] *= np.float32(for_missed_steps(work.share_done))
        self._work = Gradient(self._work, work.gradient, weight)
        self.loss, self.seat.examples, self.pace.excused = work.loss, work.examples, False
        if weight and work.timed:  # a round of rest says nothing of its pace
            self.pace.end(now, work.share_done)
        health = self.seat.health
        health.work += work.share_done
        health.slow, health.skipped_batches = self.pace.slow, work.skipped_batches
        if self.exchange and self._gradient():
            self.exchange.submitted(self._work)

    def step(self) -> bool:
        """Whether that has completed a round."""
        with self._stepping() as exchange:
            gradient = self._gradient() if exchange.stage is Stage.TRAINING else None
            completed = exchange.step(gradient)
        if gradient and not any(link.complaint for link in self.links):
            self._work = None
        return completed

    def deadline(self) -> float:
        """From when on `watch` covers for the gradient that is being computed."""
        exchange, work = self.exchange, self._work
        if not (exchange and isinstance(work, Round) and work.owner is exchange.owner):
            return math.inf
        return self.pace.deadline(takes_steps=work.recipe.local_steps > 1)

    def watch(self, now: float) -> None:
        """Covers for a late gradient, and notes for how long the node has been waiting."""
        exchange, work, outbox = self.exchange, self._work, self.seat.outbox
        stands = self.view.era, outbox.routes is None, self._is_held, self.round
        doing = exchange and exchange.stage, isinstance(work, Round), self.busy
        self._waiting.note((stands, doing), self.bytes_received + outbox.bytes_sent, now)
        covering = now >= self.deadline() and not self._is_held
        self.pace.excused &= not covering
        while covering and isinstance(work, Round):
            with self._stepping() as exchange:
                covering = exchange.cover(work)

    @contextmanager
    def _stepping(self) -> Iterator[Exchange]:
        exchange, before = self.exchange, self.round
        assert exchange
        try:
            yield exchange
        except BaseException:
            self.exchange = self.seat.member = None  # half a step must never reach a neighbour
            raise
        interval = max(1, self.view.checkpoint_rounds)
        self._checkpoint_due |= self.round // interval > before // interval
        self._note_ending()

    def skips_checkpoint(self, now: float) -> bool:
        """Drops the checkpoint that is due if the budget has no time for it, and says so.

        The final model is stored all the same, as a part of SAVE.
        """
        optional = self.view.may_skip_checkpoints and not self.view.ended
        if skips := optional and not self._checkpoint_budget.allows(now):
            self._checkpoint_due, self._skipped_checkpoint = False, True
        return skips

    def checkpointed(self, round_: int | None, seconds: float) -> None:
        """With None, nothing was stored."""
        self._checkpoint_due = self._skipped_checkpoint = False
        if round_ is not None:
            self.checkpoint = round_
            self._checkpoint_budget.spend(seconds)

    @property
    def ending(self) -> object:
        """Names the final model, which a new era may change."""
        return self.view.epoch, self.view.incarnation, self.view.era

    def saved(self, ending: object) -> None:
        self._saved = ending

    def take_final(self, model: Model, marks: bytes) -> None:
        """The result of a run that has ended without this node."""
        assert self.recipe
        self.seat.adopt(self.recipe.last_round, model, marks)
        self._final_round, self._checkpoint_due = self.round, True

    def _gradient(self) -> Gradient | None:
        work, owner = self._work, self.exchange and self.exchange.owner
        return work if isinstance(work, Gradient) and work.round.owner is owner else None

    def _note_ending(self) -> None:
        if self.exchange and self.exchange.stage is Stage.DONE:
            self._final_round = self.round

    # From and to the relay

    def receive_view(self, view: pb.View) -> bool:
        """Whether the signed plan allows it."""
        if (peers := self.trust.neighbours(view)) is None:
            self.close_routes()
            return False
        revised = view.revision != self.view.revision
        if not self._is_stale(view):
            self._courier.follow(view, peers)
            self._follow(view)
        outbox, followed = self.seat.outbox, self.view
        current = (view.epoch, view.revision) == (followed.epoch, followed.revision)
        before, routes = outbox.routes, {view.era, *(n.link for n in view.neighbours)}
        outbox.routes = routes if current and view.incarnation else set()
        if self.exchange:
            # A relay that has only now caught up with our view has passed nothing on so far.
            repair = before is None or view.era == self._greeted_era
            repair |= revised and bool(self._greeted_era)
            self._courier.greet(self.exchange, outbox.routes - (before or set()), repair=repair)
            self._greeted_era = self.exchange.era
        return True

    def close_routes(self) -> None:
        """It sends nothing more until a view that the newest plan allows."""
        outbox = self.seat.outbox
        outbox.routes = None if outbox.routes is None else set()

    def resync(self, links: Iterable[int]) -> None:
        """Parcels may have been lost on these links."""
        if self.exchange:
            self._courier.greet(self.exchange, links, repair=True)

    def receive_chunk(self, chunk: pb.Chunk, frame_bytes: int) -> None:
        self.bytes_received += frame_bytes
        exchange = self.exchange
        link = exchange.links.get(chunk.links[0]) if exchange and chunk.links else None
        if not exchange or not link or link.complaint or self._is_outdated or self.view.ended:
            return
        with link.blaming():
            self._courier.receive(exchange, link, chunk)
        if link.complaint:
            exchange.complained()
        self._note_ending()

    def report(self, now: float) -> pb.Report:
        activity = self._activity()
        blocked = activity in (pb.Report.ACTIVITY_WAITING, pb.Report.ACTIVITY_JOINING)
        waits = self.exchange.waits_for() if self.exchange and blocked else []
        examples, seconds = self.seat.examples, self.pace.seconds
        if seconds is not None and isinstance(self._work, Round):
            seconds = max(seconds, self.pace.elapsed(now))
        report = pb.Report(
            run=self.view.run,
            incarnation=self.view.incarnation,
            era=self.view.era,
            activity=activity,
            has_round=self.has_round,
            round=self.round,
            checkpoint=self.checkpoint,
            skipped_checkpoint=self._skipped_checkpoint,
            waiting_for=[link.peer for link in waits],
            complaints=[link.complaint for link in self.links if link.complaint],
            loss=self.loss,
            examples=None if examples is None else int(np.ceil(examples)),
            bytes_sent=self.seat.outbox.bytes_sent,
            bytes_received=self.bytes_received,
            seconds=seconds,
            overdue=self._overdue(),
            health=self.health,
            version=self.view.version,
            evaluating=self.pace.excused,
            final=self.is_final,
            **self._told,
        )
        if self.seat.private:
            for field in ("loss", "evaluation", "kept"):
                report.ClearField(field)
            report.health.skipped_batches = 0
        return report

    def tell(self, **fields: Any) -> None:
        """Sets fields of its reports that training has no part in."""
        self._told = self._told | fields

    def news(self) -> object:
        """When this changes, the coordinator should get a report at once."""
        activity = self._activity()
        at_the_end = activity in (pb.Report.ACTIVITY_FINISHED, pb.Report.ACTIVITY_TRAINED)
        return (
            self.view.incarnation,
            self.view.incarnation and self.view.paused and self.view.version,
            self.has_round,
            not self.has_round and activity,
            at_the_end and (activity, self.view.era),
            self.checkpoint,
            self._skipped_checkpoint,
            self.pace.seconds is None,
            self._overdue(),
            self._waiting.pulses,
            self.seat.health.aside,
            self.pace.excused,
            self.is_final,
            self._told,
            self.seat.health.budget_spent,
            math.ceil(100 * self.seat.health.epsilon),  # as the status shows it
            [link.id for link in self.links if link.complaint],
        )

    def _overdue(self) -> list[str]:
        exchange = self.exchange
        patient = not self.pace.typical or self._waiting.seconds < self.pace.patience
        if patient or not exchange or not exchange.recipe.mesh or self._is_held:
            return []
        return [link.peer for link in exchange.waits_for()]

    def _activity(self) -> "pb.Report.Activity.ValueType":
        exchange = self.exchange
        if isinstance(self._work, Round) or self.busy:
            return pb.Report.ACTIVITY_COMPUTING
        if not exchange or not exchange.owner:
            return pb.Report.ACTIVITY_JOINING
        if exchange.stage is Stage.DONE and self._saved == self.ending:
            return pb.Report.ACTIVITY_FINISHED
        if exchange.stage is Stage.CLOSING and exchange.recipe.mesh:
            return pb.Report.ACTIVITY_TRAINED
        return pb.Report.ACTIVITY_WAITING

    # Membership

    def _is_stale(self, view: pb.View) -> bool:
        if view.epoch == self.view.epoch:
            return view.version < self.view.version
        # A lagging relay may have lured us out of the live epoch. If that admits us, it is alive.
        news = view.version if view.ended else view.incarnation
        return news <= self._past_epochs.get(view.epoch, -1)

    def _follow(self, view: pb.View) -> None:
        if view.epoch != self.view.epoch:
            self._past_epochs[self.view.epoch] = self.view.version
        reborn = (view.epoch, view.incarnation) != (self.view.epoch, self.view.incarnation)
        self.view, self.pace.typical = view, view.pace
        if view.HasField("recipe") and (view.incarnation or view.ended):
            self.recipe = decode_recipe(view.recipe)
        if reborn:
            self.exchange = None
        if reborn and view.incarnation and self.recipe and not view.ended:
            self.exchange = (OnMesh if self.recipe.mesh else OnGraph)(self.seat, self.recipe)
            if view.seed:
                self.seat.round -= bool(view.reopens and self.round)  # closing was no training
                log.info(
                    "%s seeds the fleet with its model of round %d", self.seat.name, self.round
                )
                self.exchange.seed()
        if self.exchange and self.recipe and self.recipe != self.exchange.recipe:
            self.exchange.reschedule(self.recipe)
        if self.exchange and not view.ended:  # its results name the links that it ended with
            self.exchange.follow(view)
        self._note_ending()
