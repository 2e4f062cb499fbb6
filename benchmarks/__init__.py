"""Measurements, each beside its baseline. See docs/performance.md."""
