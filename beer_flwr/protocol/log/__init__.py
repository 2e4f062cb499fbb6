"""The mesh's log: its entries and snapshots, and how a relay stores them."""
