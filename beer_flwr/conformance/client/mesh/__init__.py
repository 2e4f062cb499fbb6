"""A client on the mesh: sections 17 and 18 of the specification."""
