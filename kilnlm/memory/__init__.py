"""A memory of amortized contexts (Tack et al. 2024): a frozen model takes in documents without gradient steps."""
