"""The generated messages, and the codec between them and the core's types."""

VERSIONS = (3,)
