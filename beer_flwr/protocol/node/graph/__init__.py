"""A node's links and rounds under BEER on a graph."""
