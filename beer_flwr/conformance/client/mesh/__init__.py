"""A client on the mesh: sections 15 and 16 of the specification."""
