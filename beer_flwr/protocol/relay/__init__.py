"""What every relay runs: it admits streams, forwards chunks, and serves the log."""
