"""Refuses the models and optimizers that can be seen to evade the noise before any batch."""

from weakref import WeakSet

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from beer_flwr.errors import ConfigError
from beer_flwr.torch.shared.flat_module import FlatModule
from beer_flwr.torch.shared.optimizers import Optimizers, keeps_examples

_FIX = "opacus.validators.ModuleValidator.fix(model)"
_ONLY_PRIVATE: WeakSet[Optimizer] = WeakSet()  # their state comes from noisy gradients


def require_fitting(flat: FlatModule, optimizers: Optimizers | None) -> None:
    if keeps_examples(flat.module.parameters()):
        raise ConfigError(
            "the fleet file has [privacy], and this model has been through Opacus's make_private "
            "as well. Leave make_private out: the fleet clips, adds the noise and keeps the budget."
        )
    for name, part in flat.module.named_modules():
        if fault := _fault(part):
            raise ConfigError(f"[privacy]: {name or 'the model'!r} {fault}")
    flat.require_no_buffers()
    for wrapper in optimizers.wrappers if optimizers else ():
        raise ConfigError(
            f"[privacy]: {type(wrapper).__name__} wraps another optimizer, and would see "
            "gradients without noise. Use the inner one."
        )
    bases = optimizers.bases if optimizers else []
    states = [state for base in bases if base not in _ONLY_PRIVATE for state in base.state.values()]
    # Adagrad has a state before its first step, at step 0.
    stepped = any(float(state.get("step", bool(state))) for state in states)
    if stepped or any(p.grad is not None for p in flat.module.parameters()):
        raise ConfigError(
            "[privacy]: the model or its optimizer has trained already, and a node shares both "
            "without noise when it joins. Start from random weights or from ones that may be "
            "public, with a new optimizer and no gradients."
        )
    _ONLY_PRIVATE.update(bases)


def _fault(part: nn.Module) -> str:
    """Why a layer cannot be trained privately, as the end of a sentence. Empty if it can."""
    kind = type(part).__name__
    if isinstance(part, _BatchNorm) or getattr(part, "track_running_stats", False):
        return (
            f"is a {kind}, whose statistics mix the examples and have no noise. "
            f"Use GroupNorm or LayerNorm in its place, as {_FIX} does."
        )
    if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None:
        return "rescales the rows that a batch has used, without noise. Leave max_norm out."
    if not any(p.requires_grad for p in part.parameters()):
        return ""
    if getattr(part, "scale_grad_by_freq", False):
        return "divides by a word's count in the whole batch. Leave scale_grad_by_freq out."
    if any(p.is_complex() for p in part.parameters(recurse=False)):
        return "has a complex parameter. Keep its real and imaginary parts as a real tensor."
    if isinstance(part, nn.RNNBase | nn.MultiheadAttention):
        return f"is a {kind}, which hides each example's gradient. {_FIX} replaces it."
    if isinstance(part, torch.jit.ScriptModule):
        return "is scripted, which hides each example's gradient. Use the plain module."
    return ""
