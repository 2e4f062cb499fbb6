"""The task of the protocol's specification. Its gradients are the same bits in any language."""

import numpy as np

from beer_flwr.core.layout import Array, Layout, Model, Role, Tensor
from beer_flwr.tasks.task import NodeInfo


class Conformance:
    """Each node pulls towards a target of its own. Options: `size` and `extras`."""

    beside_optimizers = True  # the specification lets plain SGD stand in for one

    def __init__(self, node: NodeInfo) -> None:
        tensors = [
            Tensor("bias", (5,)),
            Tensor("table", (3, 40), by_row=True),
            Tensor("weight", (node.options.get("size", 70),)),
        ]
        self.roles = {"table": "embedding"}
        if node.options.get("extras"):
            tensors += [Tensor("mean", (4,), Role.BUFFER), Tensor("stem", (3,), Role.FROZEN)]
            self.roles |= {"mean": "buffer", "stem": "frozen"}
        self.layout = Layout.of(tensors)
        self.num_examples = 10 * (node.index + 1)
        places = np.arange(self.layout.size())
        self.target = (((5 * places + 11 * node.index) % 23 - 11) / 4).astype(np.float32)

    def initial_model(self) -> Model:
        x, buffers, frozen = (np.arange(self.layout.size(role), dtype=np.int64) for role in Role)
        return Model(
            ((7 * x % 17 - 8) / 8).astype(np.float32),
            (buffers + 1).astype(np.float32),
            self.layout.views(-(frozen + 1).astype(np.float32), Role.FROZEN),
        )

    def initial_parameters(self) -> dict[str, Array]:
        return self.initial_model().named(self.layout)

    def gradient(self, parameters: dict[str, Array]) -> tuple[float, dict[str, Array]]:
        x = self.layout.flatten(parameters)
        if "mean" in parameters:
            parameters["mean"][0] = x[0]
        return self.evaluate(parameters)["loss"], self.layout.views(x - self.target)

    def evaluate(self, parameters: dict[str, Array]) -> dict[str, float]:
        offset = self.layout.flatten(parameters).astype(np.float64) - self.target
        return {"loss": float(np.mean(offset**2)) / 2}
