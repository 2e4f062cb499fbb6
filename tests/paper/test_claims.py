"""The paper's claims, by the code that paper/reproduce.py runs."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulate.vector.problems import REFERENCE_DATA, needs_reference_data
from tests.support.processes import ROOT, simulate

FASHION = Path("/usr/share/datasets/fashion-mnist")


def reproduce(out, *arguments, status=0):
    command = [sys.executable, ROOT / "paper" / "reproduce.py", "--out", out, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def holds(finding):
    assert finding.claims and all(finding.claims.values()), (finding.claims, finding.table)


def test_the_command_reproduces_the_theory(tmp_path):
    names = ["counter-example", "linear-compressor", "drift", "rate"]
    printed = reproduce(tmp_path, "--quick", "--only", *names).stdout
    page = (tmp_path / "results.md").read_text()
    assert printed.count("- Holds: ") == page.count("- Holds: ") == 9
    assert "](rate.png)" in page and (tmp_path / "rate.png").exists()


def test_missing_data_stops_it_before_any_work(tmp_path):
    refused = reproduce(tmp_path / "out", "--a9a", tmp_path, "--fashion", tmp_path, status=2)
    assert "has no a9a or a9a.gz" in refused.stderr
    assert not (tmp_path / "out").exists()


@needs_reference_data
def test_a9a_gives_the_authors_figures(paper):
    holds(paper("experiments").a9a_table(REFERENCE_DATA))


@needs_reference_data
@pytest.mark.parametrize("experiment", ["a9a_topologies", "a9a_compressors"])
def test_beer_is_ahead_on_forty_nodes(paper, experiment):
    holds(getattr(paper("experiments"), experiment)(REFERENCE_DATA, quick=True))


@pytest.mark.skipif(not FASHION.is_dir(), reason="Debian's dataset-fashion-mnist is not installed")
def test_beer_is_ahead_with_one_class_a_node(paper):
    holds(paper("experiments").fashion_by_label(str(FASHION), quick=True))


@needs_reference_data
def test_a9a_as_a_users_task_over_real_relays(tmp_path):
    def final(algorithm, rounds, engine):
        values = {"task.options.data": REFERENCE_DATA, "training.algorithm": algorithm}
        values["training.rounds"] = rounds
        out = tmp_path / f"{algorithm}-{rounds}-{engine}"
        hosting = ["--processes", "1"] if engine == "relay" else ["--engine", engine]
        return simulate(out, values, ROOT / "paper" / "a9a.toml", *hosting)["metrics"]

    # Real nodes give the bits of the vector engine, which can then go on for much less.
    assert final("beer", 50, "relay") == final("beer", 50, "vector")
    beer, choco = (final(name, 800, "vector") for name in ("beer", "choco"))  # Both have settled.
    assert beer["accuracy"] >= 0.785
    assert beer["gradient_norm"] < choco["gradient_norm"] / 5
