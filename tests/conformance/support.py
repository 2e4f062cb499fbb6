import asyncio
import subprocess
from unittest.mock import patch

from beer_flwr.conformance import catalog, subject
from beer_flwr.conformance.runner import run
from tests.conformance.forking import fork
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


def play_all(suite, command, patterns=(), features="all", timeout=PATIENCE):
    """The results of these cases. The command is `beer` or a Python script, with its arguments."""
    playing = run(
        catalog.select(suite, patterns),
        [*map(str, command)],
        features=catalog.declared(suite, features),
        jobs=8,
        timeout=timeout,
        announce=bool,
    )
    with patch.object(subject, "Popen", fork):
        return asyncio.run(playing)


def play(suite, name, command, timeout=PATIENCE):
    """The result of one case."""
    [result] = play_all(suite, command, [name], timeout=timeout)
    return result


def assert_passed(*results):
    failures = ["\n  ".join([r.case.title, r.summary, *r.details]) for r in results if r.bad]
    assert not failures, "\n".join(failures)


def assert_conforms(profile, *command, features="all"):
    """Plays the profile's own cases, and returns the names of those that were not skipped."""
    results = play_all(profile, command, [f"{profile}/*"], features)
    assert_passed(*results)
    return [result.case.name for result in results if result.verdict == "passed"]


def assert_caught(result, symptom):
    """The symptom shows that the fault was caught, and not some accident."""
    details = "\n".join(result.details)
    assert result.verdict == "failed", "the fault went unnoticed"
    assert symptom in details, details
