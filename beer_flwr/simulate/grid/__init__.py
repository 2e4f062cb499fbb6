"""The grid engine: a Flower app's own ServerApp and ClientApp, in one process."""
