"""`wrap`, which puts BEER around an app's ClientApp or ServerApp."""

from logging import INFO
from typing import Any, TypeVar, cast

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.common import log
from flwr.serverapp import Grid, ServerApp

from beer_flwr.errors import ConfigError
from beer_flwr.flower.app import App
from beer_flwr.flower.graph import node as graph_node
from beer_flwr.flower.graph.messages import HEAD
from beer_flwr.flower.grid import node as grid_node
from beer_flwr.flower.grid.coding import ORDER
from beer_flwr.flower.grid.server import BeerGrid
from beer_flwr.flower.node_state import taken_from

AnyApp = TypeVar("AnyApp", ClientApp, ServerApp)


def wrap(app: AnyApp, **settings: Any) -> AnyApp:
    """A ClientApp that understands compressed messages, or a ServerApp that runs on a BeerGrid.

    Other messages reach a wrapped ClientApp untouched. `settings` are those of BeerGrid.
    """
    if isinstance(app, ServerApp):
        return cast(AnyApp, WrappedServerApp(app, settings))
    if not isinstance(app, ClientApp) or settings:
        raise ConfigError(
            f"wrap() takes a ClientApp alone, or a ServerApp and its settings, not {app!r:.60}. "
            "For a client_fn, write wrap(ClientApp(client_fn))."
        )
    return WrappedClientApp(unwrap(app))


def unwrap(app: ClientApp) -> ClientApp:
    return app.inner if isinstance(app, WrappedClientApp) else app


class WrappedClientApp(ClientApp):
    """Handlers that are registered on it later belong to the inner app."""

    def __init__(self, inner: ClientApp) -> None:
        super().__init__()
        self.inner = inner
        decorators = ("train", "evaluate", "query", "lifespan")
        vars(self).update({name: getattr(inner, name) for name in decorators})

    def __call__(self, message: Message, context: Context) -> Message:
        if HEAD in message.content:
            with taken_from(context) as state:
                return graph_node.answer(self.inner, message, context, state)
        if ORDER in message.content:
            with taken_from(context) as state:
                return grid_node.answer(self._call_inner, message, context, state)
        return self._call_inner(message, context)

    def _call_inner(self, message: Message, context: Context) -> Message:
        """A NumPyClient can also serve a strategy of the Message API."""
        keys, app = [*message.content.array_records], App(self.inner, context)
        if app.is_legacy and keys and not keys[0].endswith("ins.parameters"):
            return app.answer(message)
        return self.inner(message, context)


class WrappedServerApp(ServerApp):
    def __init__(self, inner: ServerApp, settings: dict[str, Any]) -> None:
        super().__init__()
        self._inner, self._settings = inner, settings
        vars(self).update(main=inner.main, lifespan=inner.lifespan)

    def __call__(self, grid: Grid, context: Context) -> None:
        compressing = BeerGrid(grid, **self._settings)
        self._inner(compressing, context)
        log(INFO, "BEER: %s", compressing.summary())
