"""The mesh's log: its keys, entries and snapshots, and how relays keep and serve it."""
