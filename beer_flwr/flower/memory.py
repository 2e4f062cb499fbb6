"""All that a node knows between two messages. Flower may start a new process for each."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from flwr.app import ArrayRecord, RecordDict
from pydantic import TypeAdapter

from beer_flwr.core.layout import Array, Model
from beer_flwr.core.step.settings import Recipe
from beer_flwr.flower.arrays import Arrays, from_record, to_record
from beer_flwr.flower.internals import decode_records, encode_records
from beer_flwr.flower.messages import Join, Stamp


@dataclass
class Standing:
    join: Join
    stamp: Stamp
    examples: float  # by the app's last reply
    kept: list[str]  # the arrays that the app leaves out of its replies
    recipe: Recipe | None = None  # that of its last Step
    unmixed: bool = False  # it has published a round, and not yet heard the others' deltas of it


_STANDING = TypeAdapter(Standing)


@dataclass
class Memory:
    """Changing it changes nothing in Flower's state until `dump`'s record is stored there."""

    standing: Standing
    model: Model
    trained: Arrays = field(default_factory=dict)  # what the app returned at the Join
    learned: Arrays = field(default_factory=dict)  # the state of the step
    optimizer: Arrays = field(default_factory=dict)  # and that of a server optimizer
    answer: RecordDict = field(default_factory=RecordDict)  # to the last Join or Step

    def arrays(self, model: Model) -> Arrays:
        schema = self.standing.join.schema
        return schema.for_app(model.named(schema.layout))

    def dump(self) -> ArrayRecord:
        texts = {
            "standing": _STANDING.dump_json(self.standing),
            "answer": encode_records(self.answer),
        }
        groups: dict[str, Mapping[str, Array]] = {
            "text": {name: np.frombuffer(text, np.uint8) for name, text in texts.items()},
            "model": {"x": self.model.x, "buffers": self.model.buffers},
            "rest": self.model.frozen,
            "trained": self.trained,
            "learned": self.learned,
            "optimizer": self.optimizer,
        }
        return to_record(join_groups(groups))

    @classmethod
    def load(cls, record: ArrayRecord) -> "Memory":
        groups = split_groups(from_record(record))
        return cls(
            _STANDING.validate_json(groups["text"]["standing"].tobytes()),
            Model(**groups["model"], frozen=groups["rest"]),
            groups["trained"],
            groups["learned"],
            groups["optimizer"],
            decode_records(groups["text"]["answer"].tobytes()),
        )


def join_groups(groups: Mapping[str, Mapping[str, Array]]) -> Arrays:
    return {f"{group}/{name}": a for group, each in groups.items() for name, a in each.items()}


def split_groups(arrays: Arrays) -> defaultdict[str, Arrays]:
    groups: defaultdict[str, Arrays] = defaultdict(dict)
    for key, array in arrays.items():
        group, _, name = key.partition("/")
        groups[group][name] = array
    return groups
