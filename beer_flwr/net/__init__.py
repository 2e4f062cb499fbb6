"""The gRPC client and relay server: thin shells that drive the state machines."""

import os

# gRPC's fork handlers crash DataLoader workers. No child of ours uses its parent's channels.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
