"""The conformance suite: it runs any client or relay against the rules of docs/protocol.md."""
