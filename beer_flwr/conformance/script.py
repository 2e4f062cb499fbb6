"""Playing a case's steps, and saying how the subject fell short.

The step `expect-view a seed=true` calls the method `do_expect_view("a", seed="true")`, with the
arguments converted to the annotated types.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence, Set
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass
from inspect import isawaitable
from pathlib import Path
from typing import Any, Literal, TypeVar

from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message
from pydantic import validate_call

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.stage import Stage
from beer_flwr.conformance.subject import Subject
from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import printable

M = TypeVar("M", bound=Message)
T = TypeVar("T")

VERSION = 3
RUN = "c0ffee"
# How long something that must not happen is watched for. On a slow machine a fault may slip
# through that, but a correct subject never fails by it.
QUIET_SECONDS = 0.4
_POLL_SECONDS = 0.05


@dataclass
class Failure(Exception):
    expected: str
    seen: str
    rule: str | None = None  # else the case's own rules are at stake
    timed_out: bool = False


def require(condition: T | None, rule: str | None, expected: str, seen: object) -> T:
    """Returns the condition if it is true, and else fails the case."""
    if not condition:
        raise Failure(expected, show(seen), rule)
    return condition


@contextmanager
def valid(rule: str | None, expected: str, also: type[Exception] = PayloadError) -> Iterator[None]:
    """Fails the case if the core or the wire refuses what the subject has sent."""
    try:
        yield
    except (PayloadError, also) as error:
        raise Failure(expected, show(error), rule) from None


def show(value: object) -> str:
    if isinstance(value, Message):
        return printable(text_format.MessageToString(value, as_one_line=True)) or "an empty message"
    if isinstance(value, Mapping):
        return " ".join(f"{key}={show(item)}" for key, item in value.items())
    if isinstance(value, bytes):
        return value[:32].hex() + "..." * (len(value) > 32)
    return str(value).lower() if isinstance(value, bool) else printable(str(value))


def describe(message: Message) -> dict[str, object]:
    """Its single numbers and words, as a step writes them."""
    described: dict[str, object] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.enum_type and value in field.enum_type.values_by_number:
            value = field.enum_type.values_by_number[value].name.partition("_")[2]
        if isinstance(value, int | float | str):
            described[field.name] = value
    return described


def matches(seen: Mapping[str, object], wanted: Mapping[str, object]) -> bool:
    return all(show(seen[key]) == show(value) for key, value in wanted.items())


def parse(kind: type[M], data: bytes) -> M:
    with valid(None, f"a {kind.__name__} in the bytes {show(data)}", DecodeError):
        return kind.FromString(data)


def fill(message: M, fields: Mapping[str, str]) -> M:
    """Sets fields to what a step's words say. It undoes `describe`."""
    for key, word in fields.items():
        field = message.DESCRIPTOR.fields_by_name[key]
        prefix = f"{field.enum_type.name.upper()}_" if field.enum_type else ""
        value = f'"{word}"' if field.type == field.TYPE_STRING else prefix + word
        text_format.Merge(f"{key}: {value}", message)
    return message


def refusal(code: str) -> pb.Refusal:
    return fill(pb.Refusal(reason="the conformance case says so"), {"code": code})


@dataclass
class Settings:
    """What the cases of one run share."""

    command: Sequence[str]
    features: Set[str]
    timeout: float
    starting: asyncio.Semaphore  # a process that starts needs a core, and one that waits does not
    contact: bool = False  # whether the command has ever been heard from


class Script:
    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        self.case = case
        self.settings = settings
        self.stage = Stage(folder, case.relays)
        self.subject = Subject(settings.command, self.stage.bundle, folder)
        self.step = ""
        self.may_exit = False
        self.cleanup = AsyncExitStack()
        self._failure: Exception | None = None
        self._news = asyncio.Event()

    async def play(self) -> None:
        """Raises Failure. Call `close` afterwards."""
        for step in self.case.lines:
            self.step = step
            verb, *words = step.split()
            named = (word.partition("=") for word in words if "=" in word)
            action = validate_call(getattr(self, f"do_{verb.replace('-', '_')}"))
            result = action(
                *(word for word in words if "=" not in word),
                **{key.replace("-", "_"): value for key, _, value in named},
            )
            if isawaitable(result):
                await result
        self.check()
        changed = self.stage.changed_files()
        require(not changed, "B2", "the bundle as it was written", f"changes to {changed}")

    async def close(self) -> None:
        try:
            await self.cleanup.aclose()
        finally:
            await self.subject.stop()
            self.stage.clear()

    def circumstances(self) -> list[str]:
        """What else one needs to know to understand a failure."""
        return []

    def check(self) -> None:
        """Raises what has gone wrong in the background."""
        if self._failure:
            raise self._failure
        if (status := self.subject.status) is not None and not self.may_exit:
            raise Failure("the command to keep running", f"it exited with status {status}")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the handling of a frame. What it raises ends the step that is under way."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error
        self._news.set()

    def spawn(self, job: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(job)
        task.add_done_callback(lambda _: self._news.set())

        async def cancel() -> None:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

        self.cleanup.push_async_callback(cancel)
        return task

    async def until(
        self,
        condition: Callable[[], T],
        expected: str,
        seen: Callable[[], object] = lambda: "nothing",
        *,
        allow: float = 0,
    ) -> T:
        """Waits for a true value. `allow` is how long the protocol lets the subject take."""
        seconds = self.settings.timeout + allow
        if not await self.within(seconds, condition):
            raise Failure(expected, f"after {seconds:g} s, {show(seen())}", timed_out=True)
        return condition()

    async def within(self, seconds: float, condition: Callable[[], object] = bool) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            self._news.clear()
            self.check()
            if condition():
                return True
            if time.monotonic() >= deadline:
                return False
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._news.wait()

    async def launch(self, contact: Callable[[], object], expected: str) -> None:
        async with self.settings.starting:
            self.subject.start()
            await self.until(contact, expected)
        self.settings.contact = True

    async def do_expect_exit(self, outcome: Literal["success", "failure", "any"]) -> None:
        self.may_exit = True
        await self.until(
            lambda: self.subject.status is not None, "the command to exit", lambda: "it still runs"
        )
        status = self.subject.status
        right = outcome == "any" or (status == 0) == (outcome == "success")
        require(right, None, f"an exit status that means {outcome}", status)

    async def do_expect_no_start(self) -> None:
        async with self.settings.starting:
            self.subject.start()
            await self.do_expect_exit("failure")
