"""The rows of metrics.jsonl. Each has a `kind` and a `round`, and speaks for the whole fleet."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, TypeAdapter, model_validator
from pydantic.dataclasses import dataclass

from beer_flwr.core.metrics import worst_end
from beer_flwr.core.step.settings import MESH
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.schema import MAX_NODES

MAX_DRAWN_EDGES = 25_000

# JSON has no NaN or infinity, so such a number is stored as null.
Number = Annotated[float, BeforeValidator(lambda v: math.nan if v is None else v)]
Metrics = dict[str, Number]
Outcome = Literal["finished", "diverged", "interrupted", "failed"]


class Graph(BaseModel):
    """A fleet's graph, as far as a report draws it."""

    nodes: int = Field(ge=1, le=MAX_NODES)
    edge_count: int
    degrees: tuple[int, int]  # the least and the most
    spectral_gap: float
    edges: list[tuple[int, int]]  # none on the mesh, or if there are too many to draw
    names: list[str] = []  # none, if they are node-0, node-1, ...

    @model_validator(mode="after")
    def _check_nodes(self) -> "Graph":
        if len(self.names) not in (0, self.nodes) or any(
            not 0 <= end < self.nodes for edge in self.edges for end in edge
        ):
            raise ValueError("its edges or names do not fit its nodes")
        return self

    @classmethod
    def of(cls, fleet: Fleet) -> "Graph":
        topology = fleet.topology
        if fleet.training.algorithm == MESH:  # the complete graph, whose edges are never listed
            drawn, degrees = False, np.full(topology.nodes, topology.nodes - 1)
        else:
            drawn = len(topology.edges) <= MAX_DRAWN_EDGES
            degrees = np.bincount(np.array(topology.edges, int).ravel(), minlength=topology.nodes)
        return cls(
            nodes=topology.nodes,
            edge_count=int(degrees.sum()) // 2,
            degrees=(int(degrees.min()), int(degrees.max())),
            spectral_gap=topology.spectrum.gap,
            edges=list(topology.edges) if drawn else [],
            names=[] if isinstance(fleet.file.fleet.nodes, int) else fleet.names,
        )


class Start(BaseModel):
    """The first row: all that a report needs besides the other rows, however the run ends."""

    kind: Literal["start"] = "start"
    round: int = 0
    format: Literal[1] = 1
    run: str = ""
    engine: str  # "relay", "vector", "grid", or "client" for one device's own record
    nodes: int
    rounds: int = Field(ge=1)
    consensus_rounds: int = Field(ge=0)
    parameters: int = Field(ge=1)
    buffers: int = Field(default=0, ge=0)
    settings: dict[str, Any] = {}
    graph: Graph | None = None  # none for a device, and for an algorithm with a server

    @property
    def last_round(self) -> int:
        """The last round, closing included."""
        return self.rounds + self.consensus_rounds


@dataclass(slots=True, kw_only=True)  # a comparison holds many, and a model takes 5 times as much
class Step:
    """Means over the nodes: the loss since the previous row, and the bytes since the start."""

    kind: Literal["round"] = "round"
    round: int
    loss: Number | None
    bytes_sent: FiniteFloat
    bytes_received: FiniteFloat
    # In some rows: the lowest and the highest of the nodes' mean losses since the last such row.
    loss_range: tuple[Number, Number] | None = None
    # What a node would have sent under FedAvg. None if that is the model in every round.
    fedavg_bytes: FiniteFloat | None = None


class Schedule(BaseModel):
    """The admin has changed a live run. The new values hold after `round`."""

    kind: Literal["schedule"] = "schedule"
    round: int
    rounds: int = Field(ge=1)
    lr: Number | None = None
    schedule: str | None = None

    @classmethod
    def of(cls, round_: int, rounds: int, settings: Mapping[str, Any]) -> "Schedule":
        lr, schedule = settings.get("lr"), settings.get("schedule")
        return cls(
            round=round_,
            rounds=rounds,
            lr=lr if isinstance(lr, int | float) else None,
            schedule=schedule if isinstance(schedule, str) else None,
        )

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(exclude={"kind", "round"}, exclude_none=True)


class Evaluation(BaseModel):
    """The metrics of the mean model, and their range over the nodes' own models."""

    kind: Literal["evaluation"] = "evaluation"
    round: int
    mean: Metrics
    lowest: Metrics = {}
    highest: Metrics = {}

    def worst(self, metric: str) -> float | None:
        """The worst node's value, if the metric's name says which end that is."""
        end = worst_end(metric)
        return getattr(self, end).get(metric) if end else None

    @property
    def nodes_differ(self) -> bool:
        return any(
            self.mean.get(k) != v for end in (self.lowest, self.highest) for k, v in end.items()
        )

    @classmethod
    def of(cls, round_: int, mean: Metrics, nodes: Sequence[Metrics] = ()) -> "Evaluation":
        keys = dict.fromkeys(key for each in nodes for key in each)
        values = {key: [each[key] for each in nodes if key in each] for key in keys}
        return cls(
            round=round_,
            mean=mean,
            lowest={key: float(np.min(each)) for key, each in values.items()},
            highest={key: float(np.max(each)) for key, each in values.items()},
        )


def metric_names(evaluations: Iterable[Evaluation]) -> list[str]:
    """The names in the task's order, but with scores such as accuracy first."""
    names = dict.fromkeys(name for evaluation in evaluations for name in evaluation.mean)
    return sorted(names, key=lambda name: worst_end(name) != "lowest")


class ErrorTerms(BaseModel):
    """The four errors of BEER's proof, as means over the nodes. An algorithm may lack some."""

    kind: Literal["errors"] = "errors"
    round: int
    model_compression: Number | None = None  # |h - x|^2
    tracker_compression: Number | None = None  # |g - v|^2
    model_consensus: Number | None = None  # |x - mean x|^2
    tracker_consensus: Number | None = None  # |v - mean v|^2


class Fault(BaseModel):
    """Something that befell a node, or what the fleet did about it."""

    kind: Literal["fault"] = "fault"
    round: int
    node: str
    what: str  # a word or two, such as "stopped" or "rejoined"
    detail: str = ""


class End(BaseModel):
    """The last row. A run that is still going, or was killed, has none."""

    kind: Literal["end"] = "end"
    round: int
    outcome: Outcome
    detail: str = ""


Row = Annotated[
    Start | Step | Schedule | Evaluation | ErrorTerms | Fault | End, Field(discriminator="kind")
]
ROW: TypeAdapter[Row] = TypeAdapter(Row)
