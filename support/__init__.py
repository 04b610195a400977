"""Messages and files: what everything uses, and knows nothing of training."""
