"""DP-SGD for a fleet file's `[privacy]`. Only this package imports Opacus."""

import logging
from importlib import import_module
from importlib.util import find_spec

from beer_flwr.errors import MissingExtraError

if find_spec("opacus") is None:
    raise MissingExtraError(
        "[privacy] needs Opacus. Install it with: pip install 'beer-flwr[privacy]'", name="opacus"
    )

# Importing Opacus sets up the root logger, unless that has a handler.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    import_module("opacus")
finally:
    logging.root.removeHandler(_placeholder)
