"""The generated messages, and the codec between them and the core's types."""

VERSIONS = (3,)

LOOP_ENDED = "its training loop has ended"
"""The reason in the Goodbye of a node that leaves of its own accord, and is not expected back."""
