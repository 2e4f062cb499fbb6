"""Testing a client. The runner plays its relay and its neighbours."""
