"""The Task interface, ways to split data over nodes, and the built-in task."""

from beer_flwr.tasks.partition import partition
from beer_flwr.tasks.task import NodeInfo, Stack, Task

__all__ = ["NodeInfo", "Stack", "Task", "partition"]
