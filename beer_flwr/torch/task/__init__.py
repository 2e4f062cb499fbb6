"""TorchTask, which `beer simulate` and `beer client` run in place of a training loop."""
