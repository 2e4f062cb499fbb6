"""The user's optimizer in a TorchTask, where no loop of the user's calls it."""

from collections.abc import Mapping

from beer_flwr.core.layout import Array, Payload, Vector
from beer_flwr.errors import ConfigError
from beer_flwr.torch.descent import Descent
from beer_flwr.torch.mirror import Mirror
from beer_flwr.torch.optimizers import Optimizers
from beer_flwr.torch.private_state import PrivateState
from beer_flwr.torch.voter import Voter


class TaskOptimizer:
    def __init__(self, mirror: Mirror, optimizers: Optimizers, max_grad_norm: float | None) -> None:
        for wrapper in optimizers.wrappers:
            raise ConfigError(
                f"{type(wrapper).__name__} wraps another optimizer, which only `join` can run. "
                "Give TorchTask the inner one, if a run without the wrapper is what you want."
            )
        if optimizers.scheduled:
            raise ConfigError(
                "the optimizer has a scheduler, which only your own loop in `join` can step. "
                "Leave it out here: training.schedule scales the rate of a TorchTask."
            )
        self._descent = Descent(mirror, optimizers, max_grad_norm)
        self._descent.widen_state()
        self._private = PrivateState(self._descent)
        self.voter = Voter(self._descent, self._private.optimizer.tuning)
        self.preferences = self._descent.preferences

    def descend(self, x: Vector, v: Vector, factor: float) -> None:
        mirror = self._descent.mirror
        mirror.write(mirror.layout.views(x))  # it may have evaluated another model since
        self.voter.descend(x, v, factor, alike=False, spent=False)

    def shared_state(self) -> Payload:
        return self._private.optimizer.encode()

    def adopt_state(self, state: Payload) -> None:
        self._private.optimizer.decode(state, needed=True)

    def private_state(self) -> Mapping[str, Array]:
        return self._private.save()

    def restore(self, private_state: Mapping[str, Array]) -> None:
        self._private.restore(private_state)
