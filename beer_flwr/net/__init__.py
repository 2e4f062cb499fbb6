"""gRPC, TLS and threads around the state machines, for a client, a relay and the admin."""

import os

# gRPC's fork handlers crash DataLoader workers. No child of ours uses its parent's channels.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Its own resolver skips the system's, and so knows no name such as laptop.local.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
# We say once why a connection failed. Its core would say so at every attempt.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
