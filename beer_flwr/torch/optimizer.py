"""The optimizer that `join` hands to a training loop. Its steps are the fleet's rounds."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Role, Vector
from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import ConfigError, DivergedError
from beer_flwr.net.client import Client
from beer_flwr.protocol.exchange import Round
from beer_flwr.torch.data import Batch, cycle
from beer_flwr.torch.descent import Descent, Excursion

log = logging.getLogger(__name__)

_IDLE_BUFFER_BYTES = 4096  # a round. Less is not worth a warning
_MANY_BATCHES = 1000  # more than a loop accumulates for one step


class FleetOptimizer(Optimizer):
    """Shares its groups, state and hooks with the optimizer that it wraps.

    It does not pass on a fused optimizer's `_step_supports_amp_scaling`, so GradScaler unscales
    the gradients itself, and never calls `step` with infinite ones.
    """

    def __init__(
        self, client: Client, descent: Descent, frozen: object, examples: int | None
    ) -> None:
        """Waits until the module holds the fleet's model. `frozen` is what it holds already."""
        # Optimizer.__init__ would make groups and state of its own.
        self.wrapped = descent.optimizer
        vars(self).update({k: v for k, v in vars(self.wrapped).items() if k.endswith("_hooks")})
        self.metrics: dict[str, float] = {}  # for summary.json
        self._client = client
        self._descent = descent
        self._mirror = descent.mirror
        self._frozen = frozen
        self._examples = examples
        self._round: Round | None = None
        self._excursion: Excursion | None = None
        self._left = self._overran = self._stepped = False
        self._batches_since_step = 0
        descent.note_frozen()
        self._advance()

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.wrapped.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.wrapped.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.wrapped.defaults

    @property
    def round(self) -> int:
        """How many training rounds the model has behind it, those before this node joined too."""
        return self._round.number - 1 if self._round else self.rounds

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
        return self._round is None

    @property
    def bytes_sent(self) -> int:
        return self._client.progress().bytes_sent

    @property
    def bytes_received(self) -> int:
        return self._client.progress().bytes_received

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Cycles through `loader` until the run has ended."""
        source = cycle(loader)
        while not self.finished:
            yield next(source)
            self._batches_since_step += 1
            if self._batches_since_step == _MANY_BATCHES:
                log.warning(
                    "%d batches have passed without a step, and the fleet is waiting. "
                    "Does the loop call step()? Does a GradScaler skip it for a loss of NaN?",
                    _MANY_BATCHES,
                )

    def step(
        self, closure: Callable[[], Any] | None = None, *, loss: torch.Tensor | float | None = None
    ) -> Any:
        """Takes a round, or one of its local steps. The last one also closes the run.

        `loss`, or the closure's result, is what `beer status` shows for this node.
        """
        if self._left:
            raise ConfigError("this node has left the fleet. Call step() inside the `with` block.")
        self._batches_since_step = 0
        result = None
        if closure:
            with torch.enable_grad():
                loss = result = closure()
        if self._round:
            try:
                self._train(self._round, _finite_number(loss))
            except DivergedError as error:
                setting = f"the optimizer's lr (now {max(self._descent.rates().values()):g})"
                name, number = self._client.name, self.round + 1
                raise self.recipe.diverged(name, number, error, setting) from None
        else:
            self._ignore_step()
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.wrapped.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return self.wrapped.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        (self.wrapped.load_state_dict if self._left else self._descent.load_state)(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ConfigError("nodes agree on the parameters when they join. Add the group before.")

    def close(self) -> None:
        """`join` calls this when its block is left."""
        self._left = True

    def _train(self, round_: Round, loss: float | None) -> None:
        self._descent.require_still_frozen()
        gradient = self._mirror.gradient()
        if round_.recipe.local_steps > 1:
            excursion = self._local_step(round_, gradient)
            if excursion.steps < round_.recipe.local_steps:
                return
            gradient = excursion.gradient()
        self._read_buffers(round_.model.buffers)
        self._client.submit(gradient, loss, self._examples)
        del gradient  # the step frees its memory
        self._advance()

    def _local_step(self, round_: Round, gradient: Vector) -> Excursion:
        if not is_finite(gradient):
            raise DivergedError("its gradient is not finite")
        if self._excursion is None:
            self._excursion = Excursion(self._descent, round_)
        self._excursion.step(gradient)
        return self._excursion

    def _read_buffers(self, buffers: Vector) -> None:
        views = self._mirror.layout.views(buffers, Role.BUFFER)
        before = {} if self._stepped else {name: view.copy() for name, view in views.items()}
        self._stepped = True
        self._mirror.read(views)
        idle = [name for name, old in before.items() if np.array_equal(old, views[name])]
        if (cost := sum(views[name].nbytes for name in idle)) > _IDLE_BUFFER_BYTES:
            log.warning(
                "buffers such as %r did not change, yet cost %s bytes a round. "
                "If they never do, name them in join(..., constant=[...]).",
                *(max(idle, key=lambda name: views[name].size), f"{cost:,}"),
            )

    def _advance(self) -> None:
        self._excursion = None
        self._round = self._client.next_round()
        self._show_model()

    def _show_model(self) -> None:
        mirror = self._mirror
        model = self._client.model
        shown = self._round.model if self._round else model
        mirror.write(mirror.layout.views(shown.x) | mirror.layout.views(shown.buffers, Role.BUFFER))
        if model.frozen is not self._frozen:
            mirror.write(model.frozen)
            self._frozen = model.frozen = mirror.arrays(Role.FROZEN)  # the module's copy will do
            self._descent.note_frozen()

    def _ignore_step(self) -> None:
        if not self._overran:
            log.warning(
                "the run has ended, so step() no longer changes the model. Loop over "
                "optimizer.batches(loader), or stop once optimizer.finished is true."
            )
        self._overran = True
        self._show_model()  # the forward pass may have moved its buffers


def _finite_number(loss: torch.Tensor | float | None) -> float | None:
    value = float(loss.detach().mean()) if isinstance(loss, torch.Tensor) else loss
    return float(value) if value is not None and math.isfinite(value) else None
