"""What `join` runs around the training loop of a script."""
