"""The steps that the graph and the mesh share."""
