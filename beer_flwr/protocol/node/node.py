"""A node in one run. It does no I/O and keeps no time: `duty` tells its driver what to do next.

    duty         the driver                    then tells the node
    COMPUTE      computes a gradient           `begin_round` before, and `submit` after
    STEP         holds the node while it runs  `step`
    CHECKPOINT   stores the model              `skips_checkpoint` before, and `checkpointed` after
    SAVE         writes the run's result       `saved`
    WAIT         feeds it what the relay sends
    LEAVE        stops, since the run has ended

Another thread calls `watch` now and then, which keeps the fleet going while a gradient is late.

On a graph, each admission to the fleet gets a new Exchange. On the mesh, one lasts for the run.
Without one, the node still holds its last model.
"""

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
from beer_flwr.protocol.node.channel import Channel
from beer_flwr.protocol.node.checkpoint_budget import CheckpointBudget
from beer_flwr.protocol.node.exchange import Exchange, Gradient, LocalState, Round, Stage
from beer_flwr.protocol.node.graph.on_graph import OnGraph
from beer_flwr.protocol.node.mesh.on_mesh import OnMesh
from beer_flwr.protocol.node.sealing import Sealing
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe


class Duty(Enum):
    """What a node needs its driver to do next."""

    COMPUTE = auto()
    STEP = auto()
    CHECKPOINT = auto()
    SAVE = auto()
    WAIT = auto()
    LEAVE = auto()


@dataclass(frozen=True)
class Work:
    """The result of a round's local computation."""

    gradient: Vector
    loss: float | None = None
    examples: float | None = None
    share_done: float = 1  # It has taken this share of its local steps.
    skipped_batches: int = 0  # This counts over the whole run.
    timed: bool = True  # Its time says something of the node's pace.


class Node:
    """One device's state machine.

    It starts from `local`, which has its newest checkpoint, or the initial model at round 0.
    """

    def __init__(self, local: LocalState, trust: Trust) -> None:
        self.local, self.trust, self.pace = local, trust, local.pace
        self._sealing = Sealing(trust, local.outbox)
        self.recipe: Recipe | None = None
        self.exchange: Exchange | None = None
        self.bytes_received = 0
        self.rests = 0  # Its task had no examples for so many rounds.
        self.checkpoint = local.round
        self.loss: float | None = None
        self._computing: Round | None = None  # It may be of an exchange that has gone.
        # It is set while the driver stores a model or runs a hook.
        self.busy_since: float | None = None
        self._told: dict[str, Any] = {}  # `tell` has set these fields of its reports.
        self._checkpoint_due = False
        self._skipped_checkpoint = False
        self._checkpoint_budget = CheckpointBudget(local.model.x.nbytes)
        self._saved: object = None  # The model of this `ending` has been saved.
        self._final_round = local.round  # A stored model of the last round is an agreed one.
        self._past_epochs: dict[int, int] = {}  # The last version that it followed in each.

    @property
    def view(self) -> pb.View:
        return self.local.view

    @property
    def model(self) -> Model:
        return self.local.model

    @property
    def round(self) -> int:
        """The round of `model`."""
        return self.local.round

    @property
    def mesh(self) -> OnMesh | None:
        return self.exchange if isinstance(self.exchange, OnMesh) else None

    @property
    def has_round(self) -> bool:
        return bool(self.exchange and self.exchange.has_round)

    @property
    def links(self) -> list[Channel]:
        return list(self.exchange.links.values()) if self.exchange else []

    @property
    def health(self) -> pb.Health:
        health = self.local.health
        health.rejected, health.rejection = self.trust.rejected, self.trust.rejection
        return health

    @property
    def is_final(self) -> bool:
        """Whether `model` is the run's result."""
        return bool(self.recipe and min(self.round, self._final_round) >= self.recipe.last_round)

    @property
    def may_checkpoint(self) -> bool:
        """Whether `model` is new since the last checkpoint, and is no unconfirmed last round."""
        unfinished = not self.recipe or self.round < self.recipe.last_round
        # A new era may have ended with another model, under the same round.
        ended_anew = self._is_done and self._saved != self.ending
        return (self.round != self.checkpoint or ended_anew) and (unfinished or self.is_final)

    @property
    def _is_done(self) -> bool:
        return bool(self.exchange and self.exchange.stage is Stage.DONE)

    @property
    def _is_outdated(self) -> bool:
        """Whether its plan is newer than its view. That plan may have revoked a link."""
        return self.view.revision != self.trust.charter.revision

    @property
    def _is_held(self) -> bool:
        return bool(self.view.paused) or self._is_outdated

    # For the driver

    def duty(self) -> Duty:
        exchange, mesh = self.exchange, self.mesh
        if self._computing:
            return Duty.WAIT
        if self._checkpoint_due and not (exchange and exchange.stage is Stage.MIXING):
            return Duty.CHECKPOINT
        if self.view.ended and (self.is_final or not (mesh and mesh.follower.expects_more)):
            return Duty.SAVE if self.is_final and self._saved != self.ending else Duty.LEAVE
        if not exchange:
            return Duty.WAIT
        if exchange.is_urgent:
            return Duty.STEP
        if (stage := exchange.stage) is Stage.DONE:
            return Duty.WAIT if self._saved == self.ending else Duty.SAVE
        if stage is Stage.TRAINING and not exchange.gradient:
            return Duty.COMPUTE  # It needs no neighbour: their messages travel meanwhile.
        return Duty.STEP if exchange.can_step(held=self._is_held) else Duty.WAIT

    def begin_round(self, now: float) -> Round:
        """The round to compute a gradient for. Its clock runs until `submit`."""
        assert self.exchange
        self.pace.begin(now)
        self._checkpoint_budget.begin(now)
        self._computing = self.exchange.computing = self.exchange.next_round()
        return self._computing

    def submit(self, work: Work, now: float) -> None:
        """Takes over a round's gradient, which is dropped if the node has lost its round."""
        assert self._computing
        weight = float(np.float32(self._computing.recipe.weight(self.local.name, work.examples)))
        weight *= not self.local.health.budget_spent
        self.rests += not weight
        if work.share_done != 1:
            work.gradient[...] *= np.float32(for_missed_steps(work.share_done))
        if self.exchange and self.exchange.computing:
            self.exchange.submit(Gradient(self._computing, work.gradient, weight))
        self._computing = None
        self.loss, self.local.examples, self.pace.excused = work.loss, work.examples, False
        if weight and work.timed:  # A round of rest says nothing of its pace.
            self.pace.end(now, work.share_done)
        health = self.local.health
        health.work += work.share_done
        health.slow, health.skipped_batches = self.pace.slow, work.skipped_batches

    def step(self) -> bool:
        """Takes the next step, and returns whether that has completed a round."""
        with self._stepping() as exchange:
            return exchange.step()

    def deadline(self) -> float:
        """The time from which `watch` has work. It has none while the driver is free."""
        is_busy = self._computing or self.busy_since is not None
        return self.exchange.deadline() if self.exchange and is_busy else math.inf

    def watch(self, now: float) -> None:
        """Keeps the fleet going while a gradient is late, be it this node's or a child's."""
        self.pace.excused = self.pace.is_excused(now)
        if self.exchange:
            with self._stepping() as exchange:
                exchange.cover(now, held=self._is_held)

    @contextmanager
    def _stepping(self) -> Iterator[Exchange]:
        """Surrounds any change to the model, and notes the checkpoint or the end that follows."""
        exchange, before = self.exchange, self.round
        assert exchange
        try:
            yield exchange
        except BaseException:
            self.exchange = None  # Half a step must never reach a neighbour.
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
        """Notes that a checkpoint took so long, or with None that nothing was stored."""
        self._checkpoint_due = self._skipped_checkpoint = False
        if round_ is not None:
            self.checkpoint = round_
            self._checkpoint_budget.spend(seconds)

    @property
    def ending(self) -> object:
        """A value that identifies the final model, and changes if the run ends anew."""
        if self.mesh:
            is_last = self.round >= self.mesh.recipe.rounds or self.is_final
            return self.mesh.digest() if is_last else None
        return self.view.epoch, self.view.incarnation, self.view.era

    def saved(self, ending: object) -> None:
        """Notes that the model of that `ending` has been written as the run's result."""
        self._saved = ending

    def take_final(self, model: Model, marks: bytes) -> None:
        """Adopts the result of a run that has ended without this node."""
        assert self.recipe
        self.local.round, self.local.model, self.local.marks = self.recipe.last_round, model, marks
        self._final_round, self._checkpoint_due, self.exchange = self.round, True, None

    def _note_ending(self) -> None:
        """Records that the model is the one that the fleet has agreed on, if it is."""
        if self._is_done:
            self._final_round = self.round

    # From and to the relay

    def receive_view(self, view: pb.View) -> bool:
        """Follows a view if the signed plan allows it, and returns whether it does."""
        if (peers := self.trust.neighbours(view)) is None:
            self.close_routes()
            return False
        old, outbox = self.view, self.local.outbox
        if not self._is_stale(view):
            self._sealing.follow(view, peers)
            self._follow(view)
        current = (view.epoch, view.revision) == (self.view.epoch, self.view.revision)
        before, routes = outbox.routes, {n.link for n in view.neighbours}
        outbox.routes = routes if current and view.incarnation else set()
        if self.mesh:
            self.mesh.follow_log(anew=before is None)
        if self.exchange:
            # A relay that has only now caught up with our view has passed nothing on so far.
            repair = before is None or view.era == old.era
            repair |= view.revision != old.revision and bool(old.era)
            self._sealing.greet(self.exchange, outbox.routes - (before or set()), repair=repair)
        return True

    def close_routes(self) -> None:
        """Sends nothing more until a view comes that the newest plan allows."""
        outbox = self.local.outbox
        outbox.routes = None if outbox.routes is None else set()

    def resync(self, links: Iterable[int]) -> None:
        """Repairs links on which parcels may have been lost."""
        if self.exchange:
            self._sealing.greet(self.exchange, links, repair=True)

    def receive_chunk(self, chunk: pb.Chunk, frame_bytes: int) -> None:
        self.bytes_received += frame_bytes
        exchange = self.exchange
        link = exchange.links.get(chunk.links[0]) if exchange and chunk.links else None
        if not exchange or not link or link.complaint or self._is_outdated or self.view.ended:
            return
        with link.blaming():
            self._sealing.receive(exchange, link, chunk)
        if link.complaint:
            exchange.complained()
        self._note_ending()

    def receive_log(self, frame: pb.LogFrame, frame_bytes: int) -> None:
        self.bytes_received += frame_bytes
        if self.mesh:
            self.mesh.receive_log(frame)

    def report(self, now: float) -> pb.Report:
        """The node's standing, for the coordinator and the admin."""
        activity = self._activity()
        blocked = activity in (pb.Report.ACTIVITY_WAITING, pb.Report.ACTIVITY_JOINING)
        waits = self.exchange.waits_for() if self.exchange and blocked else []
        examples, seconds = self.local.examples, self.pace.seconds
        if seconds is not None and self._computing:
            seconds = max(seconds, self.pace.elapsed(now))
        elif seconds is not None and self.busy_since is not None:
            seconds = max(seconds, now - self.busy_since)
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
            bytes_sent=self.local.outbox.bytes_sent,
            bytes_received=self.bytes_received,
            seconds=seconds,
            health=self.health,
            version=self.view.version,
            evaluating=self.pace.excused,
            final=self.is_final,
            **self._told,
        )
        if self.mesh:
            self.mesh.describe(report)
        if self.local.private:
            for field in ("loss", "evaluation", "kept"):
                report.ClearField(field)
            report.health.skipped_batches = 0
        return report

    def tell(self, **fields: Any) -> None:
        """Sets fields of its reports that training has no part in."""
        self._told = self._told | fields

    def news(self) -> object:
        """The facts that cannot wait for the next heartbeat. Report when they change."""
        activity, has_round, mesh = self._activity(), self.has_round, self.mesh
        view, health = self.local.view, self.local.health
        return (
            # The coordinator admits, pauses, repairs and ends by these.
            view.incarnation,
            view.incarnation and view.paused and view.version,
            has_round,
            not has_round and activity,
            activity == pb.Report.ACTIVITY_FINISHED and view.era,
            mesh and mesh.follower.reported,
            [link.id for link in self.links if link.complaint],
            # It chooses a seed, the pace and the keeper of the results by these.
            self.checkpoint,
            self._skipped_checkpoint,
            self.pace.seconds is None,
            self.pace.excused,
            self.is_final,
            self._told,
            # The admin's status shows these, the last with two decimals.
            health.aside,
            health.budget_spent,
            math.ceil(100 * health.epsilon),
        )

    def _activity(self) -> "pb.Report.Activity.ValueType":
        if self._computing or self.busy_since is not None:
            return pb.Report.ACTIVITY_COMPUTING
        if not self.has_round:
            return pb.Report.ACTIVITY_JOINING
        if self._saved and self._is_done and self._saved == self.ending:
            return pb.Report.ACTIVITY_FINISHED
        return pb.Report.ACTIVITY_WAITING

    # Membership

    def _is_stale(self, view: pb.View) -> bool:
        """Whether the node has followed a later view, in that view's epoch."""
        if view.epoch == self.view.epoch:
            return view.version < self.view.version
        # A lagging relay may have lured us out of the live epoch. If that admits us, it is alive.
        news = view.version if view.ended else view.incarnation
        return news <= self._past_epochs.get(view.epoch, -1)

    def _follow(self, view: pb.View) -> None:
        old, self.local.view, self.pace.typical = self.view, view, view.pace
        if view.epoch != old.epoch:
            self._past_epochs[old.epoch] = old.version
        reborn = (view.epoch, view.incarnation) != (old.epoch, old.incarnation)
        if view.HasField("recipe") and (view.incarnation or view.ended or view.recipe.mesh):
            self.recipe = decode_recipe(view.recipe)
        if not (recipe := self.recipe):
            return
        if recipe.mesh and not self.exchange and self.trust.log_keys:
            self.exchange = OnMesh(self.local, recipe, self.trust)
        elif not recipe.mesh and reborn:
            is_member = view.incarnation and not view.ended
            self.exchange = OnGraph(self.local, recipe) if is_member else None
        if self.exchange:
            self.exchange.follow(old, recipe)
        self._note_ending()
