"""Finding a script's objects, and changing an attribute of one for a while."""

import gc
from contextlib import ExitStack
from typing import TypeVar

T = TypeVar("T")


def instances(kind: type[T]) -> list[T]:
    """All live objects of a class or its subclasses.

    An optimizer does not know its schedulers, and frameworks make them out of a user's sight.
    """
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    # Not gc.get_objects, which would also take hold of what another thread is still building.
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]


def set_until(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Sets the attribute, which gets its present value back when `undo` is closed."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
