"""Seeing the calls of a function that a script has imported already, under whatever name."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any


def detour(function: Callable[..., Any], handler: Callable[..., Any]) -> None:
    """From now on, a call is `handler(original, *args, **kwargs)`, inside any decorators."""
    inner = inspect.unwrap(function)
    original = FunctionType(inner.__code__, inner.__globals__, argdefs=inner.__defaults__)
    original.__kwdefaults__ = inner.__kwdefaults__
    inner.__signature__ = inspect.signature(inner)
    inner.__code__, inner.__defaults__ = _forward.__code__, None
    inner.__kwdefaults__ = {"_handler": partial(handler, original)}


def _forward(*args: Any, _handler: Callable[..., Any], **kwargs: Any) -> Any:
    return _handler(*args, **kwargs)
