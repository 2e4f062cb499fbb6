"""`lowrank`: few bytes that keep a share of a vector's energy. docs/lowrank.md has the format."""

from beer_flwr.core.compressors.lowrank.compressor import LowRank
from beer_flwr.core.compressors.lowrank.encoder import share_for

__all__ = ["LowRank", "share_for"]
