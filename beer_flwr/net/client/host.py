"""The node's state machine, shared by the training thread, its watchdog and the network thread."""

import asyncio
import gc
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from beer_flwr.core.layout import Layout
from beer_flwr.core.step.settings import Preferences
from beer_flwr.errors import RunOverError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.net.channels import Dialer
from beer_flwr.net.client.plan_store import PlanStore
from beer_flwr.net.client.uplink import StreamLost, Uplink
from beer_flwr.net.client.watchdog import Watchdog
from beer_flwr.protocol.node.mesh.follower import Following
from beer_flwr.protocol.node.node import Duty, Node
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import VERSIONS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES
from beer_flwr.wire.codec import encode_layout, encode_preferences, printable

log = logging.getLogger(__name__)

T = TypeVar("T")

_GOODBYE_SECONDS = 1.5
# A relay may be cut off from the fleet, or may lie. Then the node tries the next, after so long.
_IDLE_SECONDS, _DISTRUST_SECONDS = 60, 5
_FINISHED = pb.Report.ACTIVITY_FINISHED
_STARTING = threading.Lock()


class RunReplacedError(RunOverError):
    """The admin has started a new run, or has given more rounds to one that had ended."""


@cache
def _network_loop() -> asyncio.AbstractEventLoop:
    """The event loop that all nodes of the process share, on a thread of its own.

    So heartbeats go on during a long gradient.
    """
    if os.name == "posix":
        # A forked DataLoader worker can crash if it collects what a lost connection has left.
        os.register_at_fork(after_in_child=gc.freeze)
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="beer-network", daemon=True).start()
    return loop


class Host:
    """Feeds the node what its relay sends, and sends what the node has to say.

    Hold `changed` to touch `node`, and call `flush` before letting go.
    There is no node until a relay has named the run, since checkpoints belong to one run.
    """

    def __init__(
        self,
        bundle: Bundle,
        layout: Layout,
        preferences: Preferences,
        *,
        state: Path | None,
        make_node: Callable[[str, Trust], Node],
        heard: Callable[[Node, pb.RelayFrame], None],
        insecure: bool,
    ) -> None:
        self.changed = threading.Condition(lock := threading.Lock())
        self.watchdog = Watchdog(lock, self.flush, self._fail)
        self.node: Node | None = None
        self.has_aggregated = False
        self._failure: BaseException | None = None
        self._bundle, self._name = bundle, bundle.name
        self.plans = PlanStore(bundle, state)
        self._trust = self.plans.trust
        self._move_on_at = math.inf
        self._make_node = make_node
        self._heard = heard
        self._news: object = None
        self._last_report: pb.Report | None = None
        self._reported_at = 0.0
        with _STARTING:
            self._loop = _network_loop()
        hello = pb.Hello(
            versions=VERSIONS,
            name=bundle.name,
            session=1 + secrets.randbelow(2**64 - 1),
            layout=encode_layout(layout),
            preferences=encode_preferences(preferences),
            batches=True,
            task_revision=bundle.node.task_revision,
            credentials=self._trust.keyring.credentials,
        )
        backlog = 256 + 8 * layout.size() // CHUNK_BYTES
        self.dialer = Dialer(bundle, insecure=insecure)
        self.uplink = Uplink(self.dialer, self.plans, hello, self, backlog)

    # From the training thread

    def start(self) -> None:
        self.plans.load()
        self._running = asyncio.run_coroutine_threadsafe(self._run(), self._loop)

    def flush(self) -> None:
        """Has the network thread send what the node has to say."""
        report = self._urgent_report()
        if report or (self.node and self.node.local.outbox.has_frames):
            self._loop.call_soon_threadsafe(self._send, report)
        if self.node:
            self.watchdog.wake(self.node)

    def wait(self, condition: Callable[[Node], bool], seconds: float = math.inf) -> Node:
        """Waits until there is a node, and it meets the condition or the time is up.

        Raises the error that has ended the node's streams for good, if there is one.
        """
        deadline = time.monotonic() + seconds
        with self.changed:
            while True:
                # A run that has ended is seen to its end, though the next has begun.
                sound = not self._failure or (self.node and self.node.view.ended)
                if sound and self.node and condition(self.node):
                    return self.node
                if self._failure:
                    raise self._failure
                if (left := deadline - time.monotonic()) <= 0 and self.node:
                    return self.node
                self.changed.wait(None if left == math.inf else left)

    def call(self, job: Coroutine[Any, Any, T]) -> T:
        """Runs the job on the network thread, and waits for its result."""
        return asyncio.run_coroutine_threadsafe(job, self._loop).result()

    def leave(self, reason: str) -> None:
        """Says goodbye if a relay is connected, and stops the uplink."""

        def say_goodbye() -> None:
            if not self.uplink.leave(reason):
                self._running.cancel()

        self._loop.call_soon_threadsafe(say_goodbye)
        with suppress(TimeoutError, CancelledError):
            self._running.result(_GOODBYE_SECONDS)
        self._running.cancel()

    # On the network thread

    async def receive(self, frame: pb.RelayFrame, size: int) -> None:
        """Hands a relay's frame to the node, and wakes whichever thread now has work."""
        kind = frame.WhichOneof("kind")
        if kind == "plan":
            await self._receive_plan(frame.plan)
        elif kind == "introduction":
            self._trust.introduce(frame.introduction)
        elif kind == "view" and self.node is None:
            await self._begin(frame.view)
        if (node := self.node) is None:
            return
        async with self.locked():
            match kind:
                case "chunk":
                    node.receive_chunk(frame.chunk, size)
                case "log":
                    node.receive_log(frame.log, size)
                    if node.mesh and node.mesh.follower.state is Following.REJECTING:
                        self._move_on_after(_DISTRUST_SECONDS)
                case "view":
                    self._follow(node, frame.view)
                case "resync":
                    node.resync(frame.resync.links)
            if kind in ("view", "export_wanted"):
                self._heard(node, frame)
            self._send(self._urgent_report())
            self.watchdog.wake(node)
            if node.duty() is not Duty.WAIT:
                self.changed.notify_all()

    async def disconnected(self) -> None:
        async with self.locked():
            self._news, self._move_on_at = None, math.inf
            if self.node:
                self.node.local.outbox.disconnect()

    def beat(self) -> None:
        """Reports the node's standing, or gives up on a relay at which nothing has happened."""
        if time.monotonic() > self._move_on_at and len({r.name for r in self.plans.relays()}) > 1:
            raise StreamLost("the fleet does not train there")
        if not self.node:
            return
        if self.changed.acquire(timeout=0.05):
            try:
                self._send(self.node.report(time.monotonic()))
            finally:
                self.changed.release()
        elif (report := self._last_report) and report.has_round and report.activity != _FINISHED:
            # A step holds the node. If an optimizer hangs there, that must count as a stall.
            report.activity = pb.Report.ACTIVITY_COMPUTING
            report.seconds = max(report.seconds, time.monotonic() - self._reported_at)
            del report.waiting_for[:]
            self.uplink.send(pb.NodeFrame(report=report))

    def next_frame(self) -> bytes | None:
        return self.node.local.outbox.next_frame() if self.node else None

    async def _run(self) -> None:
        try:
            await self.uplink.run()
        except Exception as error:
            async with self.locked():
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failure = error
        self.changed.notify_all()

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Holds `changed`. A short step is waited for, but a long one must not stop heartbeats."""
        while not self.changed.acquire(timeout=0.005):
            await asyncio.sleep(0.02)
        try:
            yield
        finally:
            self.changed.release()

    async def _receive_plan(self, signed: pb.SignedPlan) -> None:
        async with self.locked():
            ahead = self._trust.offer(signed)
            if ahead > 0 and self.node:
                self.node.close_routes()
        charter = self._trust.charter
        self._move_on_after(_IDLE_SECONDS)
        if ahead < 0:
            self.uplink.send(pb.NodeFrame(plan=self._trust.signed))
        if ahead > 0:
            await asyncio.to_thread(self.plans.store)
        if self.node and self.node.view.run != charter.run:
            raise RunReplacedError(
                f"run {self.node.view.run} has given way to run {printable(charter.run)}."
            )
        if charter.revision and not self._bundle.has_task_of(charter):
            log.warning(
                "%s has a newer task than the fleet, and waits for `beer apply`", self._name
            )

    async def _begin(self, view: pb.View) -> None:
        """Makes the node at the first view that the plan allows, for a run of its own task."""
        if self._trust.neighbours(view) is None:
            self._move_on_after(_DISTRUST_SECONDS)
        elif self._bundle.has_task_of(self._trust.charter):
            self.node = await asyncio.to_thread(self._make_node, view.run, self._trust)
            self.node.view.run = view.run

    def _move_on_after(self, seconds: float) -> None:
        """Moves on to the next relay after these seconds, unless a good view comes first."""
        self._move_on_at = min(self._move_on_at, time.monotonic() + seconds)

    def _follow(self, node: Node, view: pb.View) -> None:
        """Gives the node a new view, and decides whether to stay at this relay."""
        old = node.view
        if not node.receive_view(view):
            self._move_on_after(_DISTRUST_SECONDS)
            return
        if old.ended and not node.view.ended:
            raise RunReplacedError(f"run {old.run} has been given more rounds.")
        self._move_on_at = time.monotonic() + _IDLE_SECONDS if view.paused else math.inf
        self.has_aggregated |= node.view.aggregates and bool(node.view.neighbours)
        self._log_changes(old, node.view)

    def _log_changes(self, old: pb.View, new: pb.View) -> None:
        if new.notice and new.notice != old.notice and old.incarnation:
            log.warning("%s is out of the fleet for now: %s", self._name, printable(new.notice))
        # Until the coordinator has this node's first report, it is among those who are awaited.
        awaited = new.paused.rpartition(" for ")[2].rstrip(".").replace(",", "").split()
        if new.paused and new.paused != old.paused and self._name not in awaited:
            log.info("the fleet is paused: %s", printable(new.paused))
        before, now = ({entry.name for entry in each.neighbours} for each in (old, new))
        if new.incarnation and not new.ended and (now != before or not old.incarnation):
            names = ", ".join(map(printable, sorted(now)))
            log.info("%s has the neighbours %s", self._name, names or "(none)")

    def _urgent_report(self) -> pb.Report | None:
        """A report, if the node has news that must not wait for the next beat."""
        if self.node is None or (news := self.node.news()) == self._news:
            return None
        self._news = news
        return self.node.report(time.monotonic())

    def _send(self, report: pb.Report | None) -> None:
        if report:
            self._last_report, self._reported_at = report, time.monotonic()
            self.uplink.send(pb.NodeFrame(report=report))
        self.uplink.wake()
