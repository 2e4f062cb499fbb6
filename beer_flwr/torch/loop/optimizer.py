"""The optimizer that `join` hands to a training loop. Its steps are the fleet's rounds."""

import logging
import math
import operator
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch
from torch.optim import Optimizer

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import ConfigError
from beer_flwr.torch.loop.own_opacus import make_examples_finite, require_noise_first
from beer_flwr.torch.loop.rounds import Rounds
from beer_flwr.torch.shared.data import Batch, cycle
from beer_flwr.torch.shared.extra_state import Stateful
from beer_flwr.torch.shared.objects import instances, set_until
from beer_flwr.torch.shared.optimizers import Closure, Group

if TYPE_CHECKING:
    from beer_flwr.torch.loop.private import PrivateLoop

log = logging.getLogger(__name__)

_MANY_BATCHES = 1000  # more than a loop accumulates for one step


class FleetOptimizer(Optimizer):
    """The user's optimizer as a node of the fleet. The two share their groups, state and hooks.

    It does not pass on a fused optimizer's `_step_supports_amp_scaling`, so GradScaler unscales
    the gradients itself, and never calls `step` with infinite ones.
    """

    def __init__(self, rounds: Rounds, private_loop: "PrivateLoop | None" = None) -> None:
        # Optimizer.__init__ would make groups and state of its own.
        self._rounds, self._client = rounds, rounds.client
        self._private_loop = private_loop
        self._optimizers = optimizers = rounds.stepper.optimizers
        shared = {
            k: v for k, v in vars(optimizers.bases[0]).items() if k.endswith(("_hooks", "defaults"))
        }
        vars(self).update(shared, wrapped=optimizers.as_given)
        self._in_wrapper, self._warn_once = False, cache(log.warning)
        self._batches_since_step = 0

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return self._optimizers.groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        states = [base.state for base in self._optimizers.bases]
        return ChainMap(*map(dict, states)) if len(states) > 1 else states[0]

    @property
    def metrics(self) -> dict[str, Any]:
        """Held-out metrics of the present model: for `beer status`, the best model, the summary."""
        return self._rounds.evaluation.metrics

    @metrics.setter
    def metrics(self, values: dict[str, Any]) -> None:
        self._rounds.evaluation.metrics = values

    @property
    def round(self) -> int:
        """How many training rounds the model has behind it, those before this node joined too."""
        return self._rounds.done

    @property
    def rounds(self) -> int:
        return self.recipe.rounds

    @property
    def recipe(self) -> Recipe:
        """The training settings of the run."""
        return self._client.recipe

    @property
    def finished(self) -> bool:
        """Whether the run has ended, and the module holds the final model."""
        return self._rounds.finished

    @property
    def bytes_sent(self) -> int:
        return self._client.progress().bytes_sent

    @property
    def bytes_received(self) -> int:
        return self._client.progress().bytes_received

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Cycles through `loader` until the run has ended. Under [privacy] it samples from it."""
        source = self._private_loop.batches(loader) if self._private_loop else cycle(loader)
        self._rounds.notice_loop()
        while not self.finished:
            yield next(source)
            self.end_batch()
            self._batches_since_step += 1
            if self._batches_since_step == _MANY_BATCHES:
                log.warning(
                    "%d batches have passed without a step, and the fleet is waiting. "
                    "Does the loop call step()? Does a GradScaler skip it for a loss of NaN?",
                    _MANY_BATCHES,
                )

    def step(self, closure: Closure = None, *, loss: torch.Tensor | float | None = None) -> Any:
        """Takes a round, or one of its local steps. The last one also closes the run.

        `loss`, or the closure's result, is what `beer status` shows for this node.
        """
        if not self._optimizers.real_steps:
            raise ConfigError("this node has left the fleet. Call step() inside the `with` block.")
        result, given = None, self._optimizers.given

        def evaluate() -> Any:
            nonlocal result
            with torch.enable_grad():
                self.report(result := closure() if closure else loss)
            if self._client.private:
                make_examples_finite(self._optimizers.parameters)
            return result

        # A wrapper may want to call the closure more than once.
        if not (arguments := [evaluate] if closure and len(given) == 1 else []):
            evaluate()
        for optimizer in given:
            with ExitStack() as undo:
                set_until(undo, self, "_in_wrapper", optimizer in self._optimizers.wrappers)
                optimizer.step(*arguments)
        self._restore_final()
        return result if closure else None

    def report(self, loss: torch.Tensor | float | None) -> None:
        """Names the loss of the coming step, for a loop that cannot pass it to `step`."""
        if loss is not None and not self._optimizers.private:  # a private one has no noise
            value = float(torch.as_tensor(loss, dtype=torch.float64, device="cpu").detach().mean())
            self._rounds.loss = value if math.isfinite(value) else None

    def end_batch(self) -> None:
        """Takes the step without those of several optimizers that sit this batch out."""
        if not self._private_loop:  # that must step every optimizer for every batch
            self._rounds.finish_step()
        self._restore_final()

    def keep(self, **things: Stateful) -> None:
        """Puts their `state_dict` into this node's checkpoints, and restores it after a restart."""
        for name, thing in things.items():
            self._rounds.optimizer.extra.register(name, thing)
            self._rounds.accountants.follow(name, thing)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for optimizer in self._optimizers.given:
            optimizer.zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        states: list[dict[str, Any]] = [base.state_dict() for base in self._optimizers.bases]
        return {"optimizers": states} if len(states) > 1 else states[0]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        stepper, states = self._rounds.stepper, state_dict.get("optimizers", [state_dict])
        for base, state in zip(self._optimizers.bases, states, strict=True):
            stepper.load_state(base, state)
        stepper.convert_state(wide=bool(self._optimizers.real_steps))

    def add_param_group(self, param_group: Group) -> None:
        self._optimizers.given[0].add_param_group(param_group)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._optimizers.given[0], name)

    def __setattr__(self, name: str, value: object) -> None:
        theirs = name[0] != "_" and name != "step" and name in vars(self._optimizers.given[0])
        object.__setattr__(self._optimizers.given[0] if theirs else self, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A copy or a pickle is one of the user's optimizer, and is no member of the fleet."""
        return operator.getitem, ([self.wrapped], 0)

    def step_of_base(self, base: Optimizer, closure: Closure) -> Any:
        """Inside `join`, this takes the place of an innermost optimizer's own `step`."""
        with torch.enable_grad():
            self.report(result := closure() if closure else None)
        self._batches_since_step = 0
        if self.finished:
            self._warn_once(
                "the run has ended, so step() no longer changes the model. Loop over "
                "optimizer.batches(loader), or stop once optimizer.finished is true."
            )
            self._restore_final()
            return result
        if self._optimizers.private:
            require_noise_first(self._rounds.stepper.flat, wrapped=self._in_wrapper)
        if self._rounds.has_scaler is None:
            self._rounds.has_scaler = self._keep_scaler()
        if not self._private_loop or self._private_loop.prepare_step(base):
            self._rounds.step(base)
        return result

    def _keep_scaler(self) -> bool:
        """Whether a GradScaler takes this step. It knows an optimizer only while it steps it."""
        ours = {id(each) for each in (self, *self._optimizers.given)}
        for scaler in instances(torch.amp.GradScaler):
            if ours & getattr(scaler, "_per_optimizer_states", {}).keys():
                if self._private_loop:
                    raise ConfigError(
                        "[privacy]: a GradScaler skips steps by gradients that have no noise. "
                        "Leave it out, and use bfloat16 or float32."
                    )
                self.keep(GradScaler=scaler)
                return True
        return False

    def _restore_final(self) -> None:
        """After the end, undoes what a wrapper or a forward pass has written to the module."""
        if self.finished:
            self._rounds.sync.load_final(self._client.model)
