"""The admin's calls to a fleet's relays."""
