"""Existing Flower apps on BEER: inside Flower's own runtimes, or as a task over relays."""

from beer_flwr.flower.node import wrap
from beer_flwr.flower.strategy import BeerStrategy

__all__ = ["BeerStrategy", "wrap"]
