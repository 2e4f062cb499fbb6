"""Giving a scheduler that was made for a run's earlier length the present one."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

_HUGGING_FACE = "num_training_steps"


def resizings(scheduler: LRScheduler, ends: Mapping[int, int]) -> list[Callable[[], None]]:
    """`ends` maps each count of steps at which the run has ever been to end to the present one."""
    found: list[Callable[[], None]] = []
    for start, length, resize in _lengths(scheduler, 0):
        end = start + length
        # Scripts often add a step, or leave one out.
        near = next((each for each in (end, end - 1, end + 1) if each in ends), None)
        if near is not None and ends[near] != near and ends[near] - near + length > 0:
            found.append(partial(resize, length + ends[near] - near))
    return found


def _lengths(scheduler: Any, start: int) -> Iterator[tuple[int, int, Callable[[int], None]]]:
    """Where each part that runs to the end begins, its length, and how to set that."""
    match scheduler:
        case lr_scheduler.SequentialLR():
            yield from _lengths(scheduler._schedulers[-1], [start, *scheduler._milestones][-1])
        case lr_scheduler.CosineAnnealingLR():
            yield start, scheduler.T_max, partial(setattr, scheduler, "T_max")
        case lr_scheduler.LinearLR() if scheduler.start_factor < scheduler.end_factor:
            pass  # a warm-up
        case lr_scheduler.LinearLR() | lr_scheduler.PolynomialLR():
            yield start, scheduler.total_iters, partial(setattr, scheduler, "total_iters")
        case lr_scheduler.OneCycleLR():
            yield start, scheduler.total_steps, partial(_resize_cycle, scheduler)
        case lr_scheduler.LambdaLR():
            for rule in scheduler.lr_lambdas:
                if _HUGGING_FACE in (given := getattr(rule, "keywords", {})):
                    yield start, given[_HUGGING_FACE], partial(given.__setitem__, _HUGGING_FACE)


def _resize_cycle(scheduler: Any, length: int) -> None:
    """Phase `n` ends `n` steps before its share of the length, and the last one step before."""
    *phases, last = scheduler._schedule_phases
    for number, phase in enumerate(phases, 1):
        phase["end_step"] = (phase["end_step"] + number) * length / scheduler.total_steps - number
    last["end_step"], scheduler.total_steps = length - 1, length
