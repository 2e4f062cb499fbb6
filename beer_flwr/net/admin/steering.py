"""What the admin does to a live fleet: apply a plan, stop the run, and appoint a coordinator."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from copy import copy

from beer_flwr.errors import BeerError, ConfigError, UnreachableError, suggestion
from beer_flwr.fleet.bundle import APPLIED_PLAN_FILE, LINEAGE_FILE, PLAN_FILE
from beer_flwr.fleet.plan import inherit_trainings, keyless_warning
from beer_flwr.fleet.plan_files import lineage_json, plan_json
from beer_flwr.fleet.storage import write_atomically
from beer_flwr.net.admin.admin import Admin
from beer_flwr.protocol.charter import sign_plan
from beer_flwr.protocol.identity import Identity, coordinator_of
from beer_flwr.protocol.plans import LIVE_KEYS, is_under_way, outdated_bundle
from beer_flwr.text import assignments, some
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe

_POLL_SECONDS = 0.2
_AGREEING_POLLS = 50


class Steering:
    """Signs and sends plans, keeps the admin bundle up to date, and tells `say` what happens."""

    def __init__(self, admin: Admin, say: Callable[[str], None]) -> None:
        admin.bundle.require_signed_plans()
        self._admin, self._bundle, self._say = admin, admin.bundle, say
        self._signer = admin.bundle.authority_keys().signer

    async def apply(
        self, *, replace_run: bool = False, replace_plan: bool = False, dry_run: bool = False
    ) -> list[str]:
        """Gives the fleet the plan that `beer init` wrote last. Returns what that changes."""
        before = await self._admin.status(with_plan=True)
        plan, live = copy(self._admin.plan), self._admin.live_plan(before)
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
        self._keep(plan, live)
        if replaces and _can_finish(before):
            await self.stop()
        elif replaces:
            self._say(f"No device can finish run {before.run} now. Each keeps its checkpoint.")
        await self._send(self._admin.plan, replace_run=replace_run)  # A stop has renumbered it.
        self._say("Applied.")
        with suppress(UnreachableError):
            await self._tell_schedule(before)
        return changes

    async def stop(self) -> None:
        """Ends the run after its next round, and waits until the members have saved the model."""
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
        """Makes that relay the coordinator."""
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
            self._say(f"{relay} is the coordinator now. Training goes on where it was.")
        elif relay in status.relays:
            self._say(f"{relay} is the coordinator already.")
        else:
            raise UnreachableError(
                f"{relay} is the coordinator already, but it is down. "
                f"Start it again, or promote a relay that is up: {some(status.relays)}."
            )

    async def _amend(self, change: Callable[[pb.Plan, int], None], advice: str = "") -> None:
        """Applies one change to the fleet's plan, and to any that waits in the bundle.

        `change` gets a plan and the new revision. The waiting plan's own changes go on waiting.
        """
        written = self._admin.plan
        shown = self._admin.live_plan(await self._admin.status(with_plan=True))
        if shown.revision >= written.revision and shown != written:
            raise ConfigError(outdated_bundle(shown, written))
        self._keep_revocations(shown)
        is_ours = self._bundle.knows(shown)
        live = max(shown, self._bundle.applied_plan(), key=lambda plan: plan.revision)
        waiting, revision = copy(written), written.revision + 1
        waiting.revision, live.revision = revision + (waiting != live), revision
        for plan in (live, waiting):
            plan.has_log_keys = True
            change(plan, revision)
        await self._send(live, dry_run=True, advice=advice)  # A failure must not change the bundle.
        # If this copy claimed another's plan, it could go on to undo what that one has changed.
        self._keep(waiting, live if is_ours else waiting)
        await self._send(live, advice=advice)

    def _keep(self, plan: pb.Plan, ancestor: pb.Plan) -> None:
        """Stores a plan as the bundle's newest. That comes before sending it, so that no revision
        is ever signed twice."""
        lineage = lineage_json(self._bundle.lineage(), ancestor, plan)
        write_atomically(self._bundle.path / LINEAGE_FILE, lineage)
        write_atomically(self._bundle.path / PLAN_FILE, plan_json(plan))
        self._admin.plan = plan

    def _keep_revocations(self, live: pb.Plan) -> None:
        """Refuses to restore a key that another copy of the admin bundle has revoked."""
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
        """Returns the plan's changes. `advice` is for when its coordinator cannot be reached."""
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
            write_atomically(self._bundle.path / APPLIED_PLAN_FILE, plan_json(plan))
        return changes

    async def _tell_schedule(self, before: pb.StatusResponse) -> None:
        """Says from which round a changed schedule holds, if the devices soon agree on that."""
        for _ in range(_AGREEING_POLLS):
            if not ((status := await self._admin.status()).change_due and _can_finish(status)):
                break
            await asyncio.sleep(_POLL_SECONDS)
        if status.change_due:
            self._say("The schedule changes once the devices have agreed on a round.")
        elif status.run == before.run and status.recipe.phases and status.recipe != before.recipe:
            settings, phase = decode_recipe(status.recipe).settings(), status.recipe.phases[-1]
            is_new = phase.after and phase not in before.recipe.phases
            since = f"From round {phase.after + 1:,} on" if is_new else "Now"
            self._say(f"{since}, the run has {assignments({k: settings[k] for k in LIVE_KEYS})}.")


def _can_finish(status: pb.StatusResponse) -> bool:
    return any(node.member and node.relay for node in status.nodes)
