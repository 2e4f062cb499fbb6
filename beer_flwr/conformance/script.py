"""Playing a case's steps, and saying how the subject fell short.

The step `expect-view a seed=true` calls the method `do_expect_view(a, seed="true")`. Each word is
converted to the type that its parameter is annotated with.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence, Set
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from inspect import isawaitable
from pathlib import Path
from typing import Any, Literal, TypeVar

from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message
from pydantic import TypeAdapter
from pydantic_core import ArgsKwargs, CoreSchema, core_schema

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.fleet import CaseFleet
from beer_flwr.conformance.subject import Subject
from beer_flwr.errors import PayloadError
from beer_flwr.wire.codec import printable

M = TypeVar("M", bound=Message)
T = TypeVar("T")
Fields = Mapping[str, object]

VERSION = 3
RUN = "c0ffee"
# How long something that must not happen is watched for. On a slow machine a fault may slip
# through that, but a correct subject never fails by it.
QUIET_SECONDS = 0.4
_POLL_SECONDS = 0.05


@dataclass
class Failure(Exception):
    """The subject has broken a rule."""

    expected: str
    seen: str
    rule: str | None = None  # Without one, the case's own rules are at stake.
    timed_out: bool = False


def require(condition: T | None, rule: str | None, expected: str, seen: object) -> T:
    """Returns the condition if it is true, and else fails the case."""
    if not condition:
        raise Failure(expected, show(seen), rule)
    return condition


def require_equal(seen: object, due: object, rule: str | None, what: str) -> None:
    """Fails the case if the two differ. The failure reads "expected: {what} {due}"."""
    if seen != due:
        raise Failure(f"{what} {show(due)}", show(seen), rule)


def require_fields(seen: Fields, wanted: Fields, what: str) -> None:
    """Fails the case unless the wanted fields are among those seen."""
    require(matches(seen, wanted), None, f"{what} {show(wanted)}", _pick(seen, wanted))


@contextmanager
def valid(rule: str | None, expected: str, also: type[Exception] = PayloadError) -> Iterator[None]:
    """Fails the case if the core or the wire refuses what the subject has sent."""
    try:
        yield
    except (PayloadError, also) as error:
        raise Failure(expected, show(error), rule) from None


def show(value: object) -> str:
    """A value on one line, as a step or a failure writes it."""
    if isinstance(value, Message):
        return printable(text_format.MessageToString(value, as_one_line=True)) or "an empty message"
    if isinstance(value, Mapping):
        return " ".join(f"{key}={show(item)}" for key, item in value.items())
    if isinstance(value, bytes):
        return value[:32].hex() + "..." * (len(value) > 32)
    return str(value).lower() if isinstance(value, bool) else printable(str(value))


def describe(message: Message, prefix: str = "") -> dict[str, object]:
    """A message's single fields. Nested ones have names such as `head.round`.

    Bytes count as a little-endian number, so a case writes a bit string as the sum of its bits.
    """
    described: dict[str, object] = {}
    for field in message.DESCRIPTOR.fields:
        name, value = prefix + field.name, getattr(message, field.name)
        if field.enum_type and value in field.enum_type.values_by_number:
            described[name] = field.enum_type.values_by_number[value].name.partition("_")[2]
        elif isinstance(value, int | float | str):
            described[name] = value
        elif isinstance(value, bytes):
            described[name] = int.from_bytes(value, "little")
        elif isinstance(value, Message) and message.HasField(field.name):
            described |= describe(value, f"{name}.")
    return described


def fill(message: M, fields: Fields) -> M:
    """Sets fields of a message, which are named and written as `describe` gives them."""
    for key, word in fields.items():
        *path, name = key.split(".")
        owner = reduce(getattr, path, message)
        field = owner.DESCRIPTOR.fields_by_name[name]
        prefix = f"{field.enum_type.name.upper()}_" if field.enum_type else ""
        value = f'"{word}"' if field.type == field.TYPE_STRING else f"{prefix}{word}"
        text_format.Merge(f"{name}: {value}", owner)
    return message


def matches(seen: Fields, wanted: Fields) -> bool:
    return _pick(seen, wanted) == show(wanted)


def _pick(seen: Fields, wanted: Fields) -> str:
    return show({key: seen.get(key, "none") for key in wanted})


def parse(kind: type[M], data: bytes) -> M:
    with valid(None, f"a {kind.__name__} in the bytes {show(data)}", DecodeError):
        return kind.FromString(data)


class Party:
    """Someone whom the runner plays. A step names one by its key in `Script.parties`."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> CoreSchema:
        return core_schema.with_info_plain_validator_function(lambda name, info: info.context[name])


@dataclass
class Settings:
    """What the cases of one run share."""

    command: Sequence[str]
    features: Set[str]
    timeout: float
    starting: asyncio.Semaphore  # A process that starts needs a core, and one that waits does not.
    contact: bool = False  # whether the command has ever been heard from


class Script(ABC):
    """One case as it is played. Each profile's subclass has a `do_...` method for each step."""

    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        self.case, self.settings = case, settings
        self.fleet = CaseFleet(folder, case.relays)
        self.subject = Subject(settings.command, self.fleet.bundle, folder)
        self.step = ""
        self.may_exit = False
        self.cleanup = AsyncExitStack()  # Whoever plays the script closes this.
        self.cleanup.callback(self.fleet.clear)
        self.cleanup.push_async_callback(self.subject.stop)
        self._failure: Exception | None = None
        self._news = asyncio.Event()

    @property
    @abstractmethod
    def parties(self) -> Mapping[str, Party]:
        """The parties that a step can name."""

    @abstractmethod
    def circumstances(self) -> list[str]:
        """Lines with what else one needs to know to understand a failure."""

    async def play(self) -> None:
        """Plays the case's steps, and raises a Failure if the subject falls short."""
        for step in self.case.lines:
            self.step = step
            verb, *words = step.split()
            named = (word.partition("=") for word in words if "=" in word)
            arguments = ArgsKwargs(
                tuple(word for word in words if "=" not in word),
                {key.replace("-", "_"): value for key, _, value in named},
            )
            # To validate arguments against a method is to convert them and call it.
            action = TypeAdapter(getattr(self, f"do_{verb.replace('-', '_')}"))
            if isawaitable(result := action.validate_python(arguments, context=self.parties)):
                await result
        self.check()
        changed = self.fleet.changed_files()
        require(not changed, "B2", "the bundle as it was written", f"changes to {changed}")

    def check(self) -> None:
        """Raises what has gone wrong in the background."""
        if self._failure:
            raise self._failure
        if (status := self.subject.status) is not None and not self.may_exit:
            raise Failure("the command to keep running", f"it exited with status {status}")

    def watch(self, handler: Callable[..., None], *arguments: object) -> None:
        """Calls the handler of a frame. What that raises ends the step that is under way."""
        try:
            handler(*arguments)
        except Exception as error:
            self._failure = self._failure or error
        self._news.set()

    def spawn(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Runs a job in the background, at most until the case ends."""
        task = asyncio.create_task(job)
        task.add_done_callback(lambda _: self._news.set())
        self.cleanup.push_async_callback(lambda: asyncio.gather(task, return_exceptions=True))
        self.cleanup.callback(task.cancel)
        return task

    async def within(self, seconds: float, condition: Callable[[], object] = bool) -> bool:
        """Waits so long for the condition, and returns whether it has come true."""
        deadline = time.monotonic() + seconds
        while True:
            self._news.clear()
            self.check()
            if (is_true := bool(condition())) or time.monotonic() >= deadline:
                return is_true
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._news.wait()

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
            got = f"after {seconds:g} s, {show(seen())}"
            if (status := self.subject.status) is not None:
                got += f", and the command has exited with status {status}"
            raise Failure(expected, got, timed_out=True)
        return condition()

    async def find(
        self, what: str, wanted: Fields, seen: Callable[[], list[Fields]], allow: float = 0
    ) -> int:
        """Waits until one of the things seen has the wanted fields, and returns its index."""
        found = await self.until(
            lambda: [index for index, fields in enumerate(seen()) if matches(fields, wanted)],
            f"{what} {show(wanted)}".strip(),
            lambda: "; ".join(_pick(fields, wanted) for fields in seen()) or "none",
            allow=allow,
        )
        return found[0]

    async def launch(self, contact: Callable[[], object], expected: str) -> None:
        """Starts the command, and waits for its first sign of life."""
        async with self.settings.starting:
            self.subject.start()
            await self.until(contact, expected)
        self.settings.contact = True

    async def do_expect_exit(self, outcome: Literal["success", "failure", "any"]) -> None:
        self.may_exit = True
        await self.until(
            lambda: self.subject.status is not None, "the command to exit", lambda: "it still runs"
        )
        right = outcome == "any" or (self.subject.status == 0) == (outcome == "success")
        require(right, None, f"an exit status that means {outcome}", self.subject.status)

    async def do_expect_no_start(self) -> None:
        async with self.settings.starting:
            self.subject.start()
            await self.do_expect_exit("failure")
