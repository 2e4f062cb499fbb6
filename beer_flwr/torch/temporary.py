"""Changing an attribute for a while."""

from contextlib import ExitStack


def set_until(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Sets the attribute, which gets its present value back when `undo` is closed."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
