"""Choosing tensors by a user's names or glob patterns, such as "backbone.*"."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from beer_flwr.errors import ConfigError, suggestion


def matching(option: str, patterns: Iterable[str], names: Collection[str], kind: str) -> set[str]:
    """The `names` that match any pattern. A pattern that matches none is an error of `option`."""
    matches: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            hint = suggestion(pattern, names) if names else "The model has none."
            raise ConfigError(f"{option}: {pattern!r} matches no {kind}. {hint}")
        matches |= found
    return matches
