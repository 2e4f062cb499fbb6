"""The subject's state on the mesh. What all members hold follows from the log, to the bit."""

from beer_flwr.conformance.client.checks import require_close, require_encoding
from beer_flwr.conformance.client.mirror import Mirror
from beer_flwr.conformance.script import require
from beer_flwr.core.compressors import Payload
from beer_flwr.core.layout import Vector
from beer_flwr.core.step.mesh import Common, Member, Sum
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import round_seeds, sgd
from beer_flwr.core.step.state import Delta
from beer_flwr.tasks.conformance import Conformance


class _Checker(Member):
    """Where the step would encode, it checks the payload in `seen` and goes on with that."""

    seen: Delta | None = None  # An aggregator's own delta cannot be seen.
    exact_bits = False

    def _compress(self, z: Vector, flush: float) -> Payload:
        if not self.seen:
            return super()._compress(z, flush)
        seed = round_seeds(self._seed, self.seen.round) if self.exact_bits else None
        what = f"the q of round {self.seen.round}"
        require_encoding(self.common.codec, [self.seen.q], z, what, seed)
        return self.seen.q


class MeshMirror(Mirror):
    def __init__(self, task: Conformance, recipe: Recipe, *, exact: bool) -> None:
        super().__init__(task, recipe, exact=exact)
        self.common = Common(recipe, self.layout, self.model)
        self.member = _Checker(self.common, self.seed)

    def publish(self, seen: Delta | None = None) -> Delta:
        """The subject's delta for the next round. If it has been `seen`, that is checked."""
        member, start = self.member, self.member.start()
        member.seen, member.exact_bits, member.guard.recipe = seen, self.exact, self.recipe
        gradient = self.gradient(start, member.correction())
        if seen:
            require(not seen.is_pass, "Y5", "no pass from a node that has a gradient", "a pass")
            self.check_header(seen, gradient)
            require_close(seen.buffers, start.buffers, "A16", f"the buffers of round {seen.round}")
        return member.publish(gradient, start.buffers, self.weight)

    def restart(self, term: int) -> None:
        """All estimates begin from zero."""
        self.common = self.member.common = Common(self.recipe, self.layout, self.model, self.round)
        self.common.began, self.member.fades = term, 0
        self.member.g[:] = self.member.e[:] = 0

    def apply(self, total: Sum) -> None:
        self.common.apply(total, sgd(self.recipe.lr))
        self.member.fade()
        self.round = self.common.round
