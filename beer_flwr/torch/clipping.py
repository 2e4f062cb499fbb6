"""Moving a loop's calls of torch's clip functions to the fleet's gradient, as under DDP.

The nodes' gradients add up to zero at the optimum. Clipped one by one they no longer do, and the
fleet would settle somewhere else.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from beer_flwr.torch.detours import detour

_SAME_NORM = 0.01  # in bfloat16, a norm is rounded by about half of this
_WATCHES: set["ClipWatch"] = set()
_UNWATCHED = ContextVar("unwatched", default=False)  # one of torch's clips calls another


@dataclass(frozen=True)
class Clip:
    parameters: Sequence[Tensor]
    limit: float
    norm_type: float | None = 2.0  # None clips each value

    def apply(self) -> None:
        with _unwatched():
            if self.norm_type is not None:
                nn.utils.clip_grad_norm_(self.parameters, self.limit, self.norm_type)
            elif any(p.grad is not None for p in self.parameters):
                nn.utils.clip_grad_value_(self.parameters, self.limit)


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


@contextmanager
def _unwatched() -> Iterator[None]:
    token = _UNWATCHED.set(True)
    try:
        yield
    finally:
        _UNWATCHED.reset(token)


@cache
def _intercept() -> None:
    for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
        if hasattr(nn.utils, name):  # the last came with torch 2.6
            detour(getattr(nn.utils, name), _watched)


def _watched(
    real: Callable[..., Any], /, parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any
) -> Any:
    if not _WATCHES or _UNWATCHED.get():  # torch.compile cannot trace the second
        return real(parameters, *args, **kwargs)
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    watch = next((each for each in list(_WATCHES) if each.knows(listed)), None)
    run = partial(real, listed, *args, **kwargs)
    if not watch:
        return run()
    clip = _clip_of(listed, inspect.signature(real).bind(listed, *args, **kwargs).arguments)
    with _unwatched():
        return watch.around(clip, run) if clip else run()


def _clip_of(parameters: Sequence[Tensor], arguments: Mapping[str, Any]) -> Clip | None:
    """None if the loop has computed some other norm, which only it knows how to take."""
    if "clip_value" in arguments:
        return Clip(parameters, float(arguments["clip_value"]), None)
    if "total_norm" in arguments:
        norms = (float(_norm(p.grad)) for p in parameters if p.grad is not None)
        if not math.isclose(math.hypot(*norms), arguments["total_norm"], rel_tol=_SAME_NORM):
            return None
    return Clip(parameters, float(arguments["max_norm"]), float(arguments.get("norm_type", 2)))
