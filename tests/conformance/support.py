import asyncio
import subprocess
import sys
from contextvars import ContextVar
from unittest.mock import patch

from beer_flwr.conformance import catalog, subject
from beer_flwr.conformance.runner import run
from beer_flwr.conformance.script import Script
from tests.support import zygote
from tests.support.manual import Page
from tests.support.processes import BEER, PATIENCE, ROOT

MINIMAL_CLIENT = ROOT / "clients" / "minimal_client"
MANUAL = Page("docs/conformance.md")
JOBS = 8
# A case sees a message that comes too early only if the subject gets the CPU while the case waits.
TRIES, SECONDS_A_TRY = 3, 40


def run_documented(page, start, *options):
    """The output of the page's one command that starts so. It must succeed."""
    words = page.command(start)
    words[3:3] = map(str, options)
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def fork(words, **options):
    """Stands in for `subprocess.Popen`. The command is `beer` or the path of a Python script."""
    command = [*BEER, *words[1:]] if words[0] == "beer" else [sys.executable, *words]
    return zygote.Forked(command, **options)


def _playing(suite, command, patterns, features="all", timeout=PATIENCE):
    return run(
        catalog.select(suite, patterns),
        [*map(str, command)],
        features=catalog.declared(suite, features),
        jobs=JOBS,
        timeout=timeout,
        announce=bool,
    )


def play_all(suite, command, patterns=(), features="all", timeout=PATIENCE):
    """The results of these cases. The command is `beer` or a Python script, with its arguments."""
    with patch.object(subject, "Popen", fork):
        return asyncio.run(_playing(suite, command, patterns, features, timeout))


def play(suite, name, command):
    """The result of one case."""
    [result] = play_all(suite, command, [name])
    return result


def assert_all_caught(faults):
    """Each fault has a command, the title of the case that must catch it, and a symptom.

    They are played side by side, since a case mostly waits. A fault may show only in an answer
    that never comes, so the wait that has its symptom is a short one. All others are patient.
    """
    symptom_due, until, slots = ContextVar("symptom"), Script.until, asyncio.Semaphore(JOBS)

    async def until_the_symptom(self, condition, expected, *more, allow=0):
        if symptom_due.get() in f"step:     {self.step}\nexpected: {expected}":
            self.settings.timeout, allow = 2, 0
        try:
            return await until(self, condition, expected, *more, allow=allow)
        finally:
            self.settings.timeout = SECONDS_A_TRY

    async def miss(name, command, title, symptom):
        symptom_due.set(symptom)
        for _ in range(TRIES):
            async with slots:
                suite = title.partition("/")[0]
                [result] = await _playing(suite, command, [title], timeout=SECONDS_A_TRY)
            if symptom in (details := "\n  ".join(result.details)):
                return ""
        return f"{name}: {result.verdict}\n  {details}\n"

    async def misses():
        return await asyncio.gather(*(miss(name, *fault) for name, fault in faults.items()))

    with patch.object(subject, "Popen", fork), patch.object(Script, "until", until_the_symptom):
        missed = "".join(asyncio.run(misses()))
    assert not missed, missed


def assert_passed(*results):
    failures = ["\n  ".join([r.case.title, r.summary, *r.details]) for r in results if r.bad]
    assert not failures, "\n".join(failures)


def assert_conforms(profile, *command, features="all"):
    """Plays the profile's own cases, and returns the names of those that were not skipped."""
    results = play_all(profile, command, [f"{profile}/*"], features)
    assert_passed(*results)
    return [result.case.name for result in results if result.verdict == "passed"]
