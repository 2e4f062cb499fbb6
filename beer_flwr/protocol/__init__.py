"""The node, relay and membership state machines. Messages and time are their only inputs."""
