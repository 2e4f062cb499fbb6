"""All that a node knows between two messages. Flower may start a new process for each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from flwr.app import ArrayRecord, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from pydantic import TypeAdapter

from beer_flwr.core.layout import Array, Model
from beer_flwr.core.links import Neighbour, checksum
from beer_flwr.core.random import node_seed
from beer_flwr.core.recipe import LONG_ROUND_MOMENTUM, Recipe
from beer_flwr.core.step import Learner
from beer_flwr.flower.arrays import Arrays, from_record, to_record
from beer_flwr.flower.messages import Join, Stamp

_JOIN = TypeAdapter(Join)
_LEARNER_FIELDS = ("m", "h", "g", "public_buffers")
_LINK_FIELDS = ("h", "g", "buffers", "flow")


@dataclass
class Memory:
    """Changing it changes nothing in Flower's state until `dump`'s record is stored there."""

    join: Join  # with the serial of the last order that was carried out
    model: Model
    trained: Arrays = field(default_factory=dict)  # what the app returned at the Join
    learned: Arrays = field(default_factory=dict)
    neighbours: dict[str, Neighbour] = field(default_factory=dict)
    answer: RecordDict = field(default_factory=RecordDict)

    @property
    def stamp(self) -> Stamp:
        learned = self.learned
        return Stamp(self.join.serial, checksum(learned["h"], learned["g"]) if learned else None)

    def arrays(self) -> Arrays:
        schema = self.join.schema
        return schema.for_app(self.model.named(schema.layout))

    def learner(self, recipe: Recipe, round_: int) -> Learner:
        learner = Learner(
            recipe,
            self.join.schema.layout,
            self.model,
            momentum=recipe.node_momentum(LONG_ROUND_MOMENTUM),
            seeds=node_seed(recipe.seed, self.join.seat),
            round_=round_,
        )
        vars(learner).update(self.learned)
        return learner

    def keep(self, learner: Learner) -> None:
        self.learned = {name: getattr(learner, name) for name in _LEARNER_FIELDS}
        self.trained = {}

    def dump(self, serial: int, answer: RecordDict) -> ArrayRecord:
        texts = {
            "join": _JOIN.dump_json(replace(self.join, serial=serial)),
            "answer": recorddict_to_proto(answer).SerializeToString(),
        }
        groups: dict[str, Mapping[str, Array]] = {
            "text": {name: np.frombuffer(text, np.uint8) for name, text in texts.items()},
            "model": {"x": self.model.x, "buffers": self.model.buffers},
            "rest": self.model.frozen,
            "trained": self.trained,
            "learned": self.learned,
        }
        for link, neighbour in self.neighbours.items():
            groups[f"link-{link}"] = {name: getattr(neighbour, name) for name in _LINK_FIELDS}
        return to_record(
            {f"{group}/{name}": a for group, each in groups.items() for name, a in each.items()}
        )

    @classmethod
    def load(cls, record: ArrayRecord) -> "Memory":
        groups: dict[str, Arrays] = {"rest": {}, "trained": {}, "learned": {}}
        for key, array in from_record(record).items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = array
        memory = cls(
            _JOIN.validate_json(groups["text"]["join"].tobytes()),
            Model(**groups["model"], frozen=groups["rest"]),
            groups["trained"],
            groups["learned"],
            answer=recorddict_from_proto(
                RecordDictProto.FromString(groups["text"]["answer"].tobytes())
            ),
        )
        for group, saved in groups.items():
            if group.startswith("link-"):
                neighbour = Neighbour(0, 0, saved["h"], saved["g"], saved["buffers"])
                neighbour.flow = saved["flow"]
                memory.neighbours[group.removeprefix("link-")] = neighbour
        return memory
