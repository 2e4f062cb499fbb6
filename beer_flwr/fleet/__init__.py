"""What lives on disk: the fleet file, bundles, certificates, checkpoints and relay state."""
