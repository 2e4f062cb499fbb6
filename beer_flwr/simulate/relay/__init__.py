"""The relay engine: real relays and clients in child processes, over gRPC and TLS on loopback."""
