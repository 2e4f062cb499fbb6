"""Which class runs each algorithm."""

from collections.abc import Callable

from beer_flwr.core.step.settings import MESH, NODE_ALGORITHMS
from beer_flwr.simulate.vector.base import Algorithm, Setup
from beer_flwr.simulate.vector.on_graph import DeepSqueeze, RealNodes, Squarm
from beer_flwr.simulate.vector.on_mesh import Mesh
from beer_flwr.simulate.vector.with_server import (
    DirectCompression,
    Ef21,
    ErrorFeedback,
    FedAvg,
    PowerSgd,
    SparseLoCo,
    Stc,
)

IMPLEMENTATIONS: dict[str, Callable[[Setup], Algorithm]] = {
    **dict.fromkeys(NODE_ALGORITHMS, RealNodes),
    MESH: Mesh,
    "deepsqueeze": DeepSqueeze,
    "squarm": Squarm,
    "direct": DirectCompression,
    "ef": ErrorFeedback,
    "ef21": Ef21,
    "stc": Stc,
    "sparseloco": SparseLoCo,
    "powersgd": PowerSgd,
    "fedavg": FedAvg,
}
