"""Fetching the fleet's model into a folder: from a connected node, or else from the relays."""

import asyncio
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Array, Role
from beer_flwr.errors import BeerError, ConfigError, PayloadError, UnreachableError, suggestion
from beer_flwr.fleet.relays import Target
from beer_flwr.fleet.saved_models import decode_tensors
from beer_flwr.fleet.storage import read_bytes
from beer_flwr.net.admin.admin import Admin
from beer_flwr.net.admin.replay import Replay
from beer_flwr.net.downloads import first_answer
from beer_flwr.protocol.results import holds, may_leave_results
from beer_flwr.report import standing
from beer_flwr.report.averages import mean_model
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.text import are, some
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_layout, last_round, printable
from beer_flwr.wire.model_files import ModelFile

_POLL_SECONDS = 0.2
_ATTEMPTS = 20  # The run may end, or find a better model, while this one is on its way.


async def pull_models(
    admin: Admin,
    folder: RunFolder,
    names: Sequence[str],
    say: Callable[[str], None],
    *,
    best: bool = False,
    base: Path | None = None,
) -> None:
    """Saves the models of the nodes in `names` and their mean, or else the fleet's model.

    `base` is the file of the model that the run started from. After a failure nothing is saved.
    """
    tensors = decode_tensors(read_bytes(base), f"--base: {base}") if base else {}
    pull = _Pull(admin, folder, say, await admin.status(with_plan=True), best, tensors)
    try:
        await (pull.from_named(names) if names else pull.from_the_fleet())
    except BaseException:
        pull.discard()
        raise


class _Pull:
    """One `beer pull`. It follows the fleet's status, since the wanted round may change."""

    def __init__(
        self,
        admin: Admin,
        folder: RunFolder,
        say: Callable[[str], None],
        status: pb.StatusResponse,
        best: bool,
        base: Mapping[str, Array],
    ) -> None:
        self._admin, self._folder, self._say = admin, folder, say
        self._best, self._base = best, base
        plans = admin.live_plan(status), admin.bundle.applied_plan()
        self._plan = max(plans, key=lambda plan: plan.revision)
        self._accept(status)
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
        if unknown := [name for name in names if name not in nodes]:
            raise ConfigError(f"there is no node {unknown[0]!r}. {suggestion(unknown[0], nodes)}")
        await self._from_nodes([nodes[name] for name in dict.fromkeys(names)], named=True)

    async def from_the_fleet(self) -> None:
        """Asks the connected members while that may yet succeed, and then the relays."""
        for _ in range(_ATTEMPTS):
            try:
                return await self._from_members()
            except UnreachableError as error:
                self.discard()
                failure, before = error, (self._status.ended, self._round)
            with suppress(UnreachableError):
                await self._refresh()
            if before == (self._status.ended, self._round):
                break
        try:
            await self._from_relays()
        except UnreachableError as error:
            raise UnreachableError(
                f"{failure}\n{error}\nNothing was saved. Try again while a device that has the "
                "model runs: `beer client --stay`, or its `join` script."
            ) from None

    def discard(self) -> None:
        shutil.rmtree(self._folder.path / "nodes", ignore_errors=True)

    def _accept(self, status: pb.StatusResponse) -> None:
        """Takes a relay's word only for a run and an end that the admin has signed."""
        plan, rounds = self._plan, status.recipe.rounds
        has_stopped = plan.stop and status.revision >= plan.revision
        early = status.ended and rounds < plan.training.rounds and not has_stopped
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
    def _round(self) -> int:
        """The round of the wanted model, or 0 for the newest."""
        final = last_round(self._status.recipe) if self._status.ended else 0
        return self._status.best.round if self._best else final

    async def _refresh(self) -> None:
        """Takes a new status, once the relays have the results that are on their way."""
        if (status := await self._admin.status(with_plan=True)).results.under_way:
            self._say("Waiting for a device to leave the model at the relays.")
        while status.results.under_way:
            await asyncio.sleep(_POLL_SECONDS)
            status = await self._admin.status(with_plan=True)
        self._accept(status)

    # From the devices

    async def _from_members(self) -> None:
        status, round_ = self._status, self._round
        strays = standing.strays(status)
        holders = [
            node
            for node in status.nodes
            if node.relay and may_leave_results(node.name, self._plan, status.recipe)
            if node.name not in strays
            if (holds(node.report, round_) if round_ else node.member and node.report.has_round)
        ]
        if not holders:
            raise UnreachableError("no connected node holds the model.")
        # A relay may have died a moment ago.
        away = [node.name for node in status.nodes if node.member and not node.relay]
        if not status.recipe.mesh and not (status.recipe.closes and round_ > status.recipe.rounds):
            if len(away) >= len(holders):
                raise UnreachableError(
                    f"{some(away)} {are(len(away))} not connected, so the mean would be another "
                    "model. To take only some nodes, name them with --node."
                )
            for name in away:
                self._say(f"{name}: left out: it is not connected.")
        await self._from_nodes(holders, named=False)

    async def _from_nodes(self, nodes: list[pb.NodeStatus], *, named: bool) -> None:
        """Saves these nodes' models and their mean. On the mesh, any one is the fleet's model."""
        one = self._status.recipe.mesh and not named
        nodes.sort(key=lambda node: one and (not node.aggregates, node.report.health.slow))
        asked = 0 if named and not self._best else self._round
        pulled: list[str] = []
        shapes, failure = None, "no node has sent a usable model."
        for node in nodes:
            try:
                round_, tensors = await self._admin.pull(node, self._status, asked)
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
            self._say(f"{node.name}: round {round_}")
            if one:
                self._save(tensors, [])
                return
            shapes = own
            self._folder.write_model(tensors, node.name)
            pulled.append(node.name)
        if not pulled:
            raise UnreachableError(failure)
        mean, spread = mean_model(load_file(self._folder.model_path(name)) for name in pulled)
        self._folder.write_model(mean)
        self._say(
            f"The mean of {len(pulled)} is {self._folder.model_path()} (disagreement {spread:.1e})."
        )

    # From the relays

    async def _from_relays(self) -> None:
        """Rebuilds the file from the run's result, or else takes the log's tensors."""
        try:
            head, file = await first_answer(self._admin.relays, self._result)
        except UnreachableError:
            if not self._status.recipe.mesh:
                raise
            return await self._from_the_log()
        base = {ref.name: self._base[k] for k, ref in file.references.items() if k in self._base}
        model = (await self._replay({**base, **self._base})).tensors if head.in_log else {}
        tensors = file.rebuild(model, self._base)
        layout = decode_layout(self._status.layout)
        trained = {each.name for each in layout.tensors if each.role is not Role.FROZEN}
        if any(ref.name in trained and key not in tensors for key, ref in file.references.items()):
            raise UnreachableError(
                f"the log gives another model than {head.name} has finished with."
            )
        return self._save(tensors, [*file.references])

    async def _from_the_log(self) -> None:
        replay = await self._replay(self._base)
        if self._status.ended and not (self._best or replay.is_final):
            raise UnreachableError("the log's leader has not ended the run there.")
        frozen = decode_layout(self._status.layout).select(Role.FROZEN)
        self._save(replay.tensors, [each.name for each in frozen])
        self._say(
            f"It is the log's round {replay.round:,}. No device was there to write the file, "
            "so its tensors are as the fleet trains them, without the task's export."
        )

    async def _result(self, relay: Target) -> tuple[pb.Export, ModelFile]:
        status = self._status
        if not status.ended:
            raise UnreachableError("the relays get the model's file only when the run has ended.")
        head, tensors = await self._admin.export(relay, pb.PullRequest(round=self._round), status)
        is_allowed = may_leave_results(head.name, self._plan, status.recipe)
        if not is_allowed or head.name in standing.strays(status) or (head.best and not self._best):
            raise PayloadError("a model that is not the run's result")
        return head, ModelFile(tensors)

    async def _replay(self, base: Mapping[str, Array]) -> Replay:
        return await first_answer(
            self._admin.relays,
            lambda relay: Replay(self._admin, relay, self._plan, self._status).up_to(
                self._round or None, base
            ),
        )

    def _save(self, tensors: Mapping[str, Array], expected: Sequence[str]) -> None:
        """Writes the fleet's model, and says what it is and which of `expected` it lacks."""
        status, metric = self._status, self._status.best_by
        title = "The final model" if status.ended else "The fleet's model"
        if self._best:
            score = f"{printable(metric)} {status.best.metrics[metric]:.4g}"
            title = f"The best model, of round {status.best.round:,} with {score},"
        self._folder.write_model(tensors)
        self._say(f"{title} is {self._folder.model_path()}.")
        if lacking := [printable(name) for name in expected if name not in tensors]:
            self._say(
                f"It lacks the frozen {some(lacking, 3)}, since the base model is large: load it "
                "over the base model, or name that model's file with --base."
            )
        if strays := standing.strays(status):
            self._say(f"Warning: {standing.STRAYS.format(some(strays))}")
