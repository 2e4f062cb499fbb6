"""The script: all that a ServerApp would ask of the nodes, as `beer init` has written it down."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from flwr.app import ConfigRecord, MessageType
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.storage import tensor_bytes
from beer_flwr.flower.aggregation import needs_one_model
from beer_flwr.flower.app import NUM_EXAMPLES, Request
from beer_flwr.flower.arrays import Arrays
from beer_flwr.flower.internals import decode_records, encode_records
from beer_flwr.flower.server_step import ServerStep

OPTION = "script"  # of the task, by which a simulation names a file outside the app's folder

TRAIN, EVALUATE = KINDS = MessageType.TRAIN, MessageType.EVALUATE


@dataclass(frozen=True)
class StoredRequest:
    """A message without its model and its round. `records` is their protobuf, in hex."""

    message_type: str
    records: str = ""
    arrays_key: str = "arrays"

    @classmethod
    def of(cls, request: Request) -> "StoredRequest":
        records = copy.deepcopy(request.records)
        for config in records.config_records.values():
            config.pop("server-round", None)
        return cls(request.message_type, encode_records(records).hex(), request.arrays_key)


class Timetable(BaseModel):
    """Which node gets which message in each round, for training or for evaluation.

    An entry of `rounds` is the index in `messages` of the one that all nodes get, or else a dict
    with such an index for each sampled node.
    """

    messages: list[StoredRequest] = []
    rounds: list[int | dict[int, int]] = []
    _indices: dict[StoredRequest, int] = {}

    def add_round(self, requests: Mapping[int, StoredRequest], nodes: int) -> None:
        """Appends a round in which some or all of so many `nodes` get these messages."""
        known = self._indices
        asked = {node: known.setdefault(each, len(known)) for node, each in requests.items()}
        self.messages += [*known][len(self.messages) :]
        self.rounds.append(
            asked[0] if len(asked) == nodes and len({*asked.values()}) == 1 else asked
        )

    def of_node(self, round_: int, node: int, *, or_any: bool) -> StoredRequest | None:
        """A node's message in a round, or None if it gets none. The last round repeats.

        With `or_any`, it then gets another node's of that round, or else the run's last message.
        """
        asked = self.rounds[min(round_, len(self.rounds)) - 1]
        if isinstance(asked, int):
            return self.messages[asked]
        if node in asked or (or_any and self.messages):
            return self.messages[asked.get(node, min(asked.values(), default=-1))]
        return None


class ServerScript(BaseModel):
    """What a ServerApp has decided, apart from the initial model."""

    format: Literal[1] = 1
    strategy: str = "FedAvg"  # its name
    rounds: int | None = None  # None if the ServerApp has not told them
    asked: dict[str, Timetable] = {
        k: Timetable(messages=[StoredRequest(k)], rounds=[0]) for k in KINDS
    }
    samples: bool = False  # whether some node rests in some round
    weighted_by: str = NUM_EXAMPLES
    step: ServerStep | None = None
    patterns: dict[str, list[str]] = {}  # the `frozen` and `buffers` of a BeerStrategy
    order: list[str] = []  # of the model's arrays, which their file does not keep

    def require_fitting(self, recipe: Recipe) -> None:
        """Raises a ConfigError if a fleet with these settings cannot follow the script."""
        if recipe.gamma and (self.step or self.samples):
            raise needs_one_model(
                f"applies the optimizer of {self.step.kind}"
                if self.step
                else "trains a sample of the nodes"
            )
        if self.samples and not recipe.weigh_examples:
            raise ConfigError(
                f"the app's {self.strategy} trains a sample of the nodes, and a node that rests "
                "has to count for 0 examples. Leave the weighting at 'auto'."
            )
        if self.step and recipe.local_steps > 1:
            raise ConfigError(
                f"with {self.strategy}, the app takes the local steps. Leave local-steps at 1."
            )
        # If every round is alike, the script holds for any number of them.
        varies = any(each != kind.rounds[0] for kind in self.asked.values() for each in kind.rounds)
        if varies and recipe.rounds > (self.rounds or 0):
            raise ConfigError(
                f"this bundle has the app's samples and configs for {self.rounds} rounds, but the "
                f"fleet takes {recipe.rounds}. Copy it again from where `beer init` wrote it."
            )

    def request(self, kind: str, round_: int, node: int, own: Mapping[str, Any]) -> Request | None:
        """What a node is asked in a round, with `own` added to the config. None if it rests.

        A node outside the sample evaluates too, if the strategy asks any node to.
        """
        stored = self.asked[kind].of_node(round_, node, or_any=kind == EVALUATE)
        if not stored:
            return None
        records = decode_records(bytes.fromhex(stored.records))
        key = next(iter(records.config_records), "config")
        config = {**records.config_records.get(key, {}), "server-round": round_, **own}
        records[key] = ConfigRecord(copy.deepcopy(config))  # the app may change what it is given
        return Request(stored.message_type, records, stored.arrays_key, self.weighted_by)

    def file(self, initial: Arrays) -> bytes:
        """A safetensors file of the initial model, with the script in its header."""
        header = self.model_copy(update={"order": list(initial)}).model_dump_json()
        return tensor_bytes(initial, {"script": header})


@lru_cache(1)  # one for all the nodes of a process
def read_script(path: Path) -> tuple[ServerScript, Arrays]:
    """The script and the initial model."""
    try:
        with safe_open(path, "np") as file:
            script = ServerScript.model_validate_json(file.metadata()["script"])
            return script, {name: file.get_tensor(name) for name in script.order}
    except (OSError, SafetensorError, ValidationError, KeyError, TypeError):
        raise ConfigError(
            f"{path} is missing or of another release. It holds what the app's ServerApp decides. "
            "Run `beer init` again as you did before, and copy the bundle. The run goes on."
        ) from None
