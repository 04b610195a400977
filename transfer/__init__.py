"""Models coming in and going out: other weights to start from, export, and generation."""
