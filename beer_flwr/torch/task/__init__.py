"""TorchTask, which `beer simulate` and `beer client` run in place of a training loop."""

from beer_flwr.torch.task.torch_task import TorchTask

__all__ = ["TorchTask"]
