"""Reproduces the claims and experiments of the BEER paper, as tables and figures.

Zhao, Li, Li, Richtárik and Chi, NeurIPS 2022 (arXiv 2201.13320). docs/beer.md explains the results.
The exit status is 1 if a claim does not hold.
"""

import argparse
import sys
import time
from pathlib import Path

import data_sets
import experiments
import theory

from beer_flwr.errors import BeerError
from beer_flwr.fleet.storage import write_atomically
from beer_flwr.report.plots import save_figure
from beer_flwr.report.run_folder import RunFolder

EXPERIMENTS = {
    "counter-example": lambda _: theory.counter_example(),
    "linear-compressor": lambda _: theory.linear_compressor(),
    "drift": lambda _: theory.drift(),
    "rate": lambda asked: theory.rate(asked.quick),
    "a9a": lambda asked: experiments.a9a_table(asked.a9a),
    "a9a-topologies": lambda asked: experiments.a9a_topologies(asked.a9a, asked.quick),
    "a9a-compressors": lambda asked: experiments.a9a_compressors(asked.a9a, asked.quick),
    "fashion": lambda asked: experiments.fashion_by_label(asked.fashion, asked.quick),
    "fashion-local-steps": lambda asked: experiments.fashion_local_steps(
        asked.fashion, asked.quick
    ),
}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--a9a", metavar="DIR", help="holds a9a and a9a.t; else they are downloaded"
    )
    parser.add_argument(
        "--fashion", metavar="DIR", help="holds Fashion-MNIST; else Debian's copy, or a download"
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help="default: a new folder in runs/")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter runs")
    parser.add_argument(
        "--only", nargs="+", choices=EXPERIMENTS, metavar="NAME", help=", ".join(EXPERIMENTS)
    )
    return parser.parse_args()


def as_markdown(finding):
    head, *rows = finding.table
    lines = [f"## {finding.title}", ""]
    lines += [f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows)]
    verdicts = [f"- {'Holds' if ok else 'FAILS'}: {claim}." for claim, ok in finding.claims.items()]
    return "\n".join([*lines, "", *verdicts, ""])


def main(asked):
    names = [*dict.fromkeys(asked.only or EXPERIMENTS)]
    # Missing data should stop it now, not after minutes of other work.
    if any(name.startswith("a9a") for name in names):
        data_sets.a9a(asked.a9a)
    if any(name.startswith("fashion") for name in names):
        data_sets.fashion_mnist(asked.fashion)
    folder = RunFolder.create(asked.out).path

    page, failed = "# BEER, reproduced\n", 0
    for name in names:
        finding = EXPERIMENTS[name](asked)
        failed += sum(not ok for ok in finding.claims.values())
        print(as_markdown(finding), flush=True)
        page += f"\n{as_markdown(finding)}"
        if finding.charts:
            save_figure(folder / f"{name}.png", finding.charts)
            page += f"\n![{finding.title}]({name}.png)\n"
        write_atomically(folder / "results.md", page.encode())
    verdict = f"Claims that fail: {failed}." if failed else "Every claim holds."
    print(f"{verdict} {time.process_time():.0f} CPU-seconds. See {folder / 'results.md'}")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main(arguments()))
    except BeerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
