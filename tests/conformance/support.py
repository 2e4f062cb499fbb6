import asyncio
import re
import shlex
import subprocess

from beer_flwr.conformance import catalog
from beer_flwr.conformance.runner import run
from tests.support.processes import PATIENCE, ROOT

MINIMAL_CLIENT = ROOT / "clients" / "minimal_client"
MANUAL = ROOT / "docs" / "conformance.md"


def run_documented(page, start, *options):
    """The output of the page's one command that starts so. It must succeed."""
    [line] = re.findall(f"^{re.escape(start)}.*$", page.read_text(), re.MULTILINE)
    words = shlex.split(line, comments=True)
    words[3:3] = map(str, options)
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def play(suite, name, command):
    """The result of one case."""
    cases, features = catalog.select(suite, [name]), catalog.declared(suite, "all")
    command = [*map(str, command)]
    [result] = asyncio.run(
        run(suite, cases, command, features=features, jobs=1, timeout=PATIENCE, announce=print)
    )
    return result


def assert_caught(result, symptom):
    """The symptom shows that the fault was caught, and not some accident."""
    details = "\n".join(result.details)
    assert result.verdict == "failed", "the fault went unnoticed"
    assert symptom in details, details
