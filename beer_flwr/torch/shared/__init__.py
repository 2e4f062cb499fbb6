"""What `join` and TorchTask both run: the module as flat arrays, and its optimizers."""
