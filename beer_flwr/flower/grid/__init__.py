"""Compressing the models that pass between any ServerApp and its nodes."""
