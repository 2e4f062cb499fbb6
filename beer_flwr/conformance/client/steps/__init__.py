"""The steps of the client cases. Those here are whole passages, made of the others."""

from beer_flwr.conformance.client.steps.parcels import ParcelSteps
from beer_flwr.conformance.client.steps.stream import SILENCE
from beer_flwr.conformance.client.steps.views import ViewSteps
from beer_flwr.conformance.script import show


class ClientScript(ViewSteps, ParcelSteps):
    async def do_start(self, *names: str, silence: float = SILENCE) -> None:
        """The subject seeds a fleet with these neighbours, and publishes round 1."""
        await self.do_accept(silence)
        self.do_admit(*names, seed=True)
        await self.do_open(*names)
        await self.do_train(1)

    async def do_open(self, *names: str) -> None:
        """Offers and snapshots, at the subject's round."""
        for name in names:
            neighbour = self.neighbours[name]
            if neighbour.subject_offer is None:
                await self.do_expect(name, "sync", offer=str(self.mirror.round))
            if neighbour.offer is None:
                self.do_offer(name, need="snapshot")
            else:
                self.do_sync(name, need="snapshot")
            await self.do_expect(name, "snapshot")
            self.do_snapshot(name)

    async def do_train(self, to: int) -> None:
        """Until the subject has published round `to`. It then waits for its neighbours'."""
        mirror = self.mirror
        while (round_ := mirror.round) < to:
            self._supply(round_)
            await self.until(
                lambda: mirror.round > round_,
                f"delta {round_ + 1}",
                lambda: f"no delta. Its last report: {show(self._stream.report)}",
            )

    async def do_finish(self) -> None:
        last = self.mirror.last_round
        await self.do_train(last - 1)
        self._supply(last - 1)
        await self.do_expect_report(activity="FINISHED", round=str(last))

    def _supply(self, round_: int) -> None:
        for name, neighbour in self.neighbours.items():
            if neighbour.supplied is not None and neighbour.supplied < round_:
                self.do_delta(name)
