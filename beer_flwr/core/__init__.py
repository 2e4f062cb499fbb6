"""Arithmetic only: parameter layout, compressors, topology and the BEER step."""
