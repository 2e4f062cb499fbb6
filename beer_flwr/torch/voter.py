"""Making the optimizers of a mesh take each round with the same settings.

What never changes is compared when a node joins. What a loop changes, such as the rate, travels
with each delta. So it is known to a node that was late, or whose loop has started over.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median_low

from beer_flwr.core.layout import Vector
from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import ConfigError
from beer_flwr.torch.clipping import Clip, limits_of, with_limits
from beer_flwr.torch.descent import Descent
from beer_flwr.torch.tuning import Tuning
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import printable

log = logging.getLogger(__name__)

_MOST_SETTINGS = 1500  # that a header has room for. With more, a node abstains
_LASTING, _APART = 5, 0.05  # so many rounds in a row with such a difference are no mere lateness


class Voter:
    """A loop keeps the public attributes up to date."""

    def __init__(self, descent: Descent, tuning: Tuning) -> None:
        self.clips: Sequence[Clip] = ()
        self.own_schedule = self.abstains = False
        self.before_ballot: Callable[[int], None] = lambda round_: None
        self._descent, self._tuning = descent, tuning
        self._decision: tuple[dict[str, float], float] | None = None  # with the schedule's factor
        self._cast: tuple[int, dict[str, float]] = 0, {}
        self._outvoted, self._warned = 0, False

    def description(self) -> Mapping[str, str]:
        return self._tuning.description()

    def require_same(self, others: Sequence[Mapping[str, str]]) -> None:
        for key, ours in self.description().items():
            votes = Counter(other[key] for other in others if key in other)
            if votes and votes[ours] < max(votes.values()):
                [(theirs, _)] = votes.most_common(1)
                raise ConfigError(
                    f"this node's {key} is {ours}, and the fleet's is {printable(theirs)}. On the "
                    "mesh, all nodes need the same optimizer with the same settings."
                )

    def ballot(self, round_: int) -> pb.Ballot | None:
        self.before_ballot(round_)
        settings = self._tuning.changes() | limits_of(self.clips)
        if self.abstains or len(settings) > _MOST_SETTINGS:
            return None
        self._cast, steps = (round_, settings), self._tuning.steps * bool(settings)
        return pb.Ballot(settings=settings, own_schedule=self.own_schedule, steps=steps)

    def count(self, ballots: Sequence[pb.Ballot | None], recipe: Recipe, round_: int) -> None:
        """With too few ballots, each node keeps its own settings."""
        cast, half = [each for each in ballots if each is not None], len(ballots) / 2
        self._decision = None
        if len(cast) >= half:
            settings = _agreed(cast, len(ballots))
            own_schedule = sum(each.own_schedule for each in cast) >= half
            self._decision = settings, recipe.lr_factor(round_, own_schedule=own_schedule)
            if self._cast[0] == round_:
                self._note_differences(self._cast[1], settings)

    def descend(self, x: Vector, v: Vector, factor: float, *, alike: bool, spent: bool) -> None:
        """As `Descent.step`, with the settings that were just agreed on, or else the node's own."""
        decision, self._decision = self._decision, None
        if not decision:
            self._descent.step(x, v, factor, self.clips, alike=alike, spent=spent)
            return
        settings, factor = decision
        clips = with_limits(self.clips, settings, self._descent.mirror.trained.values())
        with self._tuning.overruled(settings):
            self._descent.step(x, v, factor, clips, alike=alike, spent=spent)

    def _note_differences(self, ours: Mapping[str, float], agreed: Mapping[str, float]) -> None:
        apart = [
            name
            for name in sorted(ours.keys() | agreed.keys())
            if not math.isclose(
                ours.get(name, math.nan), agreed.get(name, math.nan), rel_tol=_APART
            )
        ]
        self._outvoted = self._outvoted + 1 if apart else 0
        if self._outvoted >= _LASTING and not self._warned:
            self._warned = True
            log.warning(
                "this node's loop sets %s otherwise than the other nodes' loops, so it takes the "
                "fleet's value. Run the same script everywhere, and count with optimizer.round.",
                printable(apart[0]),
            )


def _agreed(ballots: Sequence[pb.Ballot], members: int) -> dict[str, float]:
    """No one member of three or more can move a median far. Of two, the older loop is right."""
    votes = defaultdict(list)
    for ballot in sorted(ballots, key=lambda each: -each.steps):
        for name, value in ballot.settings.items():
            if 0 <= value < math.inf:
                votes[name].append(value)
    return {
        name: values[0] if members == 2 else median_low(values)
        for name, values in votes.items()
        if 2 * len(values) >= members
    }
