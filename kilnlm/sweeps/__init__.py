"""The jobs of a sweep: their numbers, their state on disk, and starting them."""
