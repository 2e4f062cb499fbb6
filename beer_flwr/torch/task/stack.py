"""The gradients of a whole fleet in one pass, through torch.func.vmap, for the vector engine."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.func import functional_call, vmap

from beer_flwr.core.layout import Array, Role
from beer_flwr.tasks import Stack
from beer_flwr.torch.shared.tensors import to_array, to_tensor
from beer_flwr.torch.task.batches import SplitBatch
from beer_flwr.torch.task.gradients import ModuleGradients

log = logging.getLogger(__name__)


def stack_of(tasks: Sequence[ModuleGradients]) -> Stack | None:
    """All nodes' tasks as one. None unless their modules are alike and keep no state."""
    first = tasks[0].flat
    shared = {tensor.name for tensor in first.layout.tensors} - {*first.names(Role.BUFFER)}
    own = {name for name, _ in (*first.module.named_parameters(), *first.module.named_buffers())}
    alike = all(_settings(task.flat.module) == _settings(first.module) for task in tasks)
    is_real = not any(p.is_complex() for p in first.trained.values())
    return VmapStack(tasks) if alike and is_real and own <= shared else None


def _settings(model: nn.Module) -> list[object]:
    """Each part's class and plain attributes, such as its mode or its rate of dropout."""
    return [
        (
            type(part),
            key,
            id(value) if isinstance(value, torch.Tensor | np.ndarray) else repr(value),
        )
        for part in model.modules()
        for key, value in vars(part).items()
        if key[0] != "_"
    ]


class VmapStack:
    """Runs the first node's module on all nodes' weights. Each keeps its loader and its loss."""

    def __init__(self, tasks: Sequence[ModuleGradients]) -> None:
        self._tasks, self._trained = tasks, tasks[0].flat.trained
        self._vectorized = True

    def gradient(self, parameters: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        batches = [task.next_batch() for task in self._tasks]
        if self._vectorized:
            try:
                return self._together(batches, parameters)
            except Exception as error:  # a fault of the user's own comes up again below
                log.info("vmap cannot run this model, so nodes take turns: %s", error)
                self._vectorized = False
                for task in self._tasks:
                    task.flat.module.zero_grad()
        losses, gradients = zip(
            *(
                task.gradient_on(batch, self._of_node(index, parameters))
                for index, (task, batch) in enumerate(zip(self._tasks, batches, strict=True))
            ),
            strict=True,
        )
        return np.array(losses), {n: np.stack([g[n] for g in gradients]) for n in self._trained}

    @torch.enable_grad()
    def _together(
        self, batches: Sequence[SplitBatch], parameters: Mapping[str, Array]
    ) -> tuple[Array, dict[str, Array]]:
        self._tasks[0].load(self._of_node(0, parameters))  # for its frozen tensors
        weights = {
            name: to_tensor(parameters[name]).to(p.device, p.dtype).requires_grad_()
            for name, p in self._trained.items()
        }
        by_shape = defaultdict(list)  # an epoch's last batch may be short
        for index, batch in enumerate(batches):
            by_shape[tuple(v.shape for v in (*batch.args, *batch.kwargs.values()))].append(index)
        outputs: dict[int, torch.Tensor] = {}
        for nodes in by_shape.values():
            own = weights if len(by_shape) == 1 else {n: w[nodes] for n, w in weights.items()}
            stacked = self._forward(own, [batches[index] for index in nodes])
            outputs |= dict(zip(nodes, stacked.unbind(), strict=True))
        losses = torch.stack(
            [task.loss_of(outputs[i], batches[i].target) for i, task in enumerate(self._tasks)]
        )
        losses.sum().backward()  # type: ignore[no-untyped-call]
        self._tasks[0].flat.require_constant()
        if any(p.grad is not None for task in self._tasks for p in task.flat.trained.values()):
            raise ValueError("the loss reads the module's parameters by itself")
        for flat in (task.flat for task in self._tasks):
            flat.idle = {flat.trained[name] for name, w in weights.items() if w.grad is None}
        return to_array(losses), {
            name: to_array(torch.zeros_like(w) if w.grad is None else w.grad.to_dense())
            for name, w in weights.items()
        }

    def _forward(self, weights: dict[str, torch.Tensor], batches: Sequence[SplitBatch]) -> Any:
        args = tuple(torch.stack(each) for each in zip(*(b.args for b in batches), strict=True))
        kwargs = {key: torch.stack([b.kwargs[key] for b in batches]) for key in batches[0].kwargs}
        forward = partial(functional_call, self._tasks[0].flat.module)
        return vmap(forward, randomness="different")(weights, args, kwargs)

    def _of_node(self, index: int, parameters: Mapping[str, Array]) -> dict[str, Array]:
        return {**parameters, **{name: parameters[name][index, ...] for name in self._trained}}
