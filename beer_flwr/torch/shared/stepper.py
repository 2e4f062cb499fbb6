"""Running the user's optimizers on the node's float32 model, whatever the module's dtype."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from beer_flwr.core.layout import Vector
from beer_flwr.core.step.decision import Decision, Settings
from beer_flwr.torch.shared.flat_module import FlatModule
from beer_flwr.torch.shared.group_settings import GroupSettings
from beer_flwr.torch.shared.objects import set_until
from beer_flwr.torch.shared.optimizers import Optimizers
from beer_flwr.torch.shared.tensors import as_real, converted, shaped_like

Tensors = Mapping[Tensor, Tensor]
"""A tensor for each of some parameters, such as its gradient."""


class Stepper:
    """Takes the real steps of the user's optimizers, on gradients that it is given.

    For a parameter of another dtype they step a float32 copy, its master. While the node trains,
    their own state is float32 too.
    """

    def __init__(
        self, flat: FlatModule, optimizers: Optimizers, max_grad_norm: float | None
    ) -> None:
        self.flat, self.optimizers = flat, optimizers
        self.groups = GroupSettings(flat, optimizers, max_grad_norm)
        self.convert_state(wide=True)

    @torch.no_grad()
    def descend(self, x: Vector, v: Vector, lr_factor: float, decision: Decision | None) -> None:
        """Moves `x` as the optimizers would for the gradient `v`, whose memory they get."""
        flat = self.flat
        if x is not flat.loaded:  # else the module keeps what the loop has written there since
            flat.write(flat.layout.views(x))
        flat.loaded, masters, gradients = None, flat.masters(x), {}
        for place, (p, part) in enumerate(flat.parts(v).items()):
            # On a graph it follows its neighbours, unless the loop has frozen it.
            is_idle = decision.idle >> place & 1 if decision else p in flat.idle
            if not is_idle or (not decision and p.requires_grad and part.any()):
                gradients[p] = shaped_like(p, part)
        with self.mastering(masters):
            self.step(gradients, lr_factor, decision.settings if decision else {})
        flat.store_weights(x, masters)

    @contextmanager
    def mastering(self, masters: Tensors) -> Iterator[None]:
        """In the block, each parameter is its float32 master. Afterwards it has that, rounded."""
        with torch.no_grad():
            for p, master in masters.items():
                # Has the loop written to it? For half precision, torch.equal is slower than this.
                if as_real(converted(master, p.dtype).sub_(p)).abs_().sum():
                    torch.where(p == master.to(p.dtype), master, p.to(master.dtype), out=master)
            with _swapped(masters):
                yield
            for p, master in masters.items():
                p.copy_(master)

    @torch.no_grad()
    def step(self, gradients: Tensors, lr_factor: float, fleet: Settings) -> None:
        """Steps the parameters that have `gradients`, and no others.

        `fleet` has the settings that a mesh has decided. If it is empty, the node's own hold.
        """
        with self.optimizers.holding(gradients), ExitStack() as undo:
            for p in self.optimizers.parameters:
                set_until(undo, p, "grad", None)
            for p, gradient in gradients.items():
                if getattr(p, "grad_dtype", None) not in (None, gradient.dtype):
                    set_until(undo, p, "grad_dtype", None)
                set_until(undo, p, "grad", gradient)
            if limit := fleet.get("max_grad_norm") if fleet else self.groups.max_grad_norm:
                nn.utils.clip_grad_norm_(list(gradients), limit)
            for base, own in self.optimizers.parameters_of.items():
                for p in own.intersection(gradients) if isinstance(base, SparseAdam) else ():
                    p.grad = gradients[p] if gradients[p].is_sparse else gradients[p].to_sparse(1)
                if not own.isdisjoint(gradients):
                    with self.groups.set_to(base, fleet, lr_factor):
                        self.optimizers.real_steps.get(base, base.step)()

    def load_state(self, base: Optimizer, state_dict: dict[str, Any]) -> None:
        """As `base.load_state_dict`, but it keeps float32 and the optimizer's own objects.

        That would round the state to the module's dtype. It would also make new groups and a new
        state, while a wrapper may hold on to the old ones.
        """
        groups, state = base.param_groups, base.state
        with _swapped(self.flat.masters(np.empty(self.flat.layout.size(), np.float32))):
            base.load_state_dict(state_dict)
        for group, loaded in zip(groups, base.param_groups, strict=True):
            group.update(loaded)
        entries = dict(base.state)
        state.clear()
        state.update(entries)
        base.param_groups, base.state = groups, state
        self.convert_state(wide=True)

    def convert_state(self, *, wide: bool) -> None:
        """Converts the optimizers' state to float32 if `wide`, and else to their parameters'."""
        for base in self.optimizers.bases:
            for p in base.state.keys() & self.flat.trained.values():
                state, dtype = base.state[p], torch.float32 if wide else p.dtype.to_real()
                for key, value in state.items():
                    if key == "step" or not (torch.is_tensor(value) and value.is_floating_point()):
                        continue
                    if value.shape == p.shape:  # fused kernels need the parameter's strides
                        state[key] = torch.empty_like(p, dtype=dtype).copy_(value.to_dense())
                    elif value.ndim:
                        state[key] = value.to(dtype)


@contextmanager
def _swapped(masters: Tensors) -> Iterator[None]:
    with ExitStack() as undo:
        for p, master in masters.items():
            set_until(undo, p, "grad", None)  # it would no longer fit
            set_until(undo, p, "data", master)
        yield
