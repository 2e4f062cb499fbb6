"""Each example's gradient, from the inputs and output gradients of the trained layers.

A layer is run again on each example alone, and autograd differentiates that. So no formula can
disagree with torch, and no trained layer can carry one example's gradient into another's. A linear
layer's gradients stay factored where they can, which spares a weight matrix for each example.
"""

import copy
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from beer_flwr.errors import ConfigError

warnings.filterwarnings("ignore", "There is a performance drop because we have not yet implemented")

FREEZE_IT = "Freeze that layer, or replace it."
_VALUES_AT_ONCE = 2**22  # This bounds the memory of the copies in float64.


@dataclass(frozen=True)
class Gradients:
    """One parameter's gradient for each example `i`: the outer product of `left[i]` and `right[i]`.

    Norms and sums are taken in float64, which neither autocast nor TF32 rounds, and in which no
    square of a float32 overflows.
    """

    left: Tensor
    right: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Gradients":
        return cls(values.new_ones(len(values), 1), values.reshape(len(values), -1))

    def __add__(self, other: "Gradients") -> "Gradients":
        mine, theirs = ((g.left[:, :, None] * g.right[:, None]).flatten(1) for g in (self, other))
        return Gradients.of(mine + theirs)

    def norms(self) -> Tensor:
        return torch.cat([a.norm(dim=1) * b.norm(dim=1) for a, b in self._pieces()]).cpu()

    def sum(self, weights: Tensor) -> Tensor:
        """The weighted sum, flat. A gradient that is not finite must have a weight of 0."""
        scaled = Gradients(_wide(self.left) * weights.to(_wide(self.left))[:, None], self.right)
        products = (a.nan_to_num(0, 0, 0).T @ b.nan_to_num(0, 0, 0) for a, b in scaled._pieces())
        return sum(products, torch.tensor(0.0)).flatten().cpu()

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        rows = max(1, _VALUES_AT_ONCE // self.right.shape[1])
        left, right = torch.split(self.left, rows), torch.split(self.right, rows)
        return zip(map(_wide, left), map(_wide, right), strict=True)


def _wide(values: Tensor) -> Tensor:
    return (values.cpu() if values.is_mps else values).double()  # Apple's GPUs have no float64.


class GradientRecorder:
    """Records a batch's passes through the trained layers, by hooks that end with `hooks`."""

    def __init__(self, model: nn.Module, parameters: Collection[Tensor], hooks: ExitStack) -> None:
        self._parameters = {p for p in parameters if p.requires_grad}
        self._names = {part: name or type(part).__name__ for name, part in model.named_modules()}
        self._passes: list[tuple[nn.Module, dict[str, Tensor], Any, Any, Tensor]] = []

        def record(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            if layer not in self._names or not torch.is_grad_enabled():
                return None
            if not isinstance(output, Tensor):
                raise self._unsupported(layer, "its output is not one tensor")
            if output._is_view():  # Changing a view in place would drop the hook.
                output = output.clone()
            values = {n: p.detach() for n, p in layer.named_parameters() if p.requires_grad}
            if values and output.requires_grad:  # The loop may just have frozen the layer.
                output.register_hook(
                    lambda by: self._passes.append((layer, values, args, kwargs, by))
                )
            return output

        for layer in set(self._trained_layers(model)):
            hooks.enter_context(layer.register_forward_hook(record, with_kwargs=True, prepend=True))

    @torch.no_grad()
    def gradients(self, rows: int) -> dict[Tensor, Gradients]:
        """Each example's gradient, for a loss that is a mean. Unused parameters are absent."""
        found: dict[Tensor, Gradients] = {}
        while self._passes:
            layer, values, args, kwargs, backprops = self._passes.pop()
            if backprops.shape[:1] != (rows,):
                raise self._unsupported(
                    layer,
                    f"its output has the shape {tuple(backprops.shape)}, where the batch has "
                    f"{rows} examples. Each layer must get the whole batch, along its first axis",
                )
            try:
                with torch.autocast(backprops.device.type, enabled=False):
                    own = _of_layer(layer, values, args, kwargs, backprops.float() * rows)
            except (RuntimeError, ValueError) as error:
                raise self._unsupported(layer, f"it cannot run on one example: {error}") from None
            for p in own.keys() & self._parameters:
                found[p] = found[p] + own[p] if p in found else own[p]
        return found

    def _trained_layers(self, part: nn.Module) -> Iterator[nn.Module]:
        """The outermost modules that have trained parameters of their own."""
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


def _of_layer(
    layer: Any,
    values: dict[str, Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    backprops: Tensor,
) -> dict[Tensor, Gradients]:
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    first = next(iter(given.values()), backprops)
    linear = type(layer).forward is nn.Linear.forward and isinstance(layer.weight, nn.Parameter)
    if linear and backprops.ndim == 2:
        return {
            layer.weight: Gradients(backprops, first.detach()),
            layer.bias: Gradients.of(backprops),
        }
    if isinstance(layer, nn.EmbeddingBag) and first.ndim == 1:
        raise ValueError("offsets join the examples in one row. Give it a padded row for each")
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        layer = copy.copy(layer)
        layer.sparse = False  # vmap has no sparse tensors.
    dtype = next(layer.parameters()).dtype  # Under autocast its inputs may have another.
    batched = {
        key: value.detach().to(dtype) if value.is_floating_point() else value
        for key, value in given.items()
        if isinstance(value, Tensor) and value.shape[:1] == backprops.shape[:1]
    }

    def term(values: dict[str, Tensor], example: dict[Any, Tensor], by: Tensor) -> Any:
        own = given | {key: value[None] for key, value in example.items()}
        positional = tuple(own.pop(index) for index in range(len(args)))
        return (functional_call(layer, values, positional, own)[0] * by).sum()

    rows = vmap(grad(term), in_dims=(None, 0, 0))(values, batched, backprops)
    return {layer.get_parameter(name): Gradients.of(each) for name, each in rows.items()}


def norms_of(found: Collection[Gradients]) -> Tensor:
    """The norm of each example's whole gradient."""
    return torch.stack([each.norms() for each in found]).square().sum(0).sqrt()
