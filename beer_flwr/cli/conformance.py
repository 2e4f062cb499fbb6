"""`beer conformance`."""

import signal
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from beer_flwr.errors import ConfigError

if TYPE_CHECKING:
    from beer_flwr.conformance.runner import Result


Suite = StrEnum("Suite", "member graph aggregator client relay")


def conformance(
    suite: Annotated[
        Suite,
        typer.Argument(metavar="member|graph|aggregator|client|relay"),
    ],
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND..."),
    ] = None,
    patterns: Annotated[
        list[str] | None,
        typer.Option("--case", metavar="PATTERN", help="Only this case or rule, as in 'join-*'."),
    ] = None,
    features: Annotated[
        str, typer.Option(metavar="LIST", help="The optional features that it has, or 'none'.")
    ] = "all",
    junit_file: Annotated[
        Path | None, typer.Option("--junit", metavar="FILE", help="Write JUnit XML here.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, max=64, help="Cases that run at once.")] = 8,
    timeout: Annotated[
        float, typer.Option(min=0.1, metavar="SECONDS", help="How long each answer may take.")
    ] = 20,
    list_cases: Annotated[
        bool, typer.Option("--list", help="Show the cases with their rules and features.")
    ] = False,
) -> None:
    """Test a client or a relay against the protocol.

    A client is a member, a graph node and an aggregator. The command is run for each case, with a
    bundle's path appended.

    Example: beer conformance client -- beer client
    """
    import asyncio

    from beer_flwr.conformance import catalog
    from beer_flwr.conformance.junit import junit
    from beer_flwr.conformance.runner import run
    from beer_flwr.fleet.storage import require_writable, write_atomically

    cases = catalog.select(suite, patterns or [])
    declared = catalog.declared(suite, features)
    if list_cases:
        for case in cases:
            needs = f"  (needs {', '.join(case.features)})" if case.features else ""
            print(f"{case.title:48}{' '.join(case.rules)}{needs}")
        return
    if not command:
        example = "beer relay" if suite == "relay" else "beer client"
        raise ConfigError(f"name what to test, as in: beer conformance {suite} -- {example}")
    if not any(declared.issuperset(case.features) for case in cases):
        raise ConfigError("each of these cases needs a feature that --features does not name.")
    if junit_file:
        require_writable(junit_file.parent)

    # asyncio turns SIGINT into a cancellation, but not if it is ignored, as in a background job.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    results = asyncio.run(
        run(cases, command, features=declared, jobs=jobs, timeout=timeout, announce=_show)
    )
    if junit_file:
        write_atomically(junit_file, junit(suite, results))
    counts = Counter(result.verdict for result in results)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()) + ".")
    for reason in {result.summary for result in results if result.verdict == "not run"}:
        print(f"Stopped early: {reason}.")
    if any(result.bad for result in results):
        raise typer.Exit(1)


def _show(result: "Result") -> None:
    verdict = result.verdict.upper() if result.bad else result.verdict
    note = result.summary if result.verdict == "skipped" else " ".join(result.case.rules)
    lines = [
        f"{verdict:8}{result.case.title:48}{note}",
        *(f"    {line}" for line in result.details),
    ]
    print("\n".join(lines), flush=True)
