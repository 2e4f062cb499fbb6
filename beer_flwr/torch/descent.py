"""Running the user's optimizers on the node's float32 model, whatever the module's dtype."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer, SparseAdam

from beer_flwr.core.layout import Vector
from beer_flwr.core.step.settings import Preferences
from beer_flwr.errors import ConfigError
from beer_flwr.torch.clipping import Clip
from beer_flwr.torch.mirror import Mirror
from beer_flwr.torch.optimizers import Optimizers


class Descent:
    """Between `widen_state` and `narrow_state`, the optimizers' own state is float32 too."""

    def __init__(self, mirror: Mirror, optimizers: Optimizers, max_grad_norm: float | None) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ConfigError(f"max_grad_norm must be above 0, not {max_grad_norm!r}.")
        self.mirror, self.optimizers = mirror, optimizers
        self.state_in_groups: frozenset[str] = frozenset()  # keys that a step changes, as Prodigy's
        self.loading = threading.Lock()  # the network thread reads the state for a joiner
        self.max_grad_norm = max_grad_norm

    @property
    def preferences(self) -> Preferences:
        """Its `lr` is the unit in which a round of several steps is measured, so it is never 0."""
        groups = self.optimizers.groups
        return Preferences(
            lr=max(float(g.get("initial_lr") or g["lr"]) for g in groups) or 1.0,
            own_optimizer=True,
            own_momentum=any(g.get("momentum") or g.get("betas", [0])[0] for g in groups),
        )

    @torch.no_grad()
    def step(
        self,
        x: Vector,
        direction: Vector,
        lr_factor: float,
        clips: Sequence[Clip] = (),
        *,
        alike: bool = False,
        spent: bool = False,
    ) -> None:
        """Moves `x`, which the module holds, as the optimizers would for that gradient.

        With `alike`, other nodes take the very same step, so nothing of this one's may decide it.
        A `spent` direction is of no further use, so the optimizers get its very memory.
        """
        mirror, trained = self.mirror, self.mirror.trained
        values, directions = mirror.layout.views(x), mirror.layout.views(direction)
        # Like any torch optimizer, pass over a parameter that nothing has a gradient for.
        moving = [
            name
            for name, p in trained.items()
            if (p.grad is not None and not alike) or directions[name].any()
        ]
        rounded = {name: values[name] for name, p in trained.items() if p.dtype != torch.float32}
        mirror.read(rounded)
        with _without_gradients(self.optimizers.parameters), self._in_float32():
            mirror.write(rounded)
            for name in moving:
                p, given = trained[name], torch.from_numpy(directions[name])
                fits = spent and (p.device, p.stride()) == (given.device, given.stride())
                p.grad = given if fits else torch.empty_like(p).copy_(given)
            for clip in clips:
                clip.apply()
            self._take(self.optimizers.cores, trained.values(), lr_factor)
            mirror.read(values)

    def can_step_in_place(self) -> bool:
        """Whether the module can stand in for the flat model and the flat gradient."""
        return len(self.optimizers.cores) == 1 and all(
            p.dtype == torch.float32 and (p.grad is None or _is_usable(p.grad))
            for p in self.mirror.trained.values()
        )

    @torch.no_grad()
    def step_in_place(self, lr_factor: float, shifts: Mapping[str, torch.Tensor]) -> None:
        """As `step` by the module's own gradients, less the copies. Then it subtracts `shifts`."""
        trained = self.mirror.trained
        with _without_gradients(set(self.optimizers.parameters).difference(trained.values())):
            self._take(self.optimizers.cores, trained.values(), lr_factor)
        for name, shift in shifts.items():
            trained[name].sub_(shift)

    @torch.no_grad()
    def step_locally(self, core: Optimizer, lr_factor: float) -> None:
        """Moves those of its parameters that stay on the node, by the node's own gradient."""
        own = self.optimizers.parameters_of[core]
        if local := [p for p in self.mirror.inventory.trained_locally.values() if p in own]:
            with _without_gradients(own.difference(local)):
                self._take([core], local, lr_factor)

    @contextmanager
    def loading_state(self) -> Iterator[None]:
        """Around a `load_state_dict`, which would round the state to the module's dtype.

        It also makes new groups and a new state, while a wrapper may hold on to the old ones.
        """
        held = [(core, core.param_groups, core.state) for core in self.optimizers.cores]
        with self.loading:
            with _without_gradients(self.optimizers.parameters), self._in_float32():
                yield
            for core, groups, state in held:
                for group, loaded in zip(groups, core.param_groups, strict=True):
                    group.update(loaded)
                entries = dict(core.state)
                state.clear()
                state.update(entries)
                core.param_groups, core.state = groups, state
            self.widen_state()

    def widen_state(self) -> None:
        self._convert_state(torch.float32)

    def narrow_state(self) -> None:
        """So that the optimizers work by themselves again."""
        self._convert_state(None)

    def _take(
        self, cores: Collection[Optimizer], parameters: Collection[torch.Tensor], lr_factor: float
    ) -> None:
        if self.max_grad_norm is not None:
            Clip(list(parameters), self.max_grad_norm).apply()
        for core in cores:
            if isinstance(core, SparseAdam):
                for p in self.optimizers.parameters_of[core]:
                    if p.grad is not None and not p.grad.is_sparse:
                        p.grad = p.grad.to_sparse(1)
            before = [dict(group) for group in core.param_groups]
            try:
                for group in core.param_groups:
                    group["lr"] = group["lr"] * lr_factor
                self.optimizers.really_step(core)
            finally:
                for group, old in zip(core.param_groups, before, strict=True):
                    group["lr"] = old["lr"]  # schedulers go on seeing the rate that they set
                    self.state_in_groups |= {k for k, v in group.items() if v is not old.get(k)}

    def _convert_state(self, dtype: torch.dtype | None) -> None:
        shared = set(self.mirror.trained.values())
        for core in self.optimizers.cores:
            for p in shared & core.state.keys():
                state = core.state[p]
                for key, value in state.items():
                    if key == "step" or not (torch.is_tensor(value) and value.is_floating_point()):
                        continue
                    if value.shape == p.shape:  # fused kernels need the parameter's strides
                        state[key] = torch.empty_like(p, dtype=dtype).copy_(value.to_dense())
                    elif value.ndim:
                        state[key] = value.to(dtype or p.dtype)

    @contextmanager
    def _in_float32(self) -> Iterator[None]:
        """Gives parameters of other dtypes blank float32 memory. They must have no gradient."""
        trained: Collection[Any] = self.mirror.trained.values()
        memory = {p: p.data for p in trained if p.dtype != torch.float32}
        grad_dtypes = {}
        try:
            for p in memory:
                p.data = torch.empty_like(p, dtype=torch.float32)
            for p in trained:
                if getattr(p, "grad_dtype", None) not in (None, torch.float32):
                    grad_dtypes[p], p.grad_dtype = p.grad_dtype, None
            yield
        finally:
            for p in trained:
                p.grad = None
            for p, data in memory.items():
                p.data = data
            for p, dtype in grad_dtypes.items():
                p.grad_dtype = dtype


def _is_usable(gradient: torch.Tensor) -> bool:
    dense = gradient.layout == torch.strided and gradient.dtype == torch.float32
    return dense and bool(gradient.sum().isfinite())


@contextmanager
def _without_gradients(parameters: Collection[torch.Tensor]) -> Iterator[None]:
    grads = {p: p.grad for p in parameters}
    try:
        for p in grads:
            p.grad = None
        yield
    finally:
        for p, grad in grads.items():
            p.grad = grad
