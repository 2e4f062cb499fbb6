"""PyTorch on BEER: `join` for your own training loop, `TorchTask` for `beer simulate`."""

from importlib.util import find_spec

from beer_flwr.errors import MissingExtraError

if find_spec("torch") is None:
    raise MissingExtraError(
        "beer_flwr.torch needs PyTorch. Install it with: pip install 'beer-flwr[torch]'",
        name="torch",
    )

from beer_flwr.torch.loop.joining import join, node_info
from beer_flwr.torch.loop.optimizer import FleetOptimizer
from beer_flwr.torch.task.torch_task import TorchTask

__all__ = ["FleetOptimizer", "TorchTask", "join", "node_info"]
