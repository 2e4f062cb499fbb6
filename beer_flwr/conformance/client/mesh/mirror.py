"""The subject's state on the mesh. What all members hold follows from the log, to the bit."""

from beer_flwr.conformance.client.checks import require_close
from beer_flwr.conformance.client.mirror import Mirror
from beer_flwr.conformance.script import require
from beer_flwr.core.step.mesh import Common, Member, Sum
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import sgd
from beer_flwr.core.step.state import Delta
from beer_flwr.tasks.conformance import Conformance


class MeshMirror(Mirror):
    def __init__(self, task: Conformance, recipe: Recipe, *, exact: bool) -> None:
        super().__init__(task, recipe, exact=exact)
        self.common = Common(recipe, self.layout, self.model)
        self.member = Member(self.common, self.seed)

    def publish(self, seen: Delta | None = None) -> Delta:
        """The subject's delta for the next round. An aggregator's own is never `seen`."""
        member, start, codec = self.member, self.member.start(), self.common.codec
        member.guard.recipe = self.recipe
        gradient = self.gradient(start, member.correction())
        if seen:
            require(not seen.is_pass, "Y5", "no pass from a node that has a gradient", "a pass")
            self.check_header(seen, gradient)
            require_close(seen.buffers, start.buffers, "A16", f"the buffers of round {seen.round}")
            self.common.codec = self.checking(codec, seen.q, "q")
        delta = member.publish(gradient, start.buffers, self.weight)
        self.common.codec = codec
        return delta

    def restart(self, term: int) -> None:
        """All estimates begin from zero."""
        self.common = self.member.common = Common(self.recipe, self.layout, self.model, self.round)
        self.common.began, self.member.fades = term, 0
        self.member.g[:] = self.member.e[:] = 0

    def apply(self, total: Sum) -> None:
        self.common.apply(total, sgd(self.recipe.lr))
        self.member.fade()
        self.round = self.common.round
