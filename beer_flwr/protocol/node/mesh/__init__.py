"""A node on the mesh: it follows the log, sends deltas, and may aggregate and lead."""
