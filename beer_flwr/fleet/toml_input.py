"""TOML from users, within bounds that keep reading it quick and every later step safe."""

import re
import tomllib
from pathlib import Path
from typing import Any

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.storage import read_text

MAX_FILE_BYTES = 4_000_000
MAX_DEPTH = 32
_MAX_INTEGER_BITS = 1023  # any that a float can hold
# The parser's time and memory grow with the square of a dotted key's length.
_ENDLESS_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}"""
)


def read_toml(path: Path) -> dict[str, Any]:
    """Parses a TOML file. The error for a usual mistake says how to mend it."""
    text = read_text(path, MAX_FILE_BYTES)
    try:
        return _parse(text, str(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.{_hint(text, str(error))}") from None


def _hint(text: str, error: str) -> str:
    place = re.search(r"at line (\d+), column (\d+)", error)
    rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :].rstrip("\r") if place else ""
    if rest and not rest[0].isprintable():
        return f" It has the invisible character {rest[0]!a} there. Type the line again."
    if "Unescaped" in error or "hex value" in error:
        return " Write paths with / or in 'single quotes'."
    if "Invalid value" in error:
        return ' Text needs "straight quotes", and a decimal number a point, as in 0.5.'
    if "Invalid statement" in error:
        return f" A line is a [section], a KEY = VALUE or a # comment, not {rest!r:.40}."
    return ""


def parse_value(text: str, origin: str) -> object:
    """One TOML value, or else the text itself, since shells strip the quotes from text."""
    try:
        document = _parse(f"value = {text}", origin)
    except tomllib.TOMLDecodeError:
        return text.strip()
    return document["value"] if len(document) == 1 else text.strip()


def too_deep(origin: str) -> ConfigError:
    return ConfigError(f"{origin} is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _parse(text: str, origin: str) -> dict[str, Any]:
    too_long = ConfigError(f"{origin} has a number with hundreds of digits. Put it in quotes.")
    if _ENDLESS_KEY.search(text):
        raise too_deep(origin)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep(origin) from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # from `int`
        raise too_long from None
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH + 1):
        if any(isinstance(v, int) and v.bit_length() > _MAX_INTEGER_BITS for v in level):
            raise too_long
        nested = (v for v in level if isinstance(v, dict | list))
        level = [inner for v in nested for inner in (v.values() if isinstance(v, dict) else v)]
    if level:
        raise too_deep(origin)
    return document
