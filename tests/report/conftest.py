from contextlib import suppress
from html.parser import HTMLParser

import pytest

from beer_flwr.errors import BeerError
from beer_flwr.report.metrics_log import MetricsLog, evaluation_rounds
from beer_flwr.report.rows import Evaluation, Start
from beer_flwr.report.run_folder import RunFolder


class Page(HTMLParser):
    """The tags of a report, and the text that a reader sees."""

    def __init__(self, path):
        super().__init__()
        self.tags, self._words = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self._words.append(data)

    def charts(self):
        return [a["aria-label"] for tag, a in self.tags if tag == "div" and "aria-label" in a]


@pytest.fixture
def read_page():
    return Page


@pytest.fixture
def record(tmp_path):
    """Writes the metrics of a made-up run. `metrics(round)` gives those of each of its nodes."""

    def write(name="run", metrics=None, rows=(), error=None, loss=lambda r: 1 / r, **start):
        folder = RunFolder.create(tmp_path / name)
        defaults = {"nodes": 2, "rounds": 20, "consensus_rounds": 0, "parameters": 100}
        start = Start(engine="vector", **defaults | start)
        with suppress(BeerError, KeyboardInterrupt), MetricsLog(folder, start) as log:
            evaluated = evaluation_rounds(start.rounds, start.rounds)
            for round_ in range(1, start.rounds + 1):
                log.step(round_, loss(round_), 50 * round_, 100 * round_)
                if metrics and round_ in evaluated:
                    log.add(Evaluation.of(round_, metrics(round_)[0], metrics(round_)))
                if error and round_ == 7:
                    raise error
            log.add(*rows)
        return folder.path

    return write
