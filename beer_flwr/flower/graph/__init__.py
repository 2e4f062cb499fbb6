"""BEER on a named graph inside Flower, where the ServerApp carries deltas between neighbours."""
