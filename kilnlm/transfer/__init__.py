"""Weights in and out: other models to start from, and export."""
