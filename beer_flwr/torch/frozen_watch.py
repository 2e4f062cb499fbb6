"""Noticing that a tensor changes although it was shared only once."""

import zlib

import torch

from beer_flwr.core.layout import Role
from beer_flwr.errors import ConfigError
from beer_flwr.torch.mirror import Mirror


class FrozenWatch:
    """A change through `.data` leaves no trace in torch, so this compares the values.

    A frozen base can be large, so it does that at steps 1, 2, 4, 8 and so on, and at the last.
    """

    def __init__(self, mirror: Mirror) -> None:
        self._mirror, self._steps = mirror, 0
        self.note()

    def note(self) -> None:
        """The present values are the fleet's."""
        self._checksums = {n: _checksum(self._mirror[n]) for n in self._mirror.names(Role.FROZEN)}

    def check(self, *, last: bool = False) -> None:
        """At each step."""
        self._steps += 1
        if last or self._steps.bit_count() == 1:
            for name, checksum in self._checksums.items():
                if _checksum(self._mirror[name]) != checksum:
                    raise ConfigError(f"{name!r} has changed, but {self._remedy(name)}")

    def _remedy(self, name: str) -> str:
        if self._mirror[name].requires_grad:
            return "the fleet trains only the parameters of the optimizers that it was given."
        return (
            "it is not trained, so the nodes share it only at the start. Pass "
            f"averaged=[{name!r}] to average it in every round, or local=[{name!r}] to let each "
            "node keep its own."
        )


def _checksum(tensor: torch.Tensor) -> int:
    content = tensor.detach().cpu().contiguous().view(-1)
    return zlib.crc32(content.view(torch.uint8).numpy().data) if content.numel() else 0
