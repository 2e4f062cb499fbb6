"""The fleet's status, as a table or as JSON."""

import asyncio
import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column, Table

from beer_flwr.cli.common import console
from beer_flwr.core.step.settings import CHECK_THE_NODE
from beer_flwr.errors import RefusedError, UnreachableError
from beer_flwr.net.admin.admin import Admin
from beer_flwr.report import standing
from beer_flwr.report.health import Health
from beer_flwr.text import counted, size, some
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import decode_recipe, printable

_WATCH_SECONDS = 1
_MOST_REJECTIONS = 3
_MOST_ROWS = 100
_DEPOSIT_LINES = {
    "missing": "No relay has the final model. Start a device that finished, to leave it there.",
    "under way": "A device is leaving the final model at the relays.",
    "stored": "The relays have the final model, sealed, for `beer pull` and for absent devices.",
}
_TRAFFIC_LINE = (
    "Sent and received in training: {} by an ordinary member, {} by the busiest aggregator, and "
    "{} on average."
)
_LOWER_THE_RATE = "Start a new run with a lower lr."
_TROUBLES = {
    "slow": "Slow",
    "clipped": "Clipped, for updates far larger than the others'",
    "set_aside": "Set aside, for updates that stay large and erratic",
    "budget_spent": "No longer contributing, since their privacy budget is spent",
}


async def show_status(admin: Admin, *, as_json: bool, watch: bool) -> None:
    if as_json:
        print(json.dumps(await describe_fleet(admin), indent=None if watch else 2), flush=True)
        while watch:
            await asyncio.sleep(_WATCH_SECONDS)
            print(json.dumps(await describe_fleet(admin)), flush=True)
    elif not watch:
        console().print(_render(await describe_fleet(admin)))
    else:
        with Live(console=console(), auto_refresh=False) as live:
            while True:
                try:
                    live.update(_render(await describe_fleet(admin)), refresh=True)
                except UnreachableError as error:
                    live.update(str(error), refresh=True)
                await asyncio.sleep(_WATCH_SECONDS)


async def describe_fleet(admin: Admin) -> dict[str, Any]:
    """The fleet's status, as `beer status --json` prints it."""
    status, outdated = await admin.status(with_plan=True), False
    with suppress(RefusedError):  # The nodes' table is worth showing even without a sound plan.
        outdated = not admin.bundle.knows(admin.live_plan(status))
    unapplied = not outdated and admin.plan.revision > status.revision
    return _describe(status) | {
        "outdated_bundle": outdated,
        "unapplied_plan": unapplied,
        "unapplied_run": admin.plan.run if unapplied and admin.plan.run != status.run else None,
    }


def _describe(status: pb.StatusResponse) -> dict[str, Any]:
    started = status.HasField("recipe")
    clipped = standing.clipped(status)
    return {
        "run": status.run,
        "plan": status.revision,
        "state": standing.run_state(status),
        "reason": status.paused,
        "round": standing.fleet_round(status),
        "rounds": status.recipe.rounds if started else None,
        "consensus_rounds": int(status.recipe.closes) if started else None,
        "lr": decode_recipe(status.recipe).settings()["lr"] if started else None,
        "change_due": status.change_due,
        "evaluation": _describe_evaluation(status.evaluation),
        "best": _describe_evaluation(status.best, by=printable(status.best_by)),
        "deposit": _describe_deposit(status.results),
        "leader": status.leader or None,
        "aggregators": standing.aggregators(status),
        "log": _describe_log(status),
        "traffic": standing.traffic(status),
        "other_final_models": standing.final_models(status)[1:],
        "relays": sorted(status.relays),
        "coordinator": status.coordinator,
        "holding_up": standing.holding_up(status),
        "nodes": [_describe_node(node, status.ended, clipped) for node in status.nodes],
    }


def _describe_deposit(results: pb.Results) -> str | None:
    if results.under_way:
        return "under way"
    return "stored" if results.HasField("signer") else "missing" if results.lacking else None


def _describe_log(status: pb.StatusResponse) -> dict[str, Any] | None:
    log = status.log
    if not log.HasField("head"):
        return None
    return {
        "relay": status.relays[0],
        "after_round": log.base.round,
        "round": log.head.round,
        "snapshot": log.snapshot.round if log.HasField("snapshot") else None,
        "bytes": status.log_bytes,
    }


def _describe_evaluation(evaluation: pb.Evaluation, **more: str) -> dict[str, Any] | None:
    metrics = {
        printable(name): value if math.isfinite(value) else None
        for name, value in sorted(evaluation.metrics.items())
    }
    nodes = {"nodes": evaluation.nodes} if evaluation.nodes else {}
    return {"round": evaluation.round, "metrics": metrics, **nodes, **more} if metrics else None


def _describe_node(node: pb.NodeStatus, ended: bool, clipped: set[str]) -> dict[str, Any]:
    report = node.report
    contact = node.HasField("last_contact_seconds")
    return {
        "name": node.name,
        "state": standing.node_state(node, ended),
        "member": node.member,
        "relay": node.relay or None,
        "round": report.round if node.HasField("report") else None,
        "loss": report.loss if report.HasField("loss") and math.isfinite(report.loss) else None,
        "evaluation": _describe_evaluation(report.evaluation),
        "checkpoint": report.checkpoint,
        "bytes_sent": report.bytes_sent,
        "bytes_received": report.bytes_received,
        "last_contact_seconds": round(node.last_contact_seconds, 1) if contact else None,
        "neighbours": list(node.neighbours),
        "aggregator": node.parent or None,
        "waiting_for": [
            name for name in node.neighbours if node.relay and name in report.waiting_for
        ],
        "notice": printable(node.notice),
        "clipped": node.name in clipped,
        "set_aside": report.health.aside,
        **Health.of(report.health).model_dump(),
    }


def _progress_lines(fleet: dict[str, Any]) -> Iterator[str]:
    """How far the run and its models have come."""
    last = fleet["round"] is not None and fleet["rounds"] + fleet["consensus_rounds"]
    round_ = f", round {fleet['round']:,} of {last:,}" if last else ""
    yield f"Run {fleet['run']}: {fleet['state']}{round_}. Relays up: {', '.join(fleet['relays'])}."
    if newest := fleet["evaluation"]:
        listed = some((f"{k} {v:.4g}" for k, v in newest["metrics"].items() if v is not None), 6)
        nodes = counted(newest["nodes"], "node")
        yield f"Round {newest['round']:,}, as the mean of {nodes}: {listed}."
    if best := fleet["best"]:
        value = best["metrics"][best["by"]]
        yield f"The best is round {best['round']:,}, with {best['by']} {value:.4g}."
    elif newest:
        yield "No metric ranks the models, so none is kept as the best. Set fleet.best-by."
    if fleet["leader"] and fleet["state"] != "ended":
        others = fleet["aggregators"][1:]
        helped = f", with the help of {some(others)}," if others else ""
        yield f"{fleet['leader']} sums the updates{helped} and writes the log."
    if log := fleet["log"]:
        at = log["snapshot"]
        kept = "no snapshot" if at is None else f"a snapshot of round {at:,}"
        yield (
            f"{log['relay']} has the log up to round {log['round']:,}, and {kept}: "
            f"{size(log['bytes'])}."
        )
    if traffic := fleet["traffic"]:
        pairs = (" and ".join(map(size, pair)) for pair in traffic.values())
        yield _TRAFFIC_LINE.format(*pairs)
    if fleet["deposit"]:
        yield _DEPOSIT_LINES[fleet["deposit"]]


def _trouble_lines(fleet: dict[str, Any]) -> Iterator[str]:
    """What needs the admin's attention."""
    nodes, odd = fleet["nodes"], fleet["other_final_models"]
    if odd:
        names = some(name for group in odd for name in group)
        yield f"The fleet has {len(odd) + 1} final models: {standing.STRAYS.format(names)}"
    if fleet["coordinator"] not in fleet["relays"]:
        yield (
            f"The coordinator, {fleet['coordinator']}, is down, so no device can join or be "
            "replaced. Start it again, or use `beer promote`."
        )
    if fleet["change_due"]:
        yield "The rounds or the schedule change once the members have agreed on a round."
    if fleet["reason"]:
        yield f"Why: {fleet['reason']}"
    if diverged := [node["name"] for node in nodes if standing.has_diverged(node["notice"])]:
        are_few = fleet["state"] != "paused" and 2 * len(diverged) < len(nodes)
        advice = f"The others have not. {CHECK_THE_NODE}" if are_few else _LOWER_THE_RATE
        yield f"Diverged: {some(diverged)}. {advice}"
    for key, what in _TROUBLES.items():
        if names := some(node["name"] for node in nodes if node[key] and node["member"]):
            yield f"{what}: {names}"
    for node in [node for node in nodes if node["rejected"]][:_MOST_REJECTIONS]:
        yield f"{node['name']} has rejected what came from a relay: {node['rejection']}"
    if fleet.get("outdated_bundle"):
        yield (
            f"This admin bundle is out of date: plan {fleet['plan']} came from another copy. "
            "Use that copy to change or stop the fleet."
        )
    elif run := fleet.get("unapplied_run"):
        option = " --replace-run" * (fleet["state"] in ("training", "paused"))
        yield f"This admin bundle has a new run, {run}, which waits for `beer apply{option}`."
    elif fleet["unapplied_plan"]:
        yield "This admin bundle has a newer plan, which waits for `beer apply`."
    if fleet["holding_up"]:
        yield f"Holding the fleet up: {some(fleet['holding_up'])}"


def _is_sound(node: dict[str, Any]) -> bool:
    troubles = (node[key] for key in (*_TROUBLES, "rejected", "notice"))
    return bool(node["member"] and node["relay"]) and not any(troubles)


def _render(fleet: dict[str, Any]) -> RenderableType:
    lines = [*_progress_lines(fleet), *_trouble_lines(fleet)]
    private = any(node["epsilon"] is not None for node in fleet["nodes"])  # no loss is told
    headers = "round", "epsilon" if private else "loss", "work", "sent", "received", "heard"
    numbers = [Column(header, justify="right") for header in headers]
    table = Table("node", "state", "relay", *numbers, "note", box=box.SIMPLE_HEAD)
    shown, holding_up = fleet["nodes"], set(fleet["holding_up"])
    if len(shown) > _MOST_ROWS:
        states = Counter(node["state"] for node in shown).most_common()
        lines.append(
            f"{len(shown):,} nodes: {', '.join(f'{count:,} {state}' for state, count in states)}. "
            f"These are {_MOST_ROWS}, with those in trouble first. --json lists all."
        )
        shown = sorted(shown, key=lambda node: (_is_sound(node), node["name"] not in holding_up))
    for node in shown[:_MOST_ROWS]:
        heard, waiting = node["last_contact_seconds"], ", ".join(node["waiting_for"])
        health = Health.model_validate(node)
        table.add_row(
            node["name"],
            node["state"],
            node["relay"],
            None if node["round"] is None else f"{node['round']:,}",
            health.spent if private or node["loss"] is None else f"{node['loss']:#.4g}",
            health.share,
            size(node["bytes_sent"]),
            size(node["bytes_received"]),
            "never" if heard is None else f"{heard:.0f} s ago",
            node["notice"] or health.remarks or (waiting and f"waits for {waiting}"),
            style="yellow" if node["name"] in holding_up else None,
        )
    return Group(*lines, table)
