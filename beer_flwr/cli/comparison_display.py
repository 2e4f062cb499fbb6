"""What a comparison shows in the terminal."""

from rich import box
from rich.table import Column, Table

from beer_flwr.cli.common import console
from beer_flwr.cli.display import LiveProgress
from beer_flwr.report.run_folder import REPORT_FILE, RunFolder
from beer_flwr.simulate.compare import Results, StudyObserver, Trial
from beer_flwr.text import plain, size


class StudyProgress(LiveProgress, StudyObserver):
    def __enter__(self) -> "StudyProgress":
        super().__enter__()
        return self

    def run_began(self, number: int, total: int, label: str) -> None:
        self.printed(f"{number}/{total}", label)


def show_results(outcome: Results, folder: RunFolder) -> None:
    trials = [result.best for result in outcome.results]
    tuned = [*dict.fromkeys(key for trial in trials for key in trial.tuned)]
    keys = [*dict.fromkeys(key for trial in trials for key in trial.metrics)]
    headers = [*tuned, *(keys or ["training loss"]), "sent a node", "received"]
    columns = [Column(plain(header), justify="right", overflow="fold") for header in headers]
    table = Table(Column("run", overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for result, trial in zip(outcome.results, trials, strict=True):
        table.add_row(
            result.label, *(trial.tuned.get(key) for key in tuned), *_figures(trial, keys)
        )
    out = console()
    out.print(table)
    out.print(
        *map(plain, outcome.notes),
        f"The report is {folder.path / REPORT_FILE}",
        sep="\n",
        soft_wrap=True,
    )


def _figures(trial: Trial, keys: list[str]) -> list[str]:
    def metric(key: str) -> str:
        if key not in trial.metrics:
            return ""
        spread = f" ± {trial.spread[key]:.2g}" if trial.spread else ""
        return f"{trial.metrics[key]:#.4g}{spread}"

    if trial.bytes_sent is None or trial.bytes_received is None:
        return [f"diverged in round {trial.diverged_in_round:,}"]
    cells = [*map(metric, keys)] or [
        "" if trial.training_loss is None else f"{trial.training_loss:#.4g}"
    ]
    return [*cells, size(trial.bytes_sent), size(trial.bytes_received)]
