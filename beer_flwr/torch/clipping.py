"""Moving a loop's `clip_grad_norm_` and `clip_grad_value_` to the fleet's gradient, as under DDP.

The nodes' gradients add up to zero at the optimum. Clipped one by one they no longer do, and the
fleet would settle somewhere else.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

_BY_NORM, _BY_VALUE = inspect.unwrap(clip_grad_norm_), inspect.unwrap(clip_grad_value_)
_WATCHES: set["ClipWatch"] = set()


@dataclass(frozen=True)
class Clip:
    parameters: Sequence[Tensor]
    limit: float
    norm_type: float | None = 2.0  # None clips each value

    @torch.no_grad()
    def apply(self) -> None:
        if self.norm_type is not None:
            _BY_NORM(self.parameters, self.limit, self.norm_type)
        elif any(p.grad is not None for p in self.parameters):
            _BY_VALUE(self.parameters, self.limit)


def limits_of(clips: Sequence[Clip]) -> dict[str, float]:
    return {f"clip.{number}": clip.limit for number, clip in enumerate(clips)}


def with_limits(
    clips: Sequence[Clip], limits: Mapping[str, float], everything: Iterable[Tensor]
) -> list[Clip]:
    """For a limit that only the others' loops have, it assumes the usual clip."""
    usual = Clip(list(everything), 0)
    names = takewhile(limits.__contains__, (f"clip.{number}" for number in count()))
    return [
        replace(clips[number] if number < len(clips) else usual, limit=limits[name])
        for number, name in enumerate(names)
    ]


class ClipWatch:
    """The loop's clip does take place, and `undone` goes back on it only if it was the last change.

    A loop that goes on to add noise, for one, relies on its own gradient being clipped.
    """

    def __init__(self, shared: Collection[Tensor]) -> None:
        self._shared = set(shared)
        self._clips: list[Clip] = []
        self._unclipped: dict[Tensor, Tensor] = {}
        self._norms: dict[Tensor, Tensor] = {}  # of the gradients, as the last clip left them

    @contextmanager
    def watching(self) -> Iterator[None]:
        _intercept()
        _WATCHES.add(self)
        try:
            yield
        finally:
            _WATCHES.remove(self)
            self._forget()

    @contextmanager
    def undone(self) -> Iterator[list[Clip]]:
        """Meanwhile the gradients are as they were before the clips that this gives."""
        self._forget_if_changed()
        clips, clipped = self._clips, {p: p.grad for p in self._unclipped}
        try:
            for p in clipped:
                p.grad = self._unclipped[p]
            self._forget()
            yield clips
        finally:
            for p, gradient in clipped.items():
                p.grad = gradient

    def around(self, clip: Clip, run: Callable[[], Any]) -> Any:
        shared = [p for p in clip.parameters if p in self._shared]
        gradients = {p: p.grad for p in shared if p.grad is not None}
        self._forget_if_changed()
        for p in gradients.keys() - self._unclipped.keys():
            self._unclipped[p] = gradients[p].clone()
        result = run()
        self._norms |= {p: _norm(gradient) for p, gradient in gradients.items()}
        self._clips.append(replace(clip, parameters=shared))
        return result

    def knows(self, parameters: Iterable[Tensor]) -> bool:
        return not self._shared.isdisjoint(parameters)

    def _forget_if_changed(self) -> None:
        """By value, since a write through `.data` leaves no other trace."""
        for p, norm in self._norms.items():
            if p.grad is None or not _norm(p.grad).isclose(norm, 0, 0, equal_nan=True):
                self._forget()
                return

    def _forget(self) -> None:
        self._clips, self._unclipped, self._norms = [], {}, {}


def _norm(gradient: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(gradient.to_dense().float())
    return norm


@cache
def _intercept() -> None:
    """Inside torch's no_grad wrappers, so that it does not matter how a script imports them."""
    for public, real in ((clip_grad_norm_, _BY_NORM), (clip_grad_value_, _BY_VALUE)):
        for cell in public.__closure__ or ():
            if cell.cell_contents is real:
                cell.cell_contents = _watched(real)


def _watched(real: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(real)

    def clip(parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        watch = next((each for each in list(_WATCHES) if each.knows(listed)), None)
        if not watch:
            return real(listed, *args, **kwargs)
        given = signature.bind(listed, *args, **kwargs).arguments
        if real is _BY_VALUE:
            call = Clip(listed, float(given["clip_value"]), None)
        else:
            call = Clip(listed, float(given["max_norm"]), float(given.get("norm_type", 2)))
        return watch.around(call, lambda: real(listed, *args, **kwargs))

    return clip
