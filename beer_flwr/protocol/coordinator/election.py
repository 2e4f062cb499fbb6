"""What the nodes that are present decide for a run: its layout and its recipe."""

from collections import Counter

from beer_flwr.core.layout import Layout
from beer_flwr.core.spectrum import Spectrum
from beer_flwr.core.step.settings import NO_EXAMPLES, Preferences, Recipe, resolve
from beer_flwr.protocol.coordinator.attendance import Attendance
from beer_flwr.protocol.coordinator.register import Register
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import codec


class Election:
    """Counts the nodes' votes when a run begins, and later refuses nodes with another model.

    `layout` is None until the run has begun. The recipe is in the membership from then on.
    """

    def __init__(self, state: pb.RelayState, register: Register) -> None:
        stored = state.membership
        self.layout = codec.decode_layout(stored.layout) if stored.HasField("layout") else None
        self.misfits: set[str] = set()  # Nobody waits for those refused for their model.
        self._plan, self._register = state.plan, register

    def check(self, name: str, fleet: Layout | None, now: float) -> None:
        """Refuses the node if its model is not the fleet's."""
        self.misfits.discard(name)
        own = self._register.attendance[name].layout
        if fleet and own and own != fleet:
            reason = f"the model of {name} differs: {own.difference(fleet)}."
            self.misfits.add(name)
            self._register.refuse(name, pb.Refusal.CODE_LAYOUT, reason, now)

    def elect_layout(self, now: float) -> Layout | None:
        """Takes the most common layout, and refuses the nodes that have another."""
        votes = Counter(voter.layout for voter in self._voters())
        layout = max(votes, key=votes.__getitem__, default=None)
        for name in list(self._register.attendance):
            self.check(name, layout, now)
        return layout

    def settle(self, new: pb.Membership, layout: Layout | None, now: float) -> bool:
        """Fixes the layout and recipe of a run that begins. Returns whether the run can train."""
        # A run that release 0.1.0 stored has no preferences, and gets its numbers now.
        if not layout or new.HasField("preferences"):
            return True
        voters = self._voters()
        preferences = Preferences.of_fleet([each.preferences for each in voters])
        recipe, reports = self._resolve(layout, preferences), [each.report for each in voters]
        has_no_data = all(each.HasField("examples") and not each.examples for each in reports)
        if recipe.weigh_examples and has_no_data:
            new.paused = "no node here has any examples. Waiting for one that does."
            if len(voters) == len(self._plan.nodes):
                for name in sorted(self._plan.nodes):
                    self._register.refuse(name, pb.Refusal.CODE_NO_DATA, NO_EXAMPLES, now)
            return False
        self.layout = layout
        new.layout.CopyFrom(codec.encode_layout(layout))
        new.recipe.CopyFrom(codec.encode_recipe(recipe))
        new.preferences.CopyFrom(codec.encode_preferences(preferences))
        new.training.CopyFrom(self._plan.training)
        return True

    def wanted(self, settled: pb.Membership) -> Recipe:
        """The recipe that the present plan would give a run with these preferences."""
        assert self.layout
        return self._resolve(self.layout, codec.decode_preferences(settled.preferences))

    def _resolve(self, layout: Layout, preferences: Preferences) -> Recipe:
        plan = self._plan
        training, spectrum = codec.decode_training(plan.training), Spectrum(plan.gap, plan.lmax)
        return resolve(training, preferences, len(plan.nodes), spectrum, layout)

    def _voters(self) -> list[Attendance]:
        present = self._register.present()
        return [self._register.attendance[name] for name in self._plan.nodes if name in present]
