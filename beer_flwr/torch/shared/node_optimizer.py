"""The user's optimizers as a node's step calls them, in `join` and in a TorchTask."""

from beer_flwr.core.layout import Vector
from beer_flwr.core.step.decision import Decision, Proposal, Settings, changes
from beer_flwr.core.step.settings import Preferences, Recipe
from beer_flwr.torch.shared.optimizer_state import OptimizerState
from beer_flwr.torch.shared.stepper import Stepper


class NodeOptimizer(OptimizerState):
    """Proposes its settings to a mesh, follows the decision, and hands its state to a joiner."""

    def __init__(self, stepper: Stepper, *, has_loop: bool) -> None:
        super().__init__(stepper)
        groups = stepper.optimizers.groups
        # Under `join`, `Rounds` keeps these two up to date.
        self.own_factor: float | None = None  # the schedule's, if the loop sets the rate itself
        self.is_secret = False  # its settings may follow private data, so they must not travel
        self.preferences = Preferences(
            # A round of local steps is measured in this rate, so it must not be 0.
            lr=max(float(g.get("initial_lr") or g["lr"]) for g in groups) or 1.0,
            own_optimizer=True,
            own_momentum=any(g.get("momentum") or g.get("betas", [0])[0] for g in groups),
            loop=has_loop,
        )
        self._decided: tuple[Decision, float] | None = None  # with the schedule's factor

    def propose(self, recipe: Recipe, round_: int, last: Settings) -> Proposal:
        flat = self.stepper.flat
        idle = sum(1 << n for n, p in enumerate(flat.trained.values()) if p in flat.idle)
        if not recipe.own_optimizer:  # a task knows only the last of its local steps
            return Proposal(idle=idle * self.preferences.loop)
        if self.is_secret:
            return Proposal(idle=idle, behind=round_)
        own = self.stepper.groups.settings(own_schedule=self.own_factor is not None)
        return Proposal(
            changes(last, own), idle, max(0, round_ - self.steps) * self.preferences.loop
        )

    def follow(self, recipe: Recipe, round_: int, decision: Decision) -> None:
        own_schedule = bool(decision.settings.get("own_schedule"))
        self._decided = decision, recipe.lr_factor(round_, own_schedule=own_schedule)

    def descend(self, x: Vector, v: Vector, factor: float) -> None:
        """Takes one round's step, by the decision that `follow` has just been given, if any."""
        (decision, decided_factor), self._decided = self._decided or (None, factor), None
        factor = decided_factor if decision and decision.settings else self.lr_factor(factor)
        self.stepper.descend(x, v if self.preferences.loop else v.copy(), factor, decision)

    def lr_factor(self, scheduled: float) -> float:
        """The run's factor, less a decay that has given way to the loop's own schedule."""
        return scheduled if self.own_factor is None else self.own_factor
