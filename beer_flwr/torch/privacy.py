"""With the user's own Opacus optimizer, nothing may leave the node before its noise."""

from collections.abc import Iterable

import torch

from beer_flwr.core.layout import Role
from beer_flwr.errors import ConfigError
from beer_flwr.torch.mirror import Mirror


def require_noise_first(mirror: Mirror, *, wrapped: bool) -> None:
    """For a model that keeps each example's gradient. A wrapper is what adds the noise."""
    if not wrapped:
        raise ConfigError(
            "the model keeps each example's gradient, as for private training, but this step would "
            "share a gradient without noise. Call make_private before `join`, give `join` the "
            "DPOptimizer, and call step() on the optimizer that `join` yields."
        )
    require_no_averaged_buffers(mirror)


def require_no_averaged_buffers(mirror: Mirror) -> None:
    for name in mirror.names(Role.BUFFER):
        raise ConfigError(
            f"{name!r} would be averaged without the noise of private training. Pass "
            f"constant=[{name!r}] if it never changes, or else remove it."
        )


def make_examples_finite(parameters: Iterable[torch.Tensor]) -> None:
    """One example's NaN would pass the clipping, and the skipped batch would give it away."""
    for p in parameters:
        kept = getattr(p, "grad_sample", None)
        for gradients in kept if isinstance(kept, list) else [kept]:
            if isinstance(gradients, torch.Tensor):
                gradients.nan_to_num_(0, 0, 0)
