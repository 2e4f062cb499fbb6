"""`wrap`, which puts BEER around an app's ClientApp or ServerApp."""

import pickle
from logging import INFO
from typing import Any, TypeVar, cast

from flwr.app import ConfigRecord, Context, Message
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

STATE = "beer.memory"  # our record in a node's `Context.state`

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
    """Answers BEER's messages with the `inner` app, which also gets handlers added later."""

    def __init__(self, inner: ClientApp) -> None:
        super().__init__()
        self.inner = inner
        decorators = ("train", "evaluate", "query", "lifespan")
        vars(self).update({name: getattr(inner, name) for name in decorators})

    def __call__(self, message: Message, context: Context) -> Message:
        app = App(self.inner, context)
        if HEAD not in message.content and ORDER not in message.content:
            return app(message)
        answer = graph_node.answer if HEAD in message.content else grid_node.answer
        # Flower may start a new process for each message, so our state is kept in the Context.
        # That never leaves the node, so it can hold a pickle. The app does not see it.
        stored: Any = context.state.config_records.pop(STATE, ConfigRecord())
        try:
            reply, state = answer(app, message, pickle.loads(stored["pickle"]) if stored else None)
            if state:
                stored["pickle"] = pickle.dumps(state)
        finally:
            context.state[STATE] = stored
        return reply


class WrappedServerApp(ServerApp):
    """Runs the inner app on a BeerGrid, and logs its bytes."""

    def __init__(self, inner: ServerApp, settings: dict[str, Any]) -> None:
        super().__init__()
        self._inner, self._settings = inner, settings
        vars(self).update(main=inner.main, lifespan=inner.lifespan)

    def __call__(self, grid: Grid, context: Context) -> None:
        compressing = BeerGrid(grid, **self._settings)
        self._inner(compressing, context)
        log(INFO, "BEER: %s", compressing.summary())
