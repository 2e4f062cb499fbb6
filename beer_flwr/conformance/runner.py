"""Running cases side by side, each with a process of its own."""

import asyncio
import time
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from beer_flwr.conformance.catalog import Case, Profile, rules
from beer_flwr.conformance.client.graph.steps import GraphScript
from beer_flwr.conformance.client.mesh.aggregator import AggregatorScript
from beer_flwr.conformance.client.mesh.steps import MemberScript
from beer_flwr.conformance.relay.steps.log import RelayScript
from beer_flwr.conformance.script import Failure, Script, Settings, show
from beer_flwr.core.threads import usable_cores
from beer_flwr.errors import ConfigError

_MAX_TIMEOUTS = 5
_SCRIPTS: dict[Profile, type[Script]] = {
    "member": MemberScript,
    "graph": GraphScript,
    "aggregator": AggregatorScript,
    "relay": RelayScript,
}


class _GivingUp(Exception):
    """The cases that are left would tell nothing new."""


@dataclass(frozen=True)
class Result:
    case: Case
    verdict: Literal["passed", "failed", "skipped", "not run"]
    summary: str = ""
    details: list[str] = field(default_factory=list)
    seconds: float = 0
    timed_out: bool = False

    @property
    def bad(self) -> bool:
        return self.verdict in ("failed", "not run")


async def run(
    cases: Sequence[Case],
    command: Sequence[str],
    *,
    features: Set[str],
    jobs: int,
    timeout: float,
    announce: Callable[[Result], None],
) -> list[Result]:
    """Plays the cases, and returns their results in the same order.

    A command that never answers, or keeps hanging, ends the run early.
    """
    settings = Settings(command, features, timeout, asyncio.Semaphore(usable_cores()))
    results: dict[str, Result] = {}
    queue = iter(cases)

    async def work() -> None:
        for case in queue:
            announce(results.setdefault(case.title, await _play(case, settings)))
            if results[case.title].bad and not settings.contact:
                raise _GivingUp("the command was never heard from")
            if sum(result.timed_out for result in results.values()) >= _MAX_TIMEOUTS:
                raise _GivingUp(f"the command hung in {_MAX_TIMEOUTS} cases")

    reason = ""
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(jobs):
                group.create_task(work())
    except ExceptionGroup as errors:
        if not isinstance(first := errors.exceptions[0], _GivingUp):
            raise first from None
        reason = str(first)
    return [results.get(case.title) or Result(case, "not run", reason) for case in cases]


async def _play(case: Case, settings: Settings) -> Result:
    if lacking := [name for name in case.features if name not in settings.features]:
        return Result(case, "skipped", f"it needs {', '.join(lacking)}")
    began = time.monotonic()
    with TemporaryDirectory(prefix="beer-conformance-", ignore_cleanup_errors=True) as folder:
        script = _SCRIPTS[case.profile](case, settings, Path(folder))
        try:
            await script.play()
            return Result(case, "passed", seconds=time.monotonic() - began)
        except ConfigError:
            raise
        except Exception as error:  # No subject, however strange, costs the other cases their turn.
            await asyncio.sleep(0.2)  # A process that is dying has last words.
            return _failed(script, error, time.monotonic() - began)
        finally:
            await script.cleanup.aclose()


def _failed(script: Script, error: Exception, seconds: float) -> Result:
    if not isinstance(error, Failure):
        error = Failure("behaviour that the runner can follow", show(repr(error)))
    numbers = [error.rule] if error.rule else script.case.rules
    details = [
        *(f"rule {number}: {rules()[number]['text']}" for number in numbers),
        f"step:     {script.step}",
        f"expected: {error.expected}",
        f"seen:     {error.seen}",
        *script.circumstances(),
    ]
    if needs := script.case.features:
        details.append(f"If the command lacks {' or '.join(needs)}, leave that out of --features.")
    if (status := script.subject.status) is not None:
        details.append(f"The command has exited with status {status}.")
    if output := script.subject.last_output():
        details += ["Its last output:", *(f"  {line}" for line in output)]
    summary = f"expected {error.expected}; seen {error.seen}"
    return Result(script.case, "failed", summary, details, seconds, error.timed_out)
