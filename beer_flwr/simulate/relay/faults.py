"""The faults that a user asks the relay engine to cause."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from beer_flwr.core.step.settings import MESH
from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.config import Fleet
from beer_flwr.protocol.graph import groups, links_among, pair

Action = Literal["restart", "stop"]

_SLOWEST = 1000
_NUMBERS = {"ROUND": r"([0-9]{1,12})", "FACTOR": r"([0-9]{1,12}(?:\.[0-9]{1,12})?)\s*[xX]?"}


@dataclass(frozen=True)
class Injection:
    """A fault to cause: after `round` the node leaves, as on SIGTERM, and may then restart."""

    action: Action
    node: str
    round: int


def parse_faults(fleet: Fleet, restarts: Sequence[str], stops: Sequence[str]) -> list[Injection]:
    """The faults that `--restart` and `--stop` name, in the order of their rounds."""
    faults = [_injection(fleet, "stop", text) for text in stops]
    faults += [_injection(fleet, "restart", text) for text in restarts]
    faults.sort(key=lambda fault: fault.round)
    stopped: dict[str, int] = {}
    for fault in faults:
        if fault.node in stopped:
            raise ConfigError(
                f"--{fault.action} {fault.node}@{fault.round}: that node stops for good "
                f"in round {stopped[fault.node]}. Remove one of the two."
            )
        if fault.action == "stop":
            stopped[fault.node] = fault.round
            _require_survivors(fleet, set(fleet.names) - stopped.keys(), fault.node)
    return faults


def parse_slow(fleet: Fleet, texts: Sequence[str]) -> dict[str, float]:
    """The factor of each node that `--slow` names."""
    slow = {}
    for name, factor in (_parse(fleet, "slow", text, ":", "FACTOR", _SLOWEST) for text in texts):
        if name in slow:
            raise ConfigError(f"--slow names {name} twice. Remove one of the two.")
        slow[name] = factor
    return slow


def _injection(fleet: Fleet, action: Action, text: str) -> Injection:
    name, round_ = _parse(fleet, action, text, "@", "ROUND", fleet.training.rounds)
    return Injection(action, name, int(round_))


def _parse(
    fleet: Fleet, option: str, text: str, sign: str, noun: str, most: int
) -> tuple[str, float]:
    """The node before the `sign` in an option's value, and the number from 1 to `most` after it."""
    if not (match := re.fullmatch(rf"(\S+?)\s*{sign}\s*{_NUMBERS[noun]}", text.strip())):
        example = f"{fleet.names[0]}{sign}{min(8, most)}"
        raise ConfigError(f"--{option} takes NAME{sign}{noun}, as in {example}, not {text!r}.")
    if not (name := {each.lower(): each for each in fleet.names}.get(match[1].lower())):
        hint = suggestion(match[1], fleet.names[:50])
        raise ConfigError(f"--{option} {text}: there is no node {match[1]!r}. {hint}")
    if not 1 <= float(match[2]) <= most:
        raise ConfigError(f"--{option} {text}: the {noun.lower()} must be from 1 to {most:,}.")
    return name, float(match[2])


def _require_survivors(fleet: Fleet, left: set[str], stopped: str) -> None:
    """Refuses a stop after which the nodes that are left could not go on."""
    names, needed, aggregators = fleet.names, fleet.min_nodes, fleet.file.fleet.aggregators
    if fleet.training.algorithm == MESH and aggregators and left.isdisjoint(aggregators):
        raise ConfigError(
            f"--stop {stopped} would leave no node that may aggregate. Name another one in "
            "fleet.aggregators."
        )
    if not fleet.bridged:
        planned = {pair(names[a], names[b]): w for (a, b), w in fleet.topology.weights.items()}
        parts = sorted(groups(left, links_among(left, planned, bridge=False)), key=len)
        if parts[1:]:
            raise ConfigError(
                f"--stop {stopped} would cut off {min(parts[0])}, as an edge list is never "
                "bridged. Add an edge, or stop that node first."
            )
    if len(left) < needed:
        lower = f", or add --set fleet.min-nodes={len(left)}" if left else ""
        raise ConfigError(
            f"--stop would leave too few nodes: {len(left)}, where the fleet needs {needed}. "
            f"Stop fewer{lower}."
        )
