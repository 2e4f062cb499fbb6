"""A node on a device: its threads, its stream to a relay, and its files."""
