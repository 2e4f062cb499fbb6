"""A client on a graph: sections 13 to 16 of the specification."""
