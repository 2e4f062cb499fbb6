"""Each example's gradient, from what one forward and backward pass shows of each layer.

Opacus has the formulas for the common layers, and torch.func serves for the rest. A linear
layer's gradients stay factored where they can, which spares a weight matrix for each example.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from opacus import GradSampleModule
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.utils.hooks import RemovableHandle

from beer_flwr.errors import ConfigError

FREEZE_IT = "Freeze that layer, or replace it."


@dataclass(frozen=True)
class Rows:
    """One parameter's gradients. Row `i` is `values[i]`, or its outer product with `inputs[i]`."""

    values: Tensor
    inputs: Tensor | None = None

    def __add__(self, other: "Rows") -> "Rows":
        return Rows(self._whole() + other._whole())

    def norms(self) -> Tensor:
        norms = torch.linalg.vector_norm(self.values.reshape(len(self.values), -1), dim=1)
        return norms if self.inputs is None else norms * self.inputs.norm(dim=1)  # type: ignore[no-any-return]

    def sum(self, weights: Tensor) -> Tensor:
        """A row that is not finite must have a weight of 0, and then adds nothing."""
        values, weights = self.values.nan_to_num(0, 0, 0), weights.to(self.values)
        if self.inputs is None:
            return torch.tensordot(weights, values, 1)  # type: ignore[no-any-return]
        return (values * weights[:, None]).T @ self.inputs.nan_to_num(0, 0, 0)

    def _whole(self) -> Tensor:
        return self.values if self.inputs is None else self.values[..., None] * self.inputs[:, None]


class Recorder:
    """It has hooks on the model only from `start` to `stop`."""

    def __init__(self, model: nn.Module, parameters: Collection[Tensor]) -> None:
        self._parameters = set(parameters)
        self._names = {part: name or type(part).__name__ for name, part in model.named_modules()}
        self._layers = list(dict.fromkeys(self._trained_layers(model)))
        self._hooks: list[RemovableHandle] = []
        self._passes: list[tuple[nn.Module, tuple[Any, ...], dict[str, Any], Tensor]] = []

    def start(self) -> None:
        self.stop()
        self._passes = []

        def forward(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            if layer not in self._names or not torch.is_grad_enabled():
                return None
            if not isinstance(output, Tensor):
                raise self._unsupported(layer, "its output is not one tensor")
            if output._is_view():  # changing a view in place would drop the hook
                output = output.clone()
            if output.requires_grad:
                output.register_hook(partial(self._backward, self._passes, layer, args, kwargs))
            return output

        self._hooks = [
            layer.register_forward_hook(forward, with_kwargs=True, prepend=True)
            for layer in self._layers
        ]

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @torch.no_grad()
    def gradients(self, rows: int) -> dict[Tensor, Rows]:
        """Of the loss's terms, if it is their mean. Parameters that it did not reach are absent."""
        self.stop()
        found: dict[Tensor, Rows] = {}
        while self._passes:
            layer, args, kwargs, backprops = self._passes.pop()
            if backprops.shape[:1] != (rows,):
                shape = tuple(backprops.shape)
                raise self._unsupported(
                    layer,
                    f"its output has the shape {shape}, where the batch has {rows} examples. "
                    "Each layer must get the whole batch, along its first axis",
                )
            with torch.autocast(backprops.device.type, enabled=False):
                own = self._of_layer(layer, args, kwargs, backprops.float() * rows)
            for p in own.keys() & self._parameters:
                found[p] = found[p] + own[p] if p in found else own[p]
        return found

    @staticmethod
    def _backward(passes: list[Any], layer: nn.Module, args: Any, kwargs: Any, by: Tensor) -> None:
        passes.append((layer, args, kwargs, by))

    def _of_layer(
        self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], backprops: Tensor
    ) -> dict[Tensor, Rows]:
        if sampler := GradSampleModule.GRAD_SAMPLERS.get(type(layer)):
            inputs = [_widened(each) for each in (*args, *kwargs.values()) if each is not None]
            if type(layer) is nn.Linear and backprops.ndim == 2:
                bias: dict[Tensor, Rows] = (
                    {} if layer.bias is None else {layer.bias: Rows(backprops)}
                )
                return {layer.weight: Rows(backprops, inputs[0]), **bias}
            return {p: Rows(g.float()) for p, g in sampler(layer, inputs, backprops).items()}
        try:
            return _by_vmap(layer, args, kwargs, backprops)
        except (RuntimeError, ValueError) as error:
            raise self._unsupported(layer, f"torch.func cannot run it: {error}") from None

    def _trained_layers(self, part: nn.Module) -> Iterator[nn.Module]:
        """A module with parameters of its own is taken whole, with its children."""
        below = {p for child in part.children() for p in child.parameters()}
        if set(part.parameters(recurse=False)) - below & self._parameters:
            yield part
        else:
            for child in part.children():
                yield from self._trained_layers(child)

    def _unsupported(self, layer: nn.Module, why: str) -> ConfigError:
        return ConfigError(
            f"[privacy] cannot tell the examples' gradients apart in {self._names[layer]!r}: "
            f"{why.rstrip('.')}. {FREEZE_IT}"
        )


def _by_vmap(
    layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], backprops: Tensor
) -> dict[Tensor, Rows]:
    trained = {name: p for name, p in layer.named_parameters() if p.requires_grad}
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    batched = {
        key: value.detach()
        for key, value in given.items()
        if isinstance(value, Tensor) and value.shape[:1] == backprops.shape[:1]
    }

    def term(values: dict[str, Tensor], example: dict[Any, Tensor], by: Tensor) -> Tensor:
        own = given | {key: value[None] for key, value in example.items()}
        positional = tuple(own.pop(index) for index in range(len(args)))
        return (functional_call(layer, values, positional, own)[0] * by).sum()  # type: ignore[no-any-return]

    values = {name: p.detach() for name, p in trained.items()}
    rows = vmap(grad(term), in_dims=(None, 0, 0))(values, batched, backprops)
    return {p: Rows(rows[name].float()) for name, p in trained.items()}


def _widened(value: Any) -> Any:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.detach().float() if is_float else value
