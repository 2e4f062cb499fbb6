"""Running cases side by side, each with a process of its own."""

import asyncio
import time
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from beer_flwr.conformance.catalog import Case, Suite, rules
from beer_flwr.conformance.client.graph.steps import GraphScript
from beer_flwr.conformance.client.mesh.steps import MeshScript
from beer_flwr.conformance.relay.steps import RelayScript
from beer_flwr.conformance.script import Failure, Script, Settings, show
from beer_flwr.errors import ConfigError
from beer_flwr.simulate.relay.placement import usable_cores

_MAX_TIMEOUTS = 5


@dataclass(frozen=True)
class Result:
    case: Case
    verdict: Literal["passed", "failed", "skipped", "not run"]
    summary: str = ""
    details: list[str] = field(default_factory=list)
    seconds: float = 0

    @property
    def bad(self) -> bool:
        return self.verdict in ("failed", "not run")


async def run(
    suite: Suite,
    cases: Sequence[Case],
    command: Sequence[str],
    *,
    features: Set[str],
    jobs: int,
    timeout: float,
    announce: Callable[[Result], None],
) -> list[Result]:
    """In the order of `cases`. A command that never answers, or keeps hanging, ends the run."""
    settings = Settings(command, features, timeout, asyncio.Semaphore(usable_cores()))
    results: dict[str, Result] = {}
    queue = iter(cases)
    timeouts, given_up = 0, ""

    async def work() -> None:
        nonlocal timeouts, given_up
        for case in queue:
            result, failure = await _play(suite, case, settings)
            results[case.name] = result
            announce(result)
            timeouts += bool(failure and failure.timed_out)
            if failure and not settings.contact:
                given_up = "the command was never heard from"
            elif timeouts >= _MAX_TIMEOUTS:
                given_up = f"the command hung in {timeouts} cases"
            if given_up:
                for worker in workers:
                    worker.cancel()
                return

    workers = [asyncio.create_task(work()) for _ in range(jobs)]
    try:
        await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for worker in workers:
            worker.cancel()
        outcomes = await asyncio.gather(*workers, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return [results.get(case.name) or Result(case, "not run", given_up) for case in cases]


async def _play(suite: Suite, case: Case, settings: Settings) -> tuple[Result, Failure | None]:
    if lacking := [name for name in case.features if name not in settings.features]:
        return Result(case, "skipped", f"it needs {', '.join(lacking)}"), None
    began, failure = time.monotonic(), None
    with TemporaryDirectory(prefix="beer-conformance-", ignore_cleanup_errors=True) as folder:
        script = _script_type(suite, case)(case, settings, Path(folder))
        try:
            await script.play()
        except ConfigError:
            raise
        except Exception as error:  # no subject, however strange, costs the other cases their turn
            failure = Failure("behaviour that the runner can follow", show(repr(error)))
            failure = error if isinstance(error, Failure) else failure
            await asyncio.sleep(0.2)  # a process that is dying has last words
            details = _explain(script, failure)
        finally:
            await script.close()
    seconds = time.monotonic() - began
    if failure:
        summary = f"expected {failure.expected}; seen {failure.seen}"
        return Result(case, "failed", summary, details, seconds), failure
    return Result(case, "passed", seconds=seconds), None


def _script_type(suite: Suite, case: Case) -> type[Script]:
    if suite == "relay":
        return RelayScript
    return MeshScript if "mesh" in case.features else GraphScript


def _explain(script: Script, failure: Failure) -> list[str]:
    numbers = [failure.rule] if failure.rule else script.case.rules
    lines = [f"rule {number}: {rules()[number]}" for number in numbers]
    lines += [f"step:     {script.step}", f"expected: {failure.expected}"]
    lines += [f"seen:     {failure.seen}", *script.circumstances()]
    if (status := script.subject.status) is not None:
        lines.append(f"The command has exited with status {status}.")
    if output := script.subject.last_output():
        lines += ["Its last output:", *(f"  {line}" for line in output)]
    return lines
