"""The vector engine: a whole fleet as arrays in one process, with a leading axis of nodes."""
