"""With the user's own Opacus optimizer, nothing may leave the node before its noise."""

import os
import sys
from collections.abc import Iterable

import torch

from beer_flwr.errors import ConfigError
from beer_flwr.torch.shared.flat_module import FlatModule
from beer_flwr.torch.shared.objects import instances
from beer_flwr.torch.shared.optimizers import Optimizers

_TWISTER = slice(24, 24 + 624 * 8)  # the words of the Mersenne Twister, in a generator's state


def require_noise_first(flat: FlatModule, *, wrapped: bool) -> None:
    """Refuses a step of an Opacus model that no wrapper, and so no noise, comes before."""
    if not wrapped:
        raise ConfigError(
            "the model keeps each example's gradient, as for private training, but this step would "
            "share a gradient without noise. Call make_private before `join`, give `join` the "
            "DPOptimizer, and call step() on the optimizer that `join` yields."
        )
    flat.require_no_buffers()


def make_examples_finite(parameters: Iterable[torch.Tensor]) -> None:
    """Zeroes values that are not finite. A skipped batch would give their example away."""
    for p in parameters:
        samples = getattr(p, "grad_sample", None)
        for gradients in samples if isinstance(samples, list) else [samples]:
            if isinstance(gradients, torch.Tensor):
                gradients.nan_to_num_(0, 0, 0)


def draw_in_secret(optimizers: Optimizers, device: torch.device) -> None:
    """Takes Opacus's noise and samples off torch's global generator.

    Scripts seed that. Others could then subtract the noise, and a restart would repeat it.
    """
    users = [(each, device) for each in optimizers.wrappers]
    if samplers := sys.modules.get("opacus.utils.uniform_sampler"):
        # Nothing that `join` is given leads to the loader.
        kind, cpu = samplers.UniformWithReplacementSampler, torch.device("cpu")
        users += [(each, cpu) for each in instances(kind)]
    for each, place in users:
        if getattr(each, "generator", True) is None:
            each.generator = _secret_generator(place)


def _secret_generator(device: torch.device) -> torch.Generator:
    generator = torch.Generator(device).manual_seed(int.from_bytes(os.urandom(8)))
    if device.type == "cpu":  # there only 32 bits of a seed count, and those can all be tried
        state = generator.get_state()
        words = bytearray(os.urandom(len(state[_TWISTER])))
        state[_TWISTER] = torch.frombuffer(words, dtype=torch.uint8)
        generator.set_state(state)
    return generator
