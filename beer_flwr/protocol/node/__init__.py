"""What a device runs: its node in one run, on a graph or on the mesh."""
