"""Counting the bytes of a run inside Flower, and the verdict on it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from beer_flwr.flower.metrics import SERVER, TRAINING, training_loss
from beer_flwr.report import verdict
from beer_flwr.report.rows import Metrics
from beer_flwr.text import size

MessagePhase = Literal["joining", "training", "evaluation", "closing", "other"]


@dataclass
class ByteCounts:
    """Bytes of encoded messages, summed over the nodes. A node's first model is `joining`.

    The `plain` counts are what Flower alone would have moved for the same messages.
    """

    uploaded: Counter[MessagePhase] = field(default_factory=Counter)
    downloaded: Counter[MessagePhase] = field(default_factory=Counter)
    plain_uploaded: int = 0
    plain_downloaded: int = 0

    def of_a_node(self, nodes: int) -> verdict.Traffic:
        """A node's mean bytes, with the sentence that compares them with Flower's."""
        sent, received = self.uploaded.total() / nodes, self.downloaded.total() / nodes
        up, down = self.plain_uploaded / nodes, self.plain_downloaded / nodes
        first = self.downloaded["joining"] / nodes
        text = f"In all, a node sent {size(sent)} and received {size(received)}."
        if first:
            text += (
                f" Its first model was {size(first)} of that. Uncompressed, the same messages take "
                f"{size(up)} and {size(down)}, which is {(up + down) / (sent + received):,.1f} "
                "times as much."
            )
        return verdict.Traffic(sent, received, up, text)


def conclude(
    moved: verdict.Traffic,
    by_round: Mapping[int, Metrics],
    drifts: Sequence[float] = (),
    *others: verdict.Finding,
) -> verdict.Verdict:
    """The verdict on a run, from the metrics that its strategy made in each round."""

    def having(prefix: str) -> list[Metrics]:
        """Round by round, the metrics whose names begin so. Rounds without any are left out."""
        rounds = (by_round[round_].items() for round_ in sorted(by_round))
        return [*filter(None, ({k: v for k, v in r if k.startswith(prefix)} for r in rounds))]

    held_out = [{k: v for k, v in m.items() if not k.startswith(TRAINING)} for m in having("")]
    scores = having(SERVER) or [*filter(None, held_out)]
    learned = verdict.learning(
        [loss for loss in map(training_loss, having(TRAINING)) if loss is not None],
        local_steps=verdict.APP_STEPS,
        first=scores[0] if scores[1:] else None,
        last=scores[-1] if scores else None,
        lr="the app's learning rate",
    )
    return verdict.judge(moved, verdict.agreement(drifts), learned, *others)
