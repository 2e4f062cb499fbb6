"""Compressed decentralized learning with the BEER algorithm."""
