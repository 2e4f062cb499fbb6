"""What the admin does to a live fleet: apply a plan, stop the run, and appoint a coordinator."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy

from beer_flwr.errors import BeerError, ConfigError, PayloadError, RefusedError, suggestion
from beer_flwr.fleet.bundle import APPLIED_PLAN_FILE, LINEAGE_FILE, PLAN_FILE
from beer_flwr.fleet.certificates import public_key
from beer_flwr.fleet.plan import inherit_trainings, keyless_warning
from beer_flwr.fleet.plan_files import plan_json
from beer_flwr.fleet.storage import write_atomically
from beer_flwr.net.admin.admin import Admin, UnreachableError
from beer_flwr.protocol.charter import open_plan, sign_plan
from beer_flwr.protocol.identity import Identity, coordinator_of
from beer_flwr.protocol.plans import LIVE_KEYS, is_under_way, outdated_bundle
from beer_flwr.text import assignments, some
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe

_POLL_SECONDS = 0.2
_AGREEING_SECONDS = 10


class Steering:
    def __init__(self, admin: Admin, say: Callable[[str], None]) -> None:
        admin.bundle.require_signed_plans()
        self._admin, self._bundle, self._say = admin, admin.bundle, say
        self._signer = admin.bundle.authority_keys().signer
        self._lineage = admin.bundle.lineage()

    async def apply(
        self, *, replace_run: bool = False, replace_plan: bool = False, dry_run: bool = False
    ) -> list[str]:
        """Gives the fleet the plan that `beer init` wrote last. Returns what that changes."""
        admin, before = self._admin, await self._admin.status(with_plan=True)
        plan, live = copy(admin.plan), self._open_plan(before)
        if not plan.has_log_keys:  # Release 0.3.0 wrote it, and no revision is signed twice.
            plan.has_log_keys, plan.revision = True, plan.revision + 1
        if warning := keyless_warning(plan):
            self._say(warning)
        if replace_plan and plan != live:
            plan.revision = max(plan.revision, live.revision + 1)
            if plan.run == live.run:
                inherit_trainings(plan, live)
        changes = await self._send(plan, replace_run=replace_run or dry_run, dry_run=True)
        if not changes:
            if not dry_run:
                await self._send(plan)  # a relay that has it only from its bundle may still drop it
            self._say("The fleet has this plan already. Run `beer init` to change it.")
            return []
        self._keep_revocations(live)
        if not (replace_plan or self._bundle.knows(live)):
            raise ConfigError(outdated_bundle(live, plan))
        replaces = plan.run != before.run and is_under_way(before)
        steps = [f"stop run {before.run}, with one model on every device"] * replaces + changes
        self._say("\n  ".join([f"Plan {plan.revision} will:", *steps]))
        if dry_run:
            if replaces and not replace_run:
                self._say(f"Run {before.run} has not ended, so that takes --replace-run.")
            return changes
        self._lineage.add(live)
        self._keep(plan)
        if replaces and _can_finish(before):
            await self.stop()
        elif replaces:
            self._say(f"No device can finish run {before.run} now. Each keeps its checkpoint.")
        await self._send(admin.plan, replace_run=replace_run)
        self._say("Applied.")
        await self._tell_schedule(before)
        return changes

    async def stop(self) -> None:
        """Returns once every member has saved the final model."""
        status = await self._admin.status()
        if not status.HasField("recipe"):
            raise BeerError(
                f"run {status.run} has not begun, so there is nothing to stop. "
                "`beer status` shows what it is waiting for."
            )
        run, told = status.run, ""
        if status.ended:
            self._say(f"Run {run} has ended already, after round {status.recipe.rounds:,}.")
            return

        def change(plan: pb.Plan, revision: int) -> None:
            plan.stop |= plan.run == run

        if not status.stop:
            await self._amend(change)
        while not (status := await self._admin.status()).ended and status.run == run:
            news = f"Stopping after round {status.recipe.rounds:,}." * (not status.change_due)
            if not _can_finish(status):
                news = (
                    "No device of the run is connected. It will stop once devices are back, "
                    "even if you end this command with Ctrl-C."
                )
            if news and news != told:
                self._say(told := news)
            await asyncio.sleep(_POLL_SECONDS)
        self._say(f"Run {run} has ended after round {status.recipe.rounds:,}.")

    async def promote(self, relay: str) -> None:
        names = [each.name for each in self._admin.plan.relays]
        if relay not in names:
            raise ConfigError(f"the fleet has no relay {relay!r}. {suggestion(relay, names)}")

        def change(plan: pb.Plan, revision: int) -> None:
            if all(each.name != relay for each in plan.relays):
                raise ConfigError(f"the fleet does not know {relay} yet. Run `beer apply` first.")
            plan.coordinator, plan.term = relay, revision

        status = await self._admin.status()
        if status.coordinator != relay:
            await self._amend(change, f"Start {relay} first, or promote a relay that is up.")
            self._say(f"{relay} is the coordinator now. Training goes on from the furthest model.")
        elif relay in status.relays:
            self._say(f"{relay} is the coordinator already.")
        else:
            raise UnreachableError(
                f"{relay} is the coordinator already, but it is down. "
                f"Start it again, or promote a relay that is up: {some(status.relays)}."
            )

    async def _amend(self, change: Callable[[pb.Plan, int], None], advice: str = "") -> None:
        """Changes the fleet's plan alone. What `beer init` has written since waits as before."""
        admin = self._admin
        live = self._open_plan(await admin.status(with_plan=True))
        if live.revision >= admin.plan.revision and live != admin.plan:
            raise ConfigError(outdated_bundle(live, admin.plan))
        self._keep_revocations(live)
        knows, live = (
            self._bundle.knows(live),
            max(live, self._bundle.applied_plan(), key=lambda plan: plan.revision),
        )
        waiting, revision = copy(admin.plan), admin.plan.revision + 1
        waiting.revision, live.revision = revision + (waiting != live), revision
        for plan in (live, waiting):
            plan.has_log_keys = True
            change(plan, revision)
        await self._send(live, dry_run=True, advice=advice)  # a failure must not change the bundle
        if knows:  # else this copy could go on to undo what another has changed
            self._lineage.add(live)
        self._keep(waiting)
        await self._send(live, advice=advice)

    def _keep(self, plan: pb.Plan) -> None:
        """As the bundle's newest, before it is sent: no revision may ever be signed twice."""
        self._lineage.add(plan)
        write_atomically(self._bundle.path / LINEAGE_FILE, self._lineage.json())
        self._write(PLAN_FILE, plan)
        self._admin.plan = plan

    def _open_plan(self, status: pb.StatusResponse) -> pb.Plan:
        try:
            return open_plan(status.plan, public_key(self._bundle.authority))
        except PayloadError as error:
            raise RefusedError(f"{status.relays[0]} has sent {error}.") from None

    def _keep_revocations(self, live: pb.Plan) -> None:
        """Not even `--replace-plan` restores a key that another copy of the bundle has revoked."""
        applied = self._bundle.applied_plan()
        revoked = [
            Identity(holder, None).name
            for holder, key in sorted(self._admin.plan.roster.items())
            if key == applied.roster.get(holder) != live.roster.get(holder)
        ]
        if revoked and live.revision >= applied.revision:
            raise ConfigError(
                f"the fleet has revoked the key of {some(revoked)}, and this admin bundle would "
                "restore it. Use the copy of the admin bundle that changed the fleet last. If that "
                "is lost, take them out of the fleet file, or run `beer init` with --renew."
            )

    async def _send(
        self, plan: pb.Plan, *, replace_run: bool = False, dry_run: bool = False, advice: str = ""
    ) -> list[str]:
        """`advice` is what to tell the admin if the plan's coordinator cannot be reached."""
        if dry_run:  # with a signature, a relay could enact a plan that was only asked about
            signed = pb.SignedPlan(plan=plan.SerializeToString())
        else:
            signed = sign_plan(plan, self._signer)
        coordinator = coordinator_of(plan)
        request = pb.ApplyRequest(plan=signed, replace_run=replace_run, dry_run=dry_run)
        try:
            changes = await self._admin.apply(request, coordinator)
        except UnreachableError as error:
            advice = advice or (
                f"Only the coordinator, {coordinator}, can change or stop a run. "
                "If it is lost, appoint another relay with `beer promote`."
            )
            raise UnreachableError(f"{error}\n{advice}" if plan.relays[1:] else error) from None
        if not dry_run:
            self._write(APPLIED_PLAN_FILE, plan)
        return changes

    async def _tell_schedule(self, before: pb.StatusResponse) -> None:
        deadline = time.monotonic() + _AGREEING_SECONDS
        with suppress(UnreachableError):
            while (status := await self._admin.status()).change_due and _can_finish(status):
                if time.monotonic() > deadline:
                    break
                await asyncio.sleep(_POLL_SECONDS)
            if status.change_due:
                self._say("The schedule changes once the devices have agreed on a round.")
            elif (
                status.run == before.run and status.recipe.phases and status.recipe != before.recipe
            ):
                recipe = decode_recipe(status.recipe)
                settings = assignments({key: recipe.settings()[key] for key in LIVE_KEYS})
                changed = status.recipe.phases[-1] not in before.recipe.phases
                after = recipe.phases[-1].after
                since = f"From round {after + 1:,} on" if changed and after else "Now"
                self._say(f"{since}, the run has {settings}.")

    def _write(self, name: str, plan: pb.Plan) -> None:
        write_atomically(self._bundle.path / name, plan_json(plan))


def _can_finish(status: pb.StatusResponse) -> bool:
    return any(node.member and node.relay for node in status.nodes)
