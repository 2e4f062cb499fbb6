"""The profile of a node on a graph. The runner plays its neighbours."""
