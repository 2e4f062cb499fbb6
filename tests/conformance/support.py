import asyncio
import subprocess

from beer_flwr.conformance import catalog
from beer_flwr.conformance.runner import run
from tests.support.manual import Page
from tests.support.processes import PATIENCE, ROOT

MINIMAL_CLIENT = ROOT / "clients" / "minimal_client"
MANUAL = Page("docs/conformance.md")


def run_documented(page, start, *options):
    """The output of the page's one command that starts so. It must succeed."""
    words = page.command(start)
    words[3:3] = map(str, options)
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def play(suite, name, command, timeout=PATIENCE):
    """The result of one case."""
    cases, features = catalog.select(suite, [name]), catalog.declared(suite, "all")
    command = [*map(str, command)]
    [result] = asyncio.run(
        run(suite, cases, command, features=features, jobs=1, timeout=timeout, announce=print)
    )
    return result


def assert_caught(result, symptom):
    """The symptom shows that the fault was caught, and not some accident."""
    details = "\n".join(result.details)
    assert result.verdict == "failed", "the fault went unnoticed"
    assert symptom in details, details
