"""The subject's state on a graph."""

from collections.abc import Sequence

import numpy as np

from beer_flwr.conformance.client.checks import require_bits, require_close
from beer_flwr.conformance.client.mirror import Mirror
from beer_flwr.conformance.script import require, require_equal, valid
from beer_flwr.core.compressors.packing import unpack
from beer_flwr.core.layout import Model, Role, Vector
from beer_flwr.core.step.closing import Closing, Mean
from beer_flwr.core.step.links import Learner, Links, Neighbour
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import sgd
from beer_flwr.core.step.state import Compressors, PublicCopy
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.wire.codec import NOTHING
from beer_flwr.wire.parcels import Parcel, decode_delta


class GraphMirror(Mirror):
    _learner: Learner  # from `take_up` on

    def __init__(self, task: Conformance, recipe: Recipe, *, exact: bool) -> None:
        super().__init__(task, recipe, exact=exact)
        self.compressors, self.closing = Compressors.of(recipe, task.layout), Closing(task.layout)
        self.models = {0: self.model.copy()}  # what a checkpoint of each round holds
        self.publics: dict[int, PublicCopy] = {}  # since it took up its model. None without a round
        self.deltas: dict[int, Parcel] = {}  # that it has published since then, by their round
        self.means: dict[tuple[int, int], Parcel] = {}  # by their era and their receivers' kin
        self.known = True  # whether `model` is the subject's to the bit
        self._unmixed = False  # With `mix_after`, it is not known yet which links it has heard.

    @property
    def own(self) -> PublicCopy:
        return self.publics[self.round]

    @property
    def is_fresh(self) -> bool:
        """Whether it has published nothing since it took up its model."""
        return len(self.publics) == 1

    def hold(self, round_: int, model: Model, *, known: bool = True) -> None:
        """The subject now holds this model, from a checkpoint or a neighbour."""
        self.round, self.model, self.known = round_, model.copy(), known

    def take_up(self) -> None:
        """The subject begins to train from the model that it holds."""
        recipe, self.round = self.recipe, min(self.round, self.recipe.rounds)
        weight = self.weight if self.round < recipe.rounds else 0
        self._learner = Learner(
            recipe, self.layout, self.model, seeds=self.seed, round_=self.round, weight=weight
        )
        self.publics, self._unmixed = {self.round: self._learner.public.snapshot()}, False
        self.first_gradient = self.gradient(self.model.copy())

    def follow(self, parcel: Parcel, neighbours: Sequence[Neighbour]) -> None:
        """Computes the next round, and checks the subject's delta against it."""
        with valid("P7", "payloads of their full size, or packed ones"):
            seen = decode_delta(parcel, unpack_as=self.compressors)
        learner, t, head = self._learner, seen.round, parcel.header.delta
        due = self.recipe.sends_tracker(t) and not self.is_fresh
        require_equal(seen.q_g is not None, due, "A12", f"whether round {t} has a q_g to be")
        links = self._finish_round(neighbours)
        gradient = self.gradient(self.model)
        self.check_header(seen, gradient)
        learner.recipe = self.recipe
        learner.compressors = Compressors(
            self.checking(self.compressors.model, seen.q, "q"),
            self.checking(
                self.compressors.tracker, NOTHING if seen.q_g is None else seen.q_g, "q_g"
            ),
        )
        learner.train(links, gradient, self.weight, sgd(self.recipe.lr))
        require_close(seen.buffers, self.model.buffers, "A8", f"the buffers of round {t}")
        learner.public.buffers, learner.public.size = seen.buffers, seen.size
        self.round, self.known, self._unmixed = t, self.exact, self.recipe.mix_after
        self.publics[t], self.models[t] = learner.public.snapshot(), self.model.copy()
        self.deltas[t] = parcel
        if head.HasField("checksum"):
            require_equal(head.checksum, self.own.checksum(), "A2", f"in round {t} the checksum")
        else:
            require(t % 16, "L12", f"a checksum in round {t}", "none")

    def follow_mean(
        self, seen: Mean, neighbours: Sequence[Neighbour], children: Sequence[tuple[Mean, Vector]]
    ) -> None:
        """Checks the mean of the subject's subtree. Each child comes with its `h`."""
        self._finish_round(neighbours)
        closing, h = self.closing, self.own.h
        due = closing.gather(self.model, float(self.own.weight), h, children)
        require_equal(seen.weight, due.weight, "F2", "a Mean of weight")
        with valid("F1", "a valid closing payload"):
            (x, k), (due_x, due_k) = (closing.decode(mean.payload, h) for mean in (seen, due))
        sizes = [tensor.size for tensor in self.layout.select(Role.TRAINED)]
        slack = np.repeat(2.0 ** np.maximum(k, due_k), sizes) / 2**23
        require_close(x, due_x, "F2", "its subtree's mean", slack)
        require_close(seen.buffers, due.buffers, "F2", "the buffers of its subtree's mean")
        if self.exact:
            payloads = (unpack(mean.payload, closing.size) for mean in (seen, due))
            require_bits(next(payloads), next(payloads), "C4", "its Mean")

    def adopt(self, final: Mean, senders_h: Vector) -> None:
        """The subject takes this mean as its final model."""
        self.closing.adopt(self.model, final, senders_h, None)
        self.models[self.recipe.rounds + 1] = self.model.copy()

    def check_final(self, seen: Mean) -> None:
        """Checks what the subject hands on to its children."""
        x = self.closing.decode(seen.payload, self.own.h)[0]
        require_bits(x, self.model.x, "F3", "the Mean for its children")
        require_bits(seen.buffers, self.model.buffers, "F3", "the buffers for its children")

    def _finish_round(self, neighbours: Sequence[Neighbour]) -> Links:
        links = Links.of(self.own, neighbours)
        if self._unmixed:
            self._learner.mix(links)
            self.models[self.round], self._unmixed = self.model.copy(), False
        return links
