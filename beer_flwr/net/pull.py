"""Fetching the fleet's model into a folder: from connected nodes, or else from the relays."""

import asyncio
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from safetensors.numpy import load_file

from beer_flwr.core.kernels import is_finite
from beer_flwr.errors import BeerError, ConfigError, PayloadError, UnreachableError, suggestion
from beer_flwr.fleet.certificates import public_key
from beer_flwr.net.admin import Admin
from beer_flwr.protocol.charter import open_plan
from beer_flwr.protocol.handover import STORED, UNDER_WAY
from beer_flwr.report.averages import mean_model
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.text import are, some
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import last_round, printable
from beer_flwr.wire.deposits import lacks_its_base, model_file

_POLL_SECONDS = 0.2


async def pull_models(
    admin: Admin,
    folder: RunFolder,
    names: Sequence[str],
    say: Callable[[str], None],
    *,
    best: bool = False,
) -> None:
    """Those of `names`, or else the fleet's. After a failure the folder holds no model."""
    pull = _Pull(admin, folder, say, await admin.status(with_plan=True), best)
    try:
        await (pull.from_named(names) if names else pull.from_the_fleet())
    except BaseException:
        pull.discard()
        raise


def _newest_plan(admin: Admin, status: pb.StatusResponse) -> pb.Plan:
    """The one that this bundle has applied, unless the relay shows a later one that is signed."""
    plans = [admin.bundle.applied_plan()]
    with suppress(PayloadError):
        plans.insert(0, open_plan(status.plan, public_key(admin.bundle.authority)))
    return max(plans, key=lambda plan: plan.revision)


class _Pull:
    def __init__(
        self,
        admin: Admin,
        folder: RunFolder,
        say: Callable[[str], None],
        status: pb.StatusResponse,
        best: bool,
    ) -> None:
        self._admin, self._folder, self._say, self._best = admin, folder, say, best
        self._plan = _newest_plan(admin, status)
        self._believe(status)
        if best and not status.best.round:
            raise BeerError(
                "the fleet has no best model: "
                + (
                    "no metric ranks the models. Name one in fleet.best-by."
                    if status.evaluation.round
                    else "no node has reported an evaluation yet."
                )
            )

    async def from_named(self, names: Sequence[str]) -> None:
        nodes = {node.name: node for node in self._status.nodes}
        for name in set(names) - nodes.keys():
            raise ConfigError(f"there is no node {name!r}. {suggestion(name, nodes)}")
        await self._from_nodes([nodes[name] for name in dict.fromkeys(names)], named=True)

    async def from_the_fleet(self) -> None:
        await self._await_deposit()
        holders = [node for node in self._status.nodes if self._holds_it(node)]
        if self._status.handover.state == STORED:  # the others are about to exit
            holders = [node for node in holders if node.report.stays]
        if holders and not (self._status.recipe.mesh or self._status.ended):
            self._require_most_members(holders)
        if holders:
            try:
                await self._from_nodes(holders, named=False)
                return
            except UnreachableError as error:
                self.discard()
                if not await self._has_deposit_now():
                    raise UnreachableError(f"{error}\nNothing was saved. Try again.") from None
        await self._from_deposit()

    def discard(self) -> None:
        shutil.rmtree(self._folder.path / "nodes", ignore_errors=True)

    def _believe(self, status: pb.StatusResponse) -> None:
        """Takes a relay's word only for a run and an end that the admin has signed."""
        plan, rounds = self._plan, status.recipe.rounds
        early = status.ended and rounds < plan.training.rounds and not plan.stop
        if status.run != plan.run or early:
            has = (
                f"has ended it after round {rounds:,}"
                if status.run == plan.run
                else f"is in run {printable(status.run)}"
            )
            raise BeerError(
                f"the fleet's run is {plan.run}, of {plan.training.rounds:,} rounds, but "
                f"{printable(status.relays[0])} {has}. It may have come back from an old copy of "
                "its state. Run `beer apply`, and pull again."
            )
        self._status = status

    @property
    def _last_round(self) -> int:
        return last_round(self._status.recipe)

    @property
    def _kept_round(self) -> int:
        """0 for the nodes' present model."""
        best = self._status.best.round * self._best
        return 0 if self._status.ended and best == self._last_round else best

    def _holds_it(self, node: pb.NodeStatus) -> bool:
        report = node.report
        if not node.relay:
            return False
        if self._kept_round:
            return any(each.round == self._kept_round for each in report.kept)
        if self._status.ended:
            return report.final or (report.round >= self._last_round and not report.deposits)
        return node.member and report.has_round

    def _require_most_members(self, holders: list[pb.NodeStatus]) -> None:
        """A relay may have died a moment ago."""
        away = [node.name for node in self._status.nodes if node.member and not node.relay]
        if len(away) >= len(holders):
            raise UnreachableError(
                f"{some(away)} {are(len(away))} not connected, so the mean would be another model. "
                "Try again, or name the nodes to take with --node."
            )
        for name in away:
            self._say(f"{name}: left out: it is not connected.")

    async def _await_deposit(self) -> None:
        told = False
        while (status := self._status).handover.state == UNDER_WAY:
            if status.coordinator not in status.relays:
                return
            if not told:
                told = True
                self._say(f"Waiting for {printable(status.handover.node)} to leave the model.")
            await asyncio.sleep(_POLL_SECONDS)
            self._believe(await self._admin.status())

    async def _has_deposit_now(self) -> bool:
        """The run may have ended meanwhile, and its devices have exited."""
        try:
            self._believe(await self._admin.status())
            await self._await_deposit()
        except UnreachableError:
            return False
        return self._status.handover.state == STORED

    async def _from_nodes(self, nodes: list[pb.NodeStatus], *, named: bool) -> None:
        """On the mesh all hold the same model, so the first that answers is enough."""
        one = self._status.recipe.mesh and not named
        if one:
            nodes.sort(key=lambda node: (node.report.health.aside, node.report.health.slow))
        pulled: list[str] = []
        shapes, failure = None, "no node has sent a usable model."
        for node in nodes:
            try:
                round_, tensors = await self._admin.pull(node, self._status, self._kept_round)
                if self._status.ended and not (
                    named or self._kept_round or round_ >= self._last_round
                ):
                    raise PayloadError(f"the model of round {round_:,}, which is not the final one")
                # A mask holds infinities, but then it does on every node.
                own = {key: (array.shape, is_finite(array)) for key, array in tensors.items()}
                if own != (shapes or own) or any(np.isnan(a).any() for a in tensors.values()):
                    raise PayloadError("tensors that differ from the others', or are not finite")
            except (PayloadError, UnreachableError) as error:
                unusable = isinstance(error, PayloadError)
                why = f"it sent no usable model ({error})." if unusable else str(error)
                failure = f"the model of {node.name} did not arrive: {why}"
                if named or not (one or unusable):  # the mean of the rest is another model
                    raise UnreachableError(failure) from None
                self._say(f"{node.name}: left out: {why}")
                continue
            shapes = own
            self._folder.write_model(tensors, node.name)
            pulled.append(node.name)
            self._say(f"{node.name}: round {round_}")
            if one:
                self._folder.write_model(tensors)
                self._say(f"{self._title} is {self._folder.model_path()}.")
                return
        if not pulled:
            raise UnreachableError(failure)
        mean, spread = mean_model(load_file(self._folder.model_path(name)) for name in pulled)
        self._folder.write_model(mean)
        path = self._folder.model_path()
        self._say(f"The mean of {len(pulled)} is {path} (disagreement {spread:.1e}).")

    async def _from_deposit(self) -> None:
        status, wanted = self._status, "best" if self._best else "fleet's"
        if not status.ended and not self._best:
            raise UnreachableError(
                "no connected node holds the fleet's model. `beer status` shows what the fleet is "
                "waiting for."
            )
        try:
            name, tensors = await self._admin.collect(status, self._kept_round or self._last_round)
        except UnreachableError as error:
            raise UnreachableError(
                f"no connected node holds the {wanted} model, and no relay gave it:\n{error}\n"
                "Start a device that trained it again, with its state folder: `beer client "
                "--stay`, or its `join` script. Then pull again."
            ) from None
        self._folder.write_model(model_file(tensors))
        self._say(f"{self._title} is {self._folder.model_path()}, as {printable(name)} left it.")
        if lacks_its_base(tensors):
            self._say(
                "It has no frozen tensors, since they are large: load it over the base model. "
                "Each device has the whole in its own model.safetensors."
            )

    @property
    def _title(self) -> str:
        status, metric = self._status, self._status.best_by
        if self._best:
            score = f"{printable(metric)} {status.best.metrics[metric]:.4g}"
            return f"The best model, of round {status.best.round:,} with {score},"
        return "The final model" if status.ended else "The fleet's model"
