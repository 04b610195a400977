"""Trying a model or an optimizer on a few tokens, to find what would make a run wrong."""
