"""Testing a relay. The runner plays its nodes, the other relay and the admin."""
