"""A client on a graph: sections 11 to 14 of the specification."""
