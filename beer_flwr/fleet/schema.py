"""The keys of a fleet file, with their types and defaults.

Each field's description completes the sentence "must be ...", for error messages.
"""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from beer_flwr.core.compressors import normal_name
from beer_flwr.core.metrics import worst_end
from beer_flwr.core.step.settings import ALGORITHMS, Training
from beer_flwr.errors import ConfigError, suggestion

MAX_NODES = 100_000
MAX_ROUNDS = 1_000_000_000
LAST = "last"  # in place of a file to start from

_DEFAULT = Training()


def _word(*choices: str) -> AfterValidator:
    """A validator for one of these words, in any case."""

    def check(value: str) -> str:
        if value.strip().lower() not in choices:
            raise ConfigError(f"{value!r} is not known. {suggestion(value, choices)}")
        return value.strip().lower()

    return AfterValidator(check)


def _auto_is_none(value: object) -> object:
    return None if isinstance(value, str) and value.strip().lower() == "auto" else value


def check_names(nodes: int | list[str]) -> int | list[str]:
    """Returns `nodes` if each name in it can name a folder, and no two differ only in case."""
    seen = set()
    for name in [] if isinstance(nodes, int) else nodes:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
            raise ConfigError(
                f"{name!r} is no name for a node. Use up to 63 ASCII letters, digits, '-', '_' "
                "and '.', and begin with a letter or digit."
            )
        if name.lower() in seen:
            raise ConfigError(f"two nodes are named {name!r}. Give each its own name.")
        seen.add(name.lower())
    return nodes


def check_address(address: str) -> str:
    """Returns a HOST:PORT without the spaces around it, or raises ConfigError."""
    match = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+):([0-9]{1,5})", address.strip())
    if not match or int(match[2]) > 65535:
        raise ConfigError(f"{address!r} is not HOST:PORT, as in 'relay.example.org:9470'.")
    return match[0]


def _check_relays(addresses: list[str]) -> list[str]:
    addresses = [check_address(address) for address in addresses]
    if len(set(addresses)) < len(addresses):
        raise ConfigError("an address stands twice. Give each relay its own.")
    if any(int(address.rpartition(":")[2]) == 0 for address in addresses):
        raise ConfigError("no device can dial port 0. Choose one, such as 9470.")
    return addresses


def _check_ranking(text: str) -> str:
    """The metric with its direction, as in "max:accuracy"."""
    direction, _, metric = text.partition(":")
    if direction.strip().lower() in ("max", "min") and metric.strip():
        return f"{direction.strip().lower()}:{metric.strip()}"
    if not (end := worst_end(text)):
        raise ConfigError(
            f"the name {text!r} does not say which way is better. "
            f"Write {f'max:{text}'!r} or {f'min:{text}'!r}."
        )
    return f"{'max' if end == 'lowest' else 'min'}:{text.strip()}"


_Auto = BeforeValidator(_auto_is_none)
_Count = Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
_Seconds = Annotated[float, Field(gt=0, le=1e9, description="a number of seconds above 0")]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        alias_generator=lambda name: name.replace("_", "-"),
    )


class TaskSection(Section):
    use: str = Field(default="digits", description="text, such as 'digits' or 'task.py:make'")
    options: dict[str, JsonValue] = Field(
        default={}, description="a table of text, numbers, booleans, lists and tables"
    )


class FleetSection(Section):
    nodes: Annotated[
        Annotated[int, Field(ge=1, le=MAX_NODES)]
        | Annotated[list[str], Field(min_length=1, max_length=MAX_NODES)],
        AfterValidator(check_names),
    ] = Field(default=8, description=f"a whole number from 1 to {MAX_NODES:,} or a list of names")
    topology: str | list[list[int | str]] = Field(
        default="auto",
        description="a name such as 'auto' or 'ring', or a list of edges such as [[0, 1], [1, 2]]",
    )
    aggregators: Annotated[Annotated[list[str], Field(max_length=MAX_NODES)] | None, _Auto] = Field(
        default=None, description="a list of nodes' names, such as ['node-0', 'node-1'], or 'auto'"
    )
    relays: Annotated[list[str], AfterValidator(_check_relays)] = Field(
        default=["127.0.0.1:9470"],
        min_length=1,
        max_length=64,
        description="a list of 1 to 64 addresses, such as ['127.0.0.1:9470']",
    )
    grace: _Seconds = 30
    stall: _Seconds = 600
    pace: Annotated[Annotated[str, _word("typical", "slowest")] | None, _Auto] = Field(
        default=None, description="'typical', 'slowest' or 'auto'"
    )
    min_nodes: Annotated[_Count | None, _Auto] = Field(
        default=None, description="a whole number from 1, or 'auto'"
    )
    checkpoint_rounds: Annotated[_Count | None, _Auto] = Field(
        default=None, description="a whole number from 1, or 'auto'"
    )
    evaluate_every: Annotated[Annotated[int, Field(ge=0, le=MAX_ROUNDS)] | None, _Auto] = Field(
        default=None, description="a number of rounds, or 0 for never, or 'auto'"
    )
    best_by: Annotated[Annotated[str, AfterValidator(_check_ranking)] | None, _Auto] = Field(
        default=None, description="a metric, such as 'accuracy' or 'min:regret', or 'auto'"
    )
    deposit: Annotated[bool | None, _Auto] = Field(
        default=None, description="true, false or 'auto'"
    )


# The one key that each of these baselines has to itself. No real node needs them.
BASELINE_KEYS = {
    "squarm": "squarm_threshold",
    "stc": "stc_share",
    "powersgd": "powersgd_rank",
    "sparseloco": "sparseloco_share",
}


class TrainingSection(Section):
    algorithm: Annotated[Annotated[str, _word(*ALGORITHMS)] | None, _Auto] = Field(
        default=None, description="a name such as 'beer', or 'auto'"
    )
    compressor: Annotated[Annotated[str, AfterValidator(normal_name)] | None, _Auto] = Field(
        default=None, description="a name such as 'sign' or 'lowrank:20%', or 'auto'"
    )
    rounds: _Count = Field(
        default=_DEFAULT.rounds, description=f"a whole number from 1 to {MAX_ROUNDS:,}"
    )
    lr: Annotated[Annotated[float, Field(ge=0)] | None, _Auto] = Field(
        default=None, description="a number from 0"
    )
    schedule: Annotated[Annotated[str, _word("decay", "constant")] | None, _Auto] = Field(
        default=None, description="'decay', 'constant' or 'auto'"
    )
    gamma: Annotated[Annotated[float, Field(gt=0, le=1)] | None, _Auto] = Field(
        default=None, description="a number above 0 and at most 1, or 'auto'"
    )
    momentum: Annotated[Annotated[float, Field(ge=0, lt=1)] | None, _Auto] = Field(
        default=None, description="a number from 0 to below 1, or 'auto'"
    )
    local_steps: _Count = Field(default=_DEFAULT.local_steps, description="a whole number from 1")
    weighting: Annotated[Annotated[str, _word("uniform", "examples")] | None, _Auto] = Field(
        default=None, description="'uniform', 'examples' or 'auto'"
    )
    consensus_rounds: Annotated[Annotated[int, Field(ge=0, le=MAX_ROUNDS)] | None, _Auto] = Field(
        default=None, description="a whole number from 0, or 'auto'"
    )
    seed: int = Field(
        default=_DEFAULT.seed, ge=0, lt=2**32, description="a whole number from 0 to 2^32 - 1"
    )
    tracker_interval: Annotated[_Count | None, _Auto] = Field(
        default=None, description="a whole number from 1, or 'auto'"
    )
    outer_lr: Annotated[Annotated[float, Field(gt=0)] | None, _Auto] = Field(
        default=None, description="a number above 0, or 'auto'"
    )
    damping: Annotated[Annotated[float, Field(ge=0, le=10)] | None, _Auto] = Field(
        default=None, description="a number from 0 to 10, or 'auto'"
    )
    guard: Annotated[Annotated[float, Field(ge=2, le=1e6)] | Literal[0] | None, _Auto] = Field(
        default=None, description="a number from 2, or 0 for none, or 'auto'"
    )
    ahead: Annotated[Annotated[float, Field(ge=0, le=1)] | None, _Auto] = Field(
        default=None, description="a number from 0 to 1, or 'auto'"
    )
    start_from: str = Field(default="", description="the path of a .safetensors file, or 'last'")
    start_without: list[str] = Field(
        default=[], max_length=1000, description="a list of names or patterns, such as ['head.*']"
    )
    squarm_threshold: float = Field(default=1, ge=0, description="a number from 0")
    stc_share: float = Field(default=0.01, gt=0, le=1, description="a number above 0 and at most 1")
    sparseloco_share: float = Field(
        default=1 / 32, gt=0, le=1, description="a number above 0 and at most 1"
    )
    powersgd_rank: _Count = Field(default=2, description="a whole number from 1")

    def training(self) -> Training:
        others = {*BASELINE_KEYS.values(), "start_from", "start_without"}
        return Training(**self.model_dump(exclude=others))


class PrivacySection(Section):
    epsilon: float = Field(default=3.0, ge=0.05, le=1000, description="a number from 0.05 to 1000")
    delta: float = Field(
        default=1e-5, ge=1e-12, le=0.1, description="a number from 1e-12 to 0.1, such as 1e-5"
    )
    clip: float = Field(default=1.0, ge=1e-6, le=1e6, description="a number from 1e-6 to 1e6")


class FleetFile(Section):
    task: TaskSection = Field(default=TaskSection(), description="a section: [task]")
    fleet: FleetSection = Field(default=FleetSection(), description="a section: [fleet]")
    training: TrainingSection = Field(
        default=TrainingSection(), description="a section: [training]"
    )
    privacy: PrivacySection | None = Field(default=None, description="a section: [privacy]")
