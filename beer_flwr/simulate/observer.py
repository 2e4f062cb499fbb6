"""What an engine tells whoever is watching."""

from beer_flwr.report.rows import Start


class Observer:
    """Hears of a run's progress, and ignores it. A subclass shows it."""

    def started(self, start: Start) -> None:
        """Every "auto" has its value now, and the first round begins."""

    def round_done(self, round_: int, last_round: int, loss: float | None, sent: float) -> None:
        """Every node has taken this round. `loss` and `sent` bytes are means over the nodes."""

    def printed(self, who: str, line: str) -> None:
        """A task printed a line, or the engine has something to say."""
