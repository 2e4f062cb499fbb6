"""Existing Flower apps on BEER: inside Flower's own runtimes, or as a task over relays."""

from beer_flwr.flower.grid.server import BeerGrid
from beer_flwr.flower.strategy import BeerStrategy
from beer_flwr.flower.wrapping import wrap

__all__ = ["BeerGrid", "BeerStrategy", "wrap"]
