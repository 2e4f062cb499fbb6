"""The faults that a user asks the relay engine to cause."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.config import Fleet
from beer_flwr.protocol.graph import groups, links_among, pair

_SLOWEST = 1000


@dataclass(frozen=True)
class Injection:
    """After this round the node leaves, as on SIGTERM. A restarted one then joins again."""

    action: Literal["restart", "stop"]
    node: str
    round: int


def parse_faults(fleet: Fleet, restarts: Sequence[str], stops: Sequence[str]) -> list[Injection]:
    """The faults that `--restart` and `--stop` name, in the order of their rounds."""
    faults = [_parse(fleet, "stop", text) for text in stops]
    faults += [_parse(fleet, "restart", text) for text in restarts]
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


def _parse(fleet: Fleet, action: Literal["restart", "stop"], text: str) -> Injection:
    match = re.fullmatch(r"\s*(\S+?)\s*@\s*([0-9]{1,12})\s*", text)
    if not match:
        raise ConfigError(f"--{action} takes NAME@ROUND, as in {fleet.names[0]}@1, not {text!r}.")
    name = _node(fleet, match[1], f"--{action} {text}")
    if not 1 <= int(match[2]) <= fleet.training.rounds:
        raise ConfigError(f"--{action} {text}: the rounds run from 1 to {fleet.training.rounds}.")
    return Injection(action, name, int(match[2]))


def parse_slow(fleet: Fleet, texts: Sequence[str]) -> dict[str, float]:
    """The factor of each node that `--slow` names."""
    slow = {}
    for text in texts:
        match = re.fullmatch(r"\s*(\S+?)\s*:\s*([0-9]{1,12}(\.[0-9]{1,12})?)\s*[xX]?\s*", text)
        if not match:
            raise ConfigError(f"--slow takes NAME:FACTOR, as in {fleet.names[0]}:8, not {text!r}.")
        name = _node(fleet, match[1], f"--slow {text}")
        if not 1 <= float(match[2]) <= _SLOWEST:
            raise ConfigError(f"--slow {text}: the factor must be from 1 to {_SLOWEST:,}.")
        if name in slow:
            raise ConfigError(f"--slow names {name} twice. Remove one of the two.")
        slow[name] = float(match[2])
    return slow


def _node(fleet: Fleet, typed: str, option: str) -> str:
    name = next((name for name in fleet.names if name.lower() == typed.lower()), None)
    if name is None:
        hint = suggestion(typed, fleet.names[:50])
        raise ConfigError(f"{option}: there is no node {typed!r}. {hint}")
    return name


def _require_survivors(fleet: Fleet, left: set[str], stopped: str) -> None:
    """Refuses a stop after which the nodes that are left could not go on."""
    names, needed = fleet.names, fleet.min_nodes
    planned = {pair(names[a], names[b]): w for (a, b), w in fleet.topology.weights.items()}
    links = links_among(left, planned, bridge=fleet.bridged)
    if cut_off := sorted(groups(left, links), key=len)[:-1]:
        raise ConfigError(
            f"--stop {stopped} would cut off {min(cut_off[0])}, as an edge list is never bridged. "
            "Add an edge, or stop that node first."
        )
    if len(left) < needed:
        lower = f", or add --set fleet.min-nodes={len(left)}" if left else ""
        raise ConfigError(
            f"--stop would leave too few nodes: {len(left)}, where the fleet needs {needed}. "
            f"Stop fewer{lower}."
        )
