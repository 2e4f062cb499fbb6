"""Steps that change the client's place in the fleet."""

from beer_flwr.conformance.client.steps.stream import StreamSteps
from beer_flwr.conformance.client.watch import N
from beer_flwr.conformance.script import require, show
from beer_flwr.wire import beer_pb2 as pb


class ViewSteps(StreamSteps[N]):
    earlier_secrets: set[bytes]  # that the subject had granted before the last view

    def do_admit(self, *names: str, seed: bool = False, rounds: int | None = None) -> None:
        """A new incarnation, with new links to these neighbours, and perhaps other `rounds`."""
        report = self._stream.report or pb.Report()
        closed = report.round > self.recipe.rounds
        self._drop_round()
        self.view.version += 1
        self.view.incarnation, self.view.seed = self.view.version, seed
        self.view.reopens = bool(seed and rounds and closed)
        self.recipe.rounds = rounds or self.recipe.rounds
        self.view.recipe.CopyFrom(self.recipe)
        if seed:
            self.mirror.take_up()
        self.do_links(*names)

    def do_links(self, *names: str) -> None:
        """Keeps or opens the links to these neighbours, and closes the others."""
        self._close(*self.neighbours.keys() - set(names))
        for name in names:
            if name not in self.neighbours:
                self.view.version += 1
                link, process = self.view.version, self.processes[name]
                self.neighbours[name] = self.neighbour_type(name, link, self.mirror, process)
                self.readers[link] = [process]
        self._new_era()

    def _new_era(self) -> None:
        self.view.version += 1
        self.view.era = self.view.version
        self.readers[self.view.era] = [n.process for n in self.neighbours.values()]
        # Backwards, since sums go by name and not by the view's order.
        self.view.ClearField("neighbours")
        self.view.neighbours.extend(n.entry for _, n in sorted(self.neighbours.items())[::-1])
        self._send_view()

    def do_reopen(self, name: str) -> None:
        names = sorted(self.neighbours)
        self._close(name)
        self.do_links(*names)

    def do_evict(self) -> None:
        self._drop_round()
        self.view.incarnation, self.view.seed = 0, False
        self._send_view()

    def do_new_epoch(self, *names: str) -> None:
        """With a lower version and the same incarnation, so that only the epoch tells."""
        self._drop_round()
        self.view.epoch = self.view.version = 1000
        self.view.seed = False
        self.do_links(*names)

    def do_old_epoch(self, *names: str) -> None:
        """The first epoch again, which admits the subject anew and so is still alive."""
        self.view.epoch, self.view.version = 5000, 9000
        self.do_admit(*names)

    def do_stale_view(self, epoch: int | None = None) -> None:
        """One that would evict the subject."""
        version = self.view.version - 1 if epoch is None else self.view.version + 10_000
        view = pb.View(run=self.view.run, revision=self.view.revision, epoch=epoch or 5000)
        view.version = version
        self._send(pb.RelayFrame(view=view))

    def do_view(
        self,
        paused: bool | None = None,
        ended: bool = False,
        checkpoint_rounds: int | None = None,
    ) -> None:
        """Changes these fields. Without a stream, the next one brings them."""
        if paused is not None:
            self.view.paused = "the conformance case says so" * paused
        self.view.ended = ended
        self.view.checkpoint_rounds = checkpoint_rounds or self.view.checkpoint_rounds
        if self.call:
            self._send_view()

    async def do_reschedule(
        self, rounds: int, scale: float | None = None, horizon: int = 0
    ) -> None:
        """As a coordinator does: a pause, its acknowledgement, and then the new recipe."""
        self.do_view(paused=True)
        await self.do_expect_report(version=str(self.view.version))
        assert self._stream.report
        after, expected = self._stream.report.round + 1, f"a Report of round {self.mirror.round}"
        require(after == self.mirror.round + 1, "N17", expected, self._stream.report)
        phases = self.mirror.phases
        if scale is not None:
            phases.append(pb.Phase(after=after, scale=scale, horizon=horizon))
        self.recipe.phases.extend(phases[len(self.recipe.phases) :])
        self.recipe.rounds = rounds
        self.view.recipe.CopyFrom(self.recipe)
        self.do_view(paused=False)

    def do_resync(self, name: str) -> None:
        self.neighbours[name].inbox.clear()
        self._send(pb.RelayFrame(resync=pb.Resync(links=[self.neighbours[name].link])))

    def do_power_cut(self) -> None:
        self._stream.close()
        self.call = None
        self.subject.kill()
        self.forget_process()
        self._drop_round()
        self.view.incarnation, self.view.seed = 0, False
        self.mirror.restore(0)

    async def do_expect_restored(self, round: int) -> None:
        await self.do_expect_report(has_round="false", round=str(round), checkpoint=str(round))
        self.mirror.restore(round)

    async def do_expect_fresh_start(self) -> None:
        """The command exits, or calls again as a new process would."""
        self.may_exit = True
        self.forget_process()
        await self.until(
            lambda: self.calls or self.subject.status is not None, "an exit, or a new session"
        )
        if self.calls:
            self.view = pb.View(run=self.view.run, epoch=1, version=1, checkpoint_rounds=1000)
            self.view.revision = self.plan.revision
            await self.do_accept()
            await self.do_expect_report(round="0")

    async def do_expect_seconds(self) -> None:
        call = self._stream
        await self.until(
            lambda: call.report and call.report.HasField("seconds") and call.report.seconds >= 0,
            "a Report with `seconds`",
            lambda: call.report,
        )

    async def do_expect_complaint(self, name: str, violation: bool = True) -> None:
        call, wanted = self._stream, (self.neighbours[name].link, violation)
        await self.until(
            lambda: (
                call.report and wanted in [(c.link, c.violation) for c in call.report.complaints]
            ),
            f"a Report with a Complaint of link {wanted[0]} and violation={show(violation)}",
            lambda: call.report,
        )

    def _send_view(self) -> None:
        self.view.version += 1
        self.earlier_secrets = {*self.secrets.values()}
        for name in self.processes.keys() - self.neighbours.keys():
            self.processes[name].owes_grant = True  # Q5 lets the subject forget its key.
        self._show_view()

    def _close(self, *names: str) -> None:
        self.closed_links |= {self.neighbours.pop(name).link for name in names}

    def _drop_round(self) -> None:
        self._close(*self.neighbours)
        self.view.ClearField("neighbours")
        self.published.clear()
        self.mirror.has_round = False
