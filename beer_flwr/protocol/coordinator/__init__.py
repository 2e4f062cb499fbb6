"""What one of the relays runs besides: it decides who is a member, and with which links."""
