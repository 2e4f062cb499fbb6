"""Steps that change the client's place in the fleet."""

from abc import abstractmethod
from dataclasses import replace

from beer_flwr.conformance.client.steps.stream import StreamSteps
from beer_flwr.conformance.client.watch import Call, N
from beer_flwr.conformance.script import fill, require_equal, show
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe, encode_recipe


class ViewSteps(StreamSteps[N]):
    def do_view(self, **fields: str) -> None:
        """Changes these fields of the view. Without a stream, the next one brings them."""
        fill(self.view, fields)
        self.view.version += 1
        self.earlier_secrets = {*self.secrets.values()}  # that it had granted before this view
        for name in self.processes.keys() - self.neighbours.keys():
            self.processes[name].owes_grant = True  # Q5 lets the subject forget its key.
        self._send_view()

    def do_tell(self, **fields: str) -> None:
        """Changes the recipe that the subject will be told, but not that of its mirror."""
        fill(self.recipe, fields)

    def do_admit(self, *names: str, seed: bool = False) -> None:
        """Starts a new incarnation, with new links to these neighbours."""
        self._end_incarnation()
        self.view.incarnation, self.view.seed = self._draw(), seed
        self.view.recipe.CopyFrom(self.recipe)
        self.do_links(*names)

    def do_links(self, *names: str) -> None:
        """Keeps or opens the links to these neighbours, and closes the others."""
        self.neighbours = {
            name: self.neighbours.get(name) or self._new_neighbour(name, self._draw())
            for name in sorted(names)
        }
        self.readers |= {n.link: n.process for n in self.neighbours.values()}
        # They are listed backwards, since sums go by name and not by the view's order.
        self.view.ClearField("neighbours")
        self.view.neighbours.extend(n.entry for n in reversed(self.neighbours.values()))
        self.do_view()

    def do_reopen(self, name: str) -> None:
        """Replaces the link to this neighbour by a new one."""
        self.neighbours.pop(name)
        self.do_links(name, *self.neighbours)

    def do_evict(self) -> None:
        self._end_incarnation()
        self.do_view()

    def do_stale_view(self, epoch: int = 0) -> None:
        """Sends a view that would evict the subject: an older one, or one of an `epoch` it left."""
        view = pb.View(run=self.view.run, revision=self.view.revision, epoch=epoch or 5000)
        view.version = self.view.version + (10_000 if epoch else -1)
        self.call.send(view=view)

    def do_new_epoch(self, name: str) -> None:
        """Begins an epoch with a lower version and the same incarnation, so that only it tells."""
        incarnation = self.view.incarnation
        self._end_incarnation()
        self.view.epoch, self.view.version, self.view.incarnation = 1000, 1000, incarnation
        self.do_links(name)

    def do_old_epoch(self, name: str) -> None:
        """The first epoch admits the subject anew, and so shows that it is still alive."""
        self.view.epoch, self.view.version = 5000, 9000
        self.do_admit(name)

    async def do_reschedule(self, rounds: int, scale: float = 0, horizon: int = 0) -> None:
        """Changes the schedule as a coordinator does, in a pause that the subject acknowledges."""
        self.do_view(paused="the recipe changes")
        await self.do_expect_report(version=self.view.version)
        require_equal(self.call.report.round, self.mirror.round, "N17", "a Report of round")
        recipe = self.mirror.recipe
        self.recipe = encode_recipe(replace(recipe, rounds=rounds, phases=recipe.schedule))
        if scale:
            self.recipe.phases.add(after=self.mirror.round + 1, scale=scale, horizon=horizon)
        self.mirror.recipe = decode_recipe(self.recipe)
        self.view.recipe.CopyFrom(self.recipe)
        self._resume()

    def do_resync(self, neighbour: N) -> None:
        neighbour.inbox.clear()
        self.call.send(resync=pb.Resync(links=[neighbour.link]))

    def do_power_cut(self) -> None:
        self.call.close()
        self.call = Call(None)
        self.subject.kill()
        self.forget_process()
        self._end_incarnation()

    async def do_expect_fresh_start(self) -> None:
        """The command exits, or calls again as a new process would."""
        self.may_exit = True
        self.forget_process()
        await self.until(
            lambda: self.calls or self.subject.status is not None, "an exit, or a new session"
        )
        if self.calls:
            self.view = pb.View(run=self.plan.run, revision=self.plan.revision, epoch=1, version=1)
            await self.do_accept()
            await self.do_expect_report(round=0)

    async def do_expect_complaint(self, neighbour: N, violation: bool = True) -> None:
        await self.until_reported(
            lambda report: any(
                (c.link, c.violation) == (neighbour.link, violation) for c in report.complaints
            ),
            f"a Report with a Complaint of link {neighbour.link} and violation={show(violation)}",
        )

    @abstractmethod
    def _new_neighbour(self, name: str, link: int) -> N:
        """The far end of a new link."""

    def _resume(self) -> None:
        """Ends the pause in which the recipe has changed."""
        self.do_view(paused="")

    def _draw(self) -> int:
        """A new number. Versions, incarnations, links and a graph's eras share one counter."""
        self.view.version += 1
        return self.view.version

    def _end_incarnation(self) -> None:
        self.neighbours, self.view.incarnation, self.view.seed = {}, 0, False
        self.view.ClearField("neighbours")
