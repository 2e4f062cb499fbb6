"""A relay on the network: its gRPC server and its metrics."""
