"""The base of every Grid that stands in front of another."""

from typing import Any

from flwr.serverapp import Grid

_Untyped: Any = object  # so that a proxy passes for a Grid with type checkers too


@Grid.register
class GridProxy(_Untyped):  # type: ignore[misc]
    """Whatever a subclass does not define is the inner grid's, also in a later Flower release."""

    def __init__(self, grid: Grid) -> None:
        self.inner = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)
